-- Keeps and enforces the n of an encrypted varchar(n). Ciphertext is longer than its text, so no server can.
-- The cipher column is declared varchar(10000000 + n): the limit then lives and dies with the column, and is in every
-- dump. This is a released format.
local plugin = require "moonshard.plugin"

local lengths = {}

local OFFSET, LONGEST_VARCHAR = 10000000, 10485760
-- A varchar's type modifier is its length plus this.
local HEADER = 4

---@param limit integer
---@return string sql the cipher column's type
function lengths.cipher_type(limit)
  if limit < 1 then plugin.fail("22023", "length for type varchar must be at least 1") end
  if OFFSET + limit > LONGEST_VARCHAR then
    plugin.refuse("an encrypted varchar can be limited to at most %d characters: use text", LONGEST_VARCHAR - OFFSET)
  end
  return ("varchar(%d)"):format(OFFSET + limit)
end

---@param typmod integer? of a varchar column that holds ciphertext
---@return integer? limit
function lengths.limit(typmod)
  return typmod and typmod > OFFSET + HEADER and typmod - OFFSET - HEADER or nil
end

---@param typmod integer? of a varchar result column
---@return integer? typmod as the table's author declared it
function lengths.declared(typmod)
  return lengths.limit(typmod) and typmod - OFFSET or typmod
end

---@param column moonshard.Column?
---@return integer? limit of the encrypted column that it passes on unchanged
function lengths.of(column)
  while column and not column.stored do
    column = not column.sides and (column.proposed or column.from) or nil
  end
  return column and column.definition and lengths.limit(column.definition.typmod) or nil
end

---Ciphertext does not show its text's length, so a copy must come from a column that is no longer.
---@param column moonshard.Column? what is copied
---@param limit integer? of the column that stores it
function lengths.check_copy(column, limit)
  if limit and (lengths.of(column) or math.huge) > limit then
    plugin.refuse("an encrypted value that may be longer cannot be copied into an encrypted varchar(%d): "
      .. "read it, and write it as a parameter", limit)
  end
end

---As in PostgreSQL, 'ab  ' is cut to fit varchar(2), and 'abc' fails with 22001.
---@param text string|lightuserdata
---@param limit integer?
---@param may_be_unused? boolean it stands where PostgreSQL might never store it, as in a branch of CASE
---@return string|lightuserdata
function lengths.fit(text, limit, may_be_unused)
  if not limit or type(text) ~= "string" or #text <= limit then return text end
  local excess = 1
  for _ = 1, limit do
    local next_character = text:find("[^\128-\191]", excess + 1)
    if not next_character then return text end
    excess = next_character
  end
  if may_be_unused then
    plugin.refuse("a value in this expression is too long for an encrypted character varying(%d)", limit)
  end
  if text:find("[^ ]", excess) then plugin.fail("22001", "value too long for type character varying(%d)", limit) end
  return text:sub(1, excess - 1)
end

return lengths
