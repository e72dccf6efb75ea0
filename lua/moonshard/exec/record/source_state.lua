-- Finds what one data source holds of one table: its record and its physical tables.
local description = require "moonshard.exec.record.description"
local dynamic_nodes = require "moonshard.topology.dynamic_nodes"
local store = require "moonshard.exec.record.store"

local source_state = {}

---@class moonshard.SourceState
---@field source string
---@field name string the logical table's
---@field database moonshard.Database
---@field schema? string where the table is, or would be made
---@field version integer of its row among the records; 0 for none
---@field record? moonshard.PlacementRecord nil also once the tables that it describes have been dropped
---@field standing string[] the tables that the record describes and that still exist
---@field relations moonshard.FoundRelations the physical tables of the rules and of the record that exist
---@field unlisted string[] those of them that the rules do not know
---@field has_nodes boolean some of `relations` are nodes of the rules

-- An INTERVAL rule with no datetime-upper also covers tables that are made later, such as next month's.
local function later_of(stored)
  local record = stored.record
  if not (stored.standing[1] and record.table) or description.has_plugin(record) then return nil end
  return record.table.algorithm == "INTERVAL" and description.strategies(record, stored.name).table.algorithm.later
end

local function is_listed(logical, source, name)
  local nodes = logical.node_at[source]
  return nodes and (nodes[name] or logical.dynamic and dynamic_nodes.suffix_of(logical, name))
end

local function sort_relations(state, logical, found, later)
  local is_recorded = {}
  for _, name in ipairs(state.record and state.record.nodes or {}) do is_recorded[name] = true end
  for name, relation in pairs(found) do
    if is_listed(logical, state.source, name) then
      state.relations[name], state.has_nodes = relation, true
    elseif is_recorded[name] or later and later.suffix(name:sub(#later.prefix + 1)) then
      state.relations[name], state.unlisted[#state.unlisted + 1] = relation, name
    end
  end
  table.sort(state.unlisted)
end

---@param control moonshard.ControlConnection
---@param source string
---@param logical moonshard.Table
---@param schema? string nil for the data source's own search path
---@return moonshard.SourceState
function source_state.read(control, source, logical, schema)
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
  -- With an empty search path, the state has no schema.
  for i = 1, math.max(#path, 1) do
    local candidate = path[i]
    local stored = stored_in[candidate] or { version = 0, standing = {} }
    local state = {
      source = source, name = logical.name, database = database, schema = candidate, version = stored.version,
      record = stored.standing[1] and stored.record, standing = stored.standing, relations = {}, unlisted = {},
      has_nodes = false,
    }
    sort_relations(state, logical, found_in[candidate] or {}, state.record and later)
    if state.record or state.has_nodes then return state end
    first = first or state
  end
  return first
end

return source_state
