-- The lookupIndexes key of a sharded or child table: the columns whose values tell which node holds a row.
local bit = require "bit"
local hash = require "moonshard.ffi.hash"
local names = require "moonshard.topology.names"

local lookup_indexes = {}

---@class moonshard.LookupIndex
---@field table moonshard.Table
---@field column string
---@field line integer in the rules file
---@field fingerprint string of the table, the column and the nodes. Hosts share an index only if they agree on these.

local function fingerprint(logical, column)
  local parts = { logical.name, column }
  for _, node in ipairs(logical.nodes) do parts[#parts + 1] = node.source .. "\0" .. node.table end
  return bit.tohex(hash.partition.text(table.concat(parts, "\0")))
end

local function add(spelling, columns, rules)
  local logical = spelling.table
  logical.lookup_indexes, rules.lookup_indexes = {}, rules.lookup_indexes or {}
  for i, written in ipairs(columns) do
    local column = names.column(written.value, spelling.spell)
    logical.lookup_indexes[i] = {
      table = logical, column = column, line = written.line, fingerprint = fingerprint(logical, column),
    }
    table.insert(rules.lookup_indexes, logical.lookup_indexes[i])
  end
end

---@param record moonshard.Record the table's rule
---@param spellings table[]
---@param rules moonshard.Builder
---@param report moonshard.Report
function lookup_indexes.apply(record, spellings, rules, report)
  local columns, line, seen = record.lookupIndexes, record.lines.lookupIndexes, {}
  if not (columns and columns[1] and spellings[1]) then return end
  for _, column in ipairs(columns) do
    if seen[names.fold(column.value)] then return report:problem(line, '"%s" is listed twice', column.value) end
    seen[names.fold(column.value)] = true
  end
  for _, spelling in ipairs(spellings) do add(spelling, columns, rules) end
end

---Marks the tables whose writes can change an indexed table: itself, its ancestors, and those bound to any of these.
---Their foreign keys may cascade to it, and their rows take its rows along when they move.
---@param rules moonshard.Builder
---@param report moonshard.Report
function lookup_indexes.settle(rules, report)
  local groups = {}
  for _, index in ipairs(rules.lookup_indexes or {}) do
    if index.table.dynamic then
      report:problem(index.line, 'a lookup index needs a fixed list of nodes, but "%s" may get later tables: give it '
        .. "a datetime-upper", index.table.name)
    end
    local logical = index.table ---@type moonshard.Table?
    while logical do
      groups[logical.binding] = true
      local link = logical.parent_link
      if link and link.other_spelling then groups[link.other_spelling.parent.binding] = true end
      logical = link and link.parent
    end
  end
  for _, logical in ipairs(rules.spellings) do logical.reaches_lookup_index = groups[logical.binding] end
end

return lookup_indexes
