-- Finds what one data source holds of one table: its record and its physical tables.
local description = require "moonshard.exec.record.description"
local dynamic_nodes = require "moonshard.topology.dynamic_nodes"
local store = require "moonshard.exec.record.store"

local survey = {}

---@class moonshard.Share
---@field source string
---@field name string the logical table's
---@field database moonshard.Database
---@field schema? string where the table is, or would be made
---@field version integer of its row among the records; 0 for none
---@field record? moonshard.PlacementRecord nil also once the tables that it describes have been dropped
---@field standing string[] those tables
---@field relations moonshard.FoundRelations the physical tables of the rules and of the record that exist
---@field unlisted string[] those of them that the rules do not know
---@field has_nodes boolean there are others

-- A rule with no datetime-upper also had the tables after those that it listed.
local function later_of(stored)
  local record = stored.record
  if not (stored.standing[1] and record.table) or description.has_plugin(record) then return nil end
  return record.table.algorithm == "INTERVAL" and description.strategies(record, stored.name).table.algorithm.later
end

local function is_listed(logical, source, name)
  local nodes = logical.node_at[source]
  return nodes and (nodes[name] or logical.growth and dynamic_nodes.suffix_of(logical, name))
end

local function sort_relations(share, logical, found, later)
  local is_recorded = {}
  for _, name in ipairs(share.record and share.record.nodes or {}) do is_recorded[name] = true end
  for name, relation in pairs(found) do
    if is_listed(logical, share.source, name) then
      share.relations[name], share.has_nodes = relation, true
    elseif is_recorded[name] or later and later.suffix(name:sub(#later.prefix + 1)) then
      share.relations[name], share.unlisted[#share.unlisted + 1] = relation, name
    end
  end
  table.sort(share.unlisted)
end

---@param control moonshard.ControlConnection
---@param source string
---@param logical moonshard.Table
---@param schema? string nil for the data source's own search path
---@return moonshard.Share
function survey.share(control, source, logical, schema)
  local database, stored_in, wanted, later = store.identify(control), {}, {}, nil
  local path = schema and { schema } or database.search_path
  for i, node in ipairs(logical.nodes_on[source] or {}) do wanted[i] = node.table end
  for _, stored in ipairs(store.records(control, database, logical.name)) do
    stored_in[stored.schema], later = stored, later or later_of(stored)
    table.move(stored.record.nodes, 1, #stored.record.nodes, #wanted + 1, wanted)
  end
  local found_in = (logical.kind ~= "single" or next(stored_in))
    and store.relations(control, path, wanted, later and later.prefix or nil) or {}
  local first
  for _, candidate in ipairs(path) do
    local stored = stored_in[candidate] or { version = 0, standing = {} }
    local share = {
      source = source, name = logical.name, database = database, schema = candidate, version = stored.version,
      record = stored.standing[1] and stored.record, standing = stored.standing, relations = {}, unlisted = {},
      has_nodes = false,
    }
    sort_relations(share, logical, found_in[candidate] or {}, share.record and later)
    if share.record or share.has_nodes then return share end
    first = first or share
  end
  return first or {
    source = source, name = logical.name, database = database, version = 0, standing = {}, relations = {},
    unlisted = {}, has_nodes = false,
  }
end

return survey
