-- Routes `SELECT ... FROM account WHERE email = $1` through a lookup index: first the entries, then the nodes that they
-- name. The nodes test the value again, so an outdated entry does no harm.
--
-- A row may move between those two steps. The answer is still that of one moment if neither step found anything, or
-- if the second found the only row that a unique value can have. Otherwise both are done again under one snapshot.
local consistent_read = require "moonshard.exec.consistent_read"
local entries = require "moonshard.exec.lookup_index.entries"
local isolation = require "moonshard.txn.isolation"
local keys = require "moonshard.route.keys"
local render = require "moonshard.route.render"
local triggers = require "moonshard.exec.lookup_index.triggers"

local read = {}

local function on_one_node(route, node)
  local unit = render.unit(route.plan.template, route.call, { node, source = node.source, alone = true })
  return route.call.session.dispatcher:run({ unit })[1]
end

-- If no node has the value, the query still runs on one, for its columns or its `count(*)`.
local function on_nodes(route, run, nodes, home_node)
  if not nodes[2] then return on_one_node(route, nodes[1] or home_node) end
  route.call.lookup_nodes = nodes
  return run(route)
end

local function under_snapshot(route, run, index, key, sources, home_node)
  local nodes = entries.nodes_of(route.call.session.dispatcher, index, { key })
  if not nodes then return nil end
  for _, node in ipairs(nodes) do
    if not sources[node.source] then return nil end
  end
  return on_nodes(route, run, nodes, home_node)
end

local function attempt_quickly(route, lookup, nodes, home_node)
  if not lookup.shows_matches or nodes[2] or nodes[1] and not lookup.is_unique then return nil end
  local answer = on_one_node(route, nodes[1] or home_node)
  return (answer.count > 0) == (nodes[1] ~= nil) and answer or nil
end

---@param route moonshard.Route whose plan has an `indexed_read`
---@param run fun(route: moonshard.Route): moonshard.Cursor runs it as if there were no index
---@return moonshard.Cursor? answer nil if the index is of no use to this call
function read.try(route, run)
  local call, lookup = route.call, assert(route.plan.indexed_read)
  local dispatcher = call.session.dispatcher
  local transaction, modes = dispatcher.transaction, dispatcher.settings.modes
  if not route.distributed or route.explains or call.hint or call.streams or call.types then return nil end
  local level = isolation.level(dispatcher.pools, transaction and transaction.modes or modes)
  local key = keys.read(call, lookup.value, lookup.key)
  if level == "serializable" or modes and not transaction or key == nil or type(key) == "userdata" then return nil end

  consistent_read.before_statement(route)
  local index = triggers.stored_index(lookup.index, lookup.relation)
  local nodes = entries.nodes_of(dispatcher, index, { key })
  if not nodes then return nil end
  local home = select(2, entries.place(lookup.index, key))
  local home_node = lookup.index.table.nodes_on[home][1]
  if transaction and transaction.reserved or not dispatcher.pools.consistent_reads then
    return on_nodes(route, run, nodes, home_node)
  end
  local answer = attempt_quickly(route, lookup, nodes, home_node)
  if answer or transaction then return answer end
  local sources = { [home] = true }
  for _, node in ipairs(nodes) do sources[node.source] = true end
  answer = consistent_read.run_on(route, sources, under_snapshot, run, index, key, sources, home_node)
  if not answer then dispatcher.options.snapshots = nil end
  return answer
end

return read
