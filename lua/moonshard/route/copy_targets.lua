-- Finds the node of each row that the COPY splitter has scanned, for COPY FROM and for resharding.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local nodes = require "moonshard.route.nodes"

local copy_targets = {}

local function binary_text(bytes, column)
  if column.family == "uuid" then return (bytes:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end)) end
  return (column.family == "text" or column.family == "bpchar") and bytes or nil
end

-- Gives a function from a row of the last scan to its key, or nil if that cannot be read here.
local function key_reader(layout, column, rows)
  local position, reader = layout.position_of[column.name], column.reader
  if not (position and column.family) or layout.options.force_null then return function() return nil end end
  if column.family == "integer" then
    local values, is_integer = rows:integers(position)
    return function(row) return is_integer[row] and reader.integer(values[row]) or nil end
  end
  local is_binary = layout.options.format == "binary"
  return function(row)
    local text = rows:field(row, position)
    if text and is_binary then text = binary_text(text, column) end
    local key = text and reader.text(text)
    return key and canonical.fits(key, column.type, column.typmod) and key or nil
  end
end

-- Gives a function from a row to the name that a strategy chooses. It gives no name if that fails.
local function chooser(layout, columns, strategy, rows)
  local readers, types = {}, {}
  for i, name in ipairs(strategy.columns) do
    local column = columns[name]
    readers[i], types[i] = key_reader(layout, column, rows), column.type
  end
  local read, type_name = readers[1], types[1]
  if not readers[2] then
    local period = canonical.family(type_name) == "integer" and strategy.period
    return function(row)
      local key = read(row)
      if period and type(key) == "number" and key >= 0 then return strategy.by_residue[key % period] end
      return key and strategy.attempt(key, type_name)
    end
  end
  local keys = {}
  return function(row)
    for i = 1, #readers do
      keys[i] = readers[i](row)
      if not keys[i] then return nil end
    end
    local ok, name = errors.try(strategy.exact, keys, types)
    return ok and name
  end
end

local function node_at(logical, source, name)
  if source and name then return logical.node_at[source][name] end
  local found = nodes.at(logical, source, name)
  return not found[2] and found[1]
end

---Sets the target of each row of the last scan to the index of its node. It is 0 where there is any doubt, and the
---caller then takes a slower way that can report the cause.
---@param rows moonshard.Splitter
---@param logical moonshard.Table
---@param columns? table<string, table> the type, family and reader of each sharding column; nil if it has none
---@param layout { position_of: table<string, integer>, options: table } where the columns are, and COPY's options
function copy_targets.set(rows, logical, columns, layout)
  local source_of = columns and logical.database and chooser(layout, columns, logical.database, rows)
  local name_of = columns and logical.table and chooser(layout, columns, logical.table, rows)
  local targets = rows.targets
  for row = 0, rows.count - 1 do
    local source, name = source_of and source_of(row), name_of and name_of(row)
    local node = (source or not source_of) and (name or not name_of) and node_at(logical, source, name)
    targets[row] = node and node.index or 0
  end
end

return copy_targets
