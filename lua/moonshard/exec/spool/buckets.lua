-- Writes spooled rows as a jsonb map from a hash of their keys: an index for a server that can create none.
local buckets = {}

---A correlated subquery needs only the rows whose columns equal some of the outer query's.
---@class moonshard.Correlation
---@field positions integer[] the spooled columns
---@field values string[] SQL for what each must equal, of a type that hashes alike

local function hash_of(values)
  local hashes = {}
  for i, value in ipairs(values) do hashes[i] = ("pg_catalog.hash_array(ARRAY[%s])"):format(value) end
  return "pg_catalog.concat(" .. table.concat(hashes, ", ") .. ")"
end

---The map depends on no outer row, so PostgreSQL builds it once. The statement's own conditions weed out collisions.
---@param spool moonshard.Spool
---@param names? string[]
---@param correlation moonshard.Correlation
---@return moonshard.SqlPiece[] query the rows that may match the current outer row
function buckets.select(spool, names, correlation)
  local texts, fields, keys, present = {}, {}, {}, {}
  for i = 1, #spool.columns do
    texts[i], fields[i] = "c" .. i, ("moonshard_row ->> %d AS c%d"):format(i - 1, i)
  end
  for i, position in ipairs(correlation.positions) do
    keys[i], present[i] = spool.typed[position], texts[position] .. " IS NOT NULL"
  end
  local before = ("SELECT %s FROM (SELECT %s FROM pg_catalog.jsonb_array_elements(("
    .. "SELECT pg_catalog.jsonb_object_agg(hash, bucket) FROM (SELECT %s, pg_catalog.jsonb_agg(ARRAY[%s]) FROM ")
    :format(spool:targets(names), table.concat(fields, ", "), hash_of(keys), table.concat(texts, ", "))
  local after = (" WHERE %s GROUP BY 1) AS buckets(hash, bucket)) -> %s) AS bucket(moonshard_row)) AS moonshard_rows")
    :format(table.concat(present, " AND "), hash_of(correlation.values))
  return spool:between(before, after)
end

return buckets
