-- Writes the statements that put spooled rows in a temporary table, with indexes and statistics.
local any = require("moonshard.util.collections").any
local spools = require "moonshard.exec.spool"

local temp_tables = {}

-- A btree entry may take 2,704 bytes. Stored values can be somewhat longer than their text.
local MAX_KEY_TEXT = 1000

temp_tables.MAX_COLUMNS = 1600
-- False on a standby too.
temp_tables.ARE_ALLOWED = [[pg_catalog.current_setting('transaction_read_only') = 'off'
  AND pg_catalog.has_database_privilege(pg_catalog.current_database(), 'TEMPORARY')]]

local named = 0

---@return string name of no other table in this process's sessions
function temp_tables.new_name()
  named = named + 1
  return "pg_temp.moonshard_rows_" .. named
end

---@param spool moonshard.Spool
---@return boolean
function temp_tables.can_store(spool)
  if any(spool.types, function(column_type) return column_type.is_pseudo end) then return false end
  return spool.columns[1] ~= nil and #spool.columns <= temp_tables.MAX_COLUMNS
end

-- The user's index may be partial, or of another method, so it does not prove that a btree takes these values.
local function index_definition(spool, positions)
  local keys, length = {}, 0
  for i, position in ipairs(positions) do
    length = length + spool.longest[position]
    if not spool.types[position].btree or length > MAX_KEY_TEXT then break end
    keys[i] = "c" .. position
  end
  if keys[1] then return "(" .. table.concat(keys, ", ") .. ")" end
  return spool.types[positions[1]].hash and ("USING hash (c%d)"):format(positions[1]) or nil
end

local function is_covered(definition, others)
  local start = definition:sub(1, -2) .. ","
  return any(others, function(other) return other == definition or other:find(start, 1, true) == 1 end)
end

local function longer_first(a, b)
  if #a ~= #b then return #a > #b end
  return a < b
end

local function index_definitions(input)
  local wanted, kept = {}, {}
  for _, positions in ipairs(input.indexes or {}) do wanted[#wanted + 1] = index_definition(input.spool, positions) end
  if input.correlation then wanted[#wanted + 1] = index_definition(input.spool, input.correlation.positions) end
  table.sort(wanted, longer_first)
  for _, definition in ipairs(wanted) do
    if not is_covered(definition, kept) then kept[#kept + 1] = definition end
  end
  return kept
end

---@param spool moonshard.Spool
---@param name string
---@param source string
---@param targets string a select list over the spool
---@return moonshard.SourceSql
function temp_tables.create(spool, name, source, targets)
  local create = ("CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM "):format(name, targets)
  return spools.unit(source, spool:between(create))
end

---@param input moonshard.FinishInput with at least one row
---@param source string
---@param units moonshard.SourceSql[] gets the statements, which must share a transaction with the query
---@param is_indexed boolean
---@param name? string for the table, if several sources must agree on it
---@return moonshard.SqlPiece[] query reads the table
---@return string? name of the table, unless it is the one that the rows spilled into
function temp_tables.load(input, source, units, is_indexed, name)
  local spool, stored = input.spool, {}
  for i = 1, #spool.columns do stored[i] = "c" .. i end
  local spilled = spool.table and spool.table.is_typed and spool.table.name
  name = spilled or name or temp_tables.new_name()
  if not spilled then units[#units + 1] = temp_tables.create(spool, name, source, spool:targets(stored)) end
  for _, definition in ipairs(is_indexed and index_definitions(input) or {}) do
    units[#units + 1] = { source = source, sql = ("CREATE INDEX ON %s %s"):format(name, definition) }
  end
  units[#units + 1] = { source = source, sql = "ANALYZE " .. name }
  return { ("SELECT %s FROM %s"):format(spool:targets(input.names, stored), name) }, not spilled and name or nil
end

return temp_tables
