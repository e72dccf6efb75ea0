-- Makes the copies of a broadcast table equal after a trigger has given each its own values, as
-- `NEW.updated_at := clock_timestamp()` does. The rows that the first copy stored overwrite those of the others.
-- The triggers are disabled for that, inside the transaction, so nobody else ever sees them disabled.
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local quote = require "moonshard.sql.quote"
local row_sink = require "moonshard.exec.row_sink"
local stored_tables = require "moonshard.exec.moves.stored_tables"

local overwrite_copies = {}

local TABLE_IN_USE = "55006"
local UPDATE = "UPDATE %s AS t SET %s FROM ROWS FROM (%s) AS given (%s) WHERE %s"

local function refuse(logical, reason)
  errors.refuse("the copies of %s would get different values from a trigger, and %s", logical.name, reason)
end

-- Only those that differ are set, since an identity column may not be.
local function differing_columns(stored, key, rows_on)
  local columns, types, positions = {}, {}, {}
  for i, name in ipairs(stored.columns) do
    local is_wanted = index_of(key, name) ~= nil
    for copy = 2, #rows_on do
      for n, row in ipairs(rows_on[copy]) do is_wanted = is_wanted or row[i] ~= rows_on[1][n][i] end
    end
    if is_wanted then columns[#columns + 1], types[#types + 1], positions[#positions + 1] = name, stored.types[i], i end
  end
  return { source = stored.source, sql = stored.sql, columns = columns, types = types }, positions
end

local function read_written(dispatcher, logical, copies, key, returned)
  local queries, positions = {}, {}
  for i, stored in ipairs(copies) do
    queries[i] = { table = stored, columns = copies[1].columns, condition = stored_tables.LISTED, ctids = {} }
    for n, row in ipairs(returned[i]) do queries[i].ctids[n] = row[1] end
  end
  for i, name in ipairs(key) do
    positions[i] = index_of(copies[1].columns, name) or refuse(logical, "its primary key is a generated column")
  end
  local rows_on, first_keys = stored_tables.lock_rows(dispatcher, queries), nil
  for i, rows in ipairs(rows_on) do
    if #rows ~= #returned[i] then refuse(logical, "another trigger has changed the rows again") end
    local keys, key_of = {}, {}
    for n, row in ipairs(rows) do
      local parts = {}
      for j, position in ipairs(positions) do parts[j] = row[position] end
      keys[n] = table.concat(parts, "\0")
      key_of[row] = keys[n]
    end
    table.sort(rows, function(a, b) return key_of[a] < key_of[b] end)
    table.sort(keys)
    first_keys = first_keys or table.concat(keys, "\0")
    if table.concat(keys, "\0") ~= first_keys then refuse(logical, "those include the primary key") end
  end
  return rows_on
end

local function add_units(units, stored, assignments, rest, params)
  local function alter(action, trigger)
    if bit.band(trigger.events, stored_tables.UPDATE) == 0 then return end
    local sql = ("ALTER TABLE %s %s TRIGGER %s"):format(stored.sql, action, quote.name(trigger.name))
    units[#units + 1] = { source = stored.source, sql = sql }
  end
  for _, trigger in ipairs(stored.triggers) do alter("DISABLE", trigger) end
  local sql = UPDATE:format(stored.sql, assignments, unpack(rest))
  units[#units + 1] = { source = stored.source, sql = sql, params = params }
  for _, trigger in ipairs(stored.triggers) do alter(trigger.is_always and "ENABLE ALWAYS" or "ENABLE", trigger) end
end

---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table
---@param overwrite moonshard.Overwrite
---@param places moonshard.Place[]
---@param returned any[][][] for each place, the ctid of each written row
function overwrite_copies.run(dispatcher, logical, overwrite, places, returned)
  local wanted, key = {}, overwrite.key
  for i, place in ipairs(places) do
    wanted[i] = { node = logical.nodes_on[place.source][1], schema = overwrite.schema }
  end
  local copies = stored_tables.describe(dispatcher, wanted) --[[@as moonshard.StoredTable[] ]]
  for _, stored in ipairs(copies) do
    if not stored.is_plain then refuse(logical, "it has partitions, inheritance, rules or row security") end
    if not stored.is_own then refuse(logical, "only the table's owner can make them equal") end
  end
  local rows_on = read_written(dispatcher, logical, copies, key, returned)
  local into, positions = differing_columns(copies[1], key, rows_on)
  if #into.columns == #key then refuse(logical, "they differ in a generated column") end
  local sink, assignments, tests, units = row_sink.new(), {}, {}, {}
  for _, row in ipairs(rows_on[1]) do
    local values = {}
    for i, position in ipairs(positions) do values[i] = row[position] end
    sink:add(into, values)
  end
  local casts, functions, aliases, params = sink:as_rows(into)
  for i, name in ipairs(into.columns) do
    local is_key = index_of(key, name)
    table.insert(is_key and tests or assignments, (is_key and "t." or "") .. quote.name(name) .. " = " .. casts[i])
  end
  for i = 2, #copies do
    add_units(units, copies[i], table.concat(assignments, ", "), { functions, aliases, table.concat(tests, " AND ") },
      params)
  end
  local ok, failure = pcall(dispatcher.run, dispatcher, units, true)
  if ok then return end
  if not errors.is(failure) or (failure --[[@as moonshard.Error]]).sqlstate ~= TABLE_IN_USE then error(failure, 0) end
  refuse(logical, "deferred checks are pending on it: run SET CONSTRAINTS ALL IMMEDIATE first")
end

return overwrite_copies
