-- Writes the statements that put spooled rows in a temporary table, with indexes and statistics.
local any = require("moonshard.util.collections").any
local spools = require "moonshard.exec.spool"

local temp_tables = {}

-- A btree entry may take 2,704 bytes. Stored values can be somewhat longer than their text.
local MAX_KEY_TEXT = 1000

---@param spool moonshard.Spool
---@return boolean
function temp_tables.can_store(spool)
  if any(spool.types, function(column_type) return column_type.is_pseudo end) then return false end
  return spool.columns[1] ~= nil and #spool.columns <= 1600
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

---@param input moonshard.FinishInput with at least one row
---@param name string for the table
---@param source string
---@param units moonshard.SourceSql[] gets the statements, which must share a transaction with the query
---@return moonshard.SqlPiece[] query reads the table
function temp_tables.load(input, name, source, units)
  local spool, stored = input.spool, {}
  for i = 1, #spool.columns do stored[i] = "c" .. i end
  local create = ("CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM "):format(name, spool:targets(stored))
  units[#units + 1] = spools.unit(source, spool:between(create))
  for _, definition in ipairs(index_definitions(input)) do
    units[#units + 1] = { source = source, sql = ("CREATE INDEX ON %s %s"):format(name, definition) }
  end
  units[#units + 1] = { source = source, sql = "ANALYZE " .. name }
  return { ("SELECT %s FROM %s"):format(spool:targets(input.names, stored), name) }
end

return temp_tables
