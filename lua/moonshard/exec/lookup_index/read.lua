-- Routes `SELECT ... FROM account WHERE email = $1` through a lookup index: first the entries, then the nodes that they
-- name. The nodes test the value again, so an outdated entry does no harm.
--
-- A row may move between those two steps. The answer is still that of one moment if neither step found anything, or
-- if the second found the only row that a unique value can have. Otherwise both are done again under one snapshot.
local consistent_read = require "moonshard.exec.consistent_read"
local entries = require "moonshard.exec.lookup_index.entries"
local executions = require "moonshard.route.execution"
local isolation = require "moonshard.txn.isolation"
local keys = require "moonshard.route.keys"
local render = require "moonshard.route.render"
local triggers = require "moonshard.exec.lookup_index.triggers"
local trust = require "moonshard.exec.trust"

local read = {}

local function on_one_node(route, node, streams)
  local unit = render.unit(route.plan.template, route.call, { node, source = node.source, alone = true })
  local dispatcher = route.call.session.dispatcher
  return (streams and dispatcher.stream or dispatcher.run)(dispatcher, { unit })[1]
end

-- If no node has the value, the query still runs on one, for its columns or its `count(*)`.
local function on_nodes(route, run, nodes, home_node)
  if not nodes[2] then return on_one_node(route, nodes[1] or home_node, route.call.streams) end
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

local function may_need_no_snapshot(indexed, node_count)
  return indexed.shows_matches and (node_count == 0 or node_count == 1 and indexed.is_unique)
end

local function without_snapshot(route, indexed, nodes, home_node)
  if not may_need_no_snapshot(indexed, #nodes) then return nil end
  local answer = on_one_node(route, nodes[1] or home_node)
  return (answer.count > 0) == (nodes[1] ~= nil) and answer or nil
end

local function key_of(call, indexed)
  local key = keys.read(call, indexed.value, indexed.key)
  return type(key) ~= "userdata" and key or nil
end

---@param route moonshard.Route whose plan has an `indexed_read`
---@param run fun(route: moonshard.Route): moonshard.Cursor runs it as if there were no index
---@return moonshard.Cursor? answer nil if the index is of no use to this call
function read.try(route, run)
  local call, indexed = route.call, assert(route.plan.indexed_read)
  local dispatcher = call.session.dispatcher
  local transaction, modes = dispatcher.transaction, dispatcher.settings.modes
  if not route.distributed or route.explains or call.hint or call.types then return nil end
  local level = isolation.level(dispatcher.pools, transaction and transaction.modes or modes)
  local key = key_of(call, indexed)
  if level == "serializable" or modes and not transaction or not key then return nil end

  consistent_read.before_statement(route)
  local index = triggers.stored_index(indexed.index, indexed.relation)
  local nodes = entries.nodes_of(dispatcher, index, { key })
  if not nodes then return nil end
  local home = select(2, entries.place(indexed.index, key))
  local home_node = indexed.index.table.nodes_on[home][1]
  if transaction and transaction.reserved or not dispatcher.pools.consistent_reads then
    return on_nodes(route, run, nodes, home_node)
  end
  local answer = without_snapshot(route, indexed, nodes, home_node)
  if answer or transaction then return answer end
  local sources = { [home] = true }
  for _, node in ipairs(nodes) do sources[node.source] = true end
  answer = consistent_read.run_on(route, sources, under_snapshot, run, index, key, sources, home_node)
  if not answer then dispatcher.options.snapshots = nil end
  return answer
end

---The same for exec/point_read.lua, in the cases that need no snapshot.
---@param generation moonshard.Generation
---@param plan moonshard.Plan with an `indexed_read`, and whose table is trusted
---@param request moonshard.Request
---@param run fun(generation: table, plan: table, node: table, sql: any, params: table?): table|false, any
---@return table|false|nil rows false if it failed, nil if a session must run it
---@return any failure
function read.try_without_session(generation, plan, request, run)
  local indexed, template, pools = assert(plan.indexed_read), assert(plan.template), generation.pools
  if plan.commented or plan.physical or template.open[1] or not indexed.shows_matches then return nil end
  if isolation.level(pools) == "serializable" then return nil end
  local call, now, reviewed_at = executions.new(request), pools.host.now(), generation.records.reviewed_at
  local key = key_of(call, indexed)
  local query = key and entries.query(pools, triggers.stored_index(indexed.index, indexed.relation), key)
  if not (query and trust.is_usable(reviewed_at[query.source], now)) then return nil end
  local node = query.nodes[1]
  local found, failure = run(generation, plan, node, query)
  if not found then return found, failure end
  local entry = found[1]
  local has_entry = entry ~= nil and type(entry.source_name) == "string"
  if not entry or not may_need_no_snapshot(indexed, has_entry and #found or 0) then return nil end
  if has_entry then node = (indexed.index.table.node_at[entry.source_name] or {})[entry.table_name] end
  if not (node and trust.is_usable(reviewed_at[node.source], now)) then return nil end
  local unit = render.unit(template, call, { node, source = node.source, alone = true })
  found, failure = run(generation, plan, node, unit.sql, unit.params)
  if found and (found[1] ~= nil) ~= has_entry then return nil end
  return found, failure
end

return read
