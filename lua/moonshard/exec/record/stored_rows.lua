-- Reads the keys of stored rows, to see whether they lie where the rules would look for them.
local description = require "moonshard.exec.record.description"
local directory = require "moonshard.topology.directory"
local directory_reader = require "moonshard.exec.directory.reader"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"

local stored_rows = {}

local ROWS_PER_SOURCE, LEAST_PER_NODE, MOST_PER_NODE = 10000, 20, 500
local SAMPLED_BYTES, NODES_PER_QUERY = 20 * 8192, 50
local MOST_DISTINCT_KEYS, MOST_COPY_ROWS = 100000, 1000

-- Keys must print as the key readers expect. With row_security off, a policy fails the read instead of hiding rows.
local READ_SETTINGS = { [[SELECT set_config('TimeZone', 'UTC', true), set_config('DateStyle', 'ISO', true),
  set_config('row_security', 'off', true), set_config('statement_timeout', '3000', true)]] }

---@return any[][]? rows nil if the role may not see them all, or the read takes too long
local function read(control, sql)
  local ok, answer = errors.try(control.batch, control, { READ_SETTINGS, { sql } }, "READ ONLY")
  if ok then return answer.rows end
  local sqlstate = answer.sqlstate
  if sqlstate ~= errors.sqlstate.no_privilege and sqlstate ~= errors.sqlstate.timeout then error(answer, 0) end
end

local function key_columns(types)
  local columns, cells = {}, {}
  for column in pairs(types) do
    if column ~= description.HINT then
      columns[#columns + 1], cells[#cells + 1] = column, quote.name(column) .. "::text"
    end
  end
  return columns, table.concat(cells, ", ")
end

-- Each row is a physical table's name and then its keys. The keys stay out of the message: they may be masked.
local function first_misplaced(rows, columns, logical, state, types)
  local texts = {}
  for _, row in ipairs(rows) do
    for i, column in ipairs(columns) do texts[column] = type(row[i + 1]) == "string" and row[i + 1] or nil end
    local source = description.target(logical.database, types, texts)
    local name = description.target(logical.table, types, texts)
    if source ~= nil and source ~= state.source or name ~= nil and name ~= row[1] then
      return ("%s.%s holds rows that these rules would not look for there"):format(state.source, row[1])
    end
  end
end

-- A directory is read from this source's own copy. If that fails, the rows must not pass unchecked.
local function misplaced_by_directory(control, rows, columns, logical, state, types)
  local scope = directory_reader.scope(function(sql, params) return control:read(sql, params).rows end)
  local mismatch = directory.within(scope, first_misplaced, rows, columns, logical, state, types)
  if scope.failure then error(scope.failure, 0) end
  return mismatch
end

---@return string? mismatch
---@return any[][]? rows as for `read`
local function check(control, sql, columns, logical, state, types)
  local rows = read(control, sql)
  if not directory.routes(logical) then return first_misplaced(rows or {}, columns, logical, state, types), rows end
  if not misplaced_by_directory(control, rows or {}, columns, logical, state, types) then return nil, rows end
  -- A tenant may have moved between the reads of its rows and of its entry.
  rows = read(control, sql)
  return misplaced_by_directory(control, rows or {}, columns, logical, state, types), rows
end

---Reads each node's first rows, and some from all over it.
---@param control moonshard.ControlConnection
---@param logical moonshard.Table
---@param state moonshard.SourceState
---@param record moonshard.PlacementRecord of the current rules
---@return string? mismatch
function stored_rows.sample(control, logical, state, record)
  local columns, cells = key_columns(record.keys)
  local limit = math.min(math.max(math.floor(ROWS_PER_SOURCE / #record.nodes), LEAST_PER_NODE), MOST_PER_NODE)
  local selects = {}
  for i, name in ipairs(columns[1] and record.nodes or {}) do
    local found = state.relations[name]
    local head = found
      and ("(SELECT %s::text, %s FROM %s"):format(quote.string(name), cells, quote.qualified(state.schema, name))
    selects[#selects + 1] = head and ("%s LIMIT %d)"):format(head, limit)
    if found and found.kind == "r" then
      selects[#selects + 1] = ("%s TABLESAMPLE SYSTEM (100.0 * %d / greatest(pg_relation_size(%s), %d)) LIMIT %d)")
        :format(head, SAMPLED_BYTES, found.oid, SAMPLED_BYTES, 4 * limit)
    end
    if selects[1] and (i % NODES_PER_QUERY == 0 or i == #record.nodes) then
      local mismatch = check(control, table.concat(selects, " UNION "), columns, logical, state, record.keys)
      if mismatch then return mismatch end
      selects = {}
    end
  end
end

---Reads every key of one node, unless there are too many for a statement to wait for.
---@param control moonshard.ControlConnection
---@param logical moonshard.Table
---@param state moonshard.SourceState
---@param record moonshard.PlacementRecord of the current rules
---@param name string of the physical table
---@return string? mismatch
function stored_rows.scan(control, logical, state, record, name)
  local columns, cells = key_columns(record.keys)
  local sql = ("SELECT DISTINCT %s::text, %s FROM %s LIMIT %d"):format(quote.string(name), cells,
    quote.qualified(state.schema, name), MOST_DISTINCT_KEYS + 1)
  local mismatch, rows = check(control, sql, columns, logical, state, record.keys)
  return mismatch or (not rows or #rows > MOST_DISTINCT_KEYS)
    and ("these rules may give another place to rows of %s.%s, which cannot all be read now"):format(state.source, name)
    or nil
end

---@param control moonshard.ControlConnection
---@param state moonshard.SourceState
---@param name string of a physical table
---@return boolean
function stored_rows.is_empty(control, state, name)
  local rows = read(control, ("SELECT 1 FROM %s LIMIT 1"):format(quote.qualified(state.schema, name)))
  return rows ~= nil and not rows[1]
end

---@param control moonshard.ControlConnection
---@param state moonshard.SourceState of a broadcast table
---@param relation moonshard.Relation
---@return string[]? keys its least primary keys; without a primary key, an empty text for each of some rows
function stored_rows.first_keys(control, state, relation)
  local cells = {}
  for i, column in ipairs(relation.primary_key or {}) do cells[i] = quote.name(column) end
  local list = table.concat(cells, ", ")
  local rows = read(control, ("SELECT ROW(%s)::text AS moonshard_key FROM %s%s LIMIT %d"):format(list,
    quote.qualified(state.schema, state.name), cells[1] and " ORDER BY " .. list or "", MOST_COPY_ROWS))
  for i, row in ipairs(rows or {}) do assert(rows)[i] = row[1] end
  return rows
end

return stored_rows
