-- Unique Check: undoes a write that stored a unique key's value which another node has too.
local candidate_nodes = require "moonshard.route.candidate_nodes"
local check = require "moonshard.exec.unique.check"
local checked_write = require "moonshard.exec.checked_write"
local deferred = require "moonshard.exec.unique.deferred"
local deleters = require "moonshard.exec.unique.deleters"
local map = require("moonshard.util.collections").map
local one_row = require "moonshard.exec.unique.one_row"
local placement = require "moonshard.topology.placement"
local row_nodes = require "moonshard.route.row_nodes"
local target_rows = require "moonshard.exec.target_rows"
local unique_keys = require "moonshard.plan.dml.unique_keys"
local write = require "moonshard.exec.write"

local function ask(operator, call)
  local returned = {}
  for i, each in ipairs(operator.keys) do returned[i] = write.ask_for(call, each.stored) end
  if operator.placed then write.ask_for(call, operator.placed) end
  return returned
end

local function by_name(names, row)
  local text_of = {}
  for i, name in ipairs(names) do text_of[name] = row[i] end
  return text_of
end

local function any_row_moves(call, target, rows)
  local columns = placement.of(target.table).columns
  for _, row in ipairs(rows) do
    if row_nodes.find(call, target, by_name(columns, row), row.node) ~= row.node then return true end
  end
  return false
end

-- Under PRIMARY KEY (order_id), with tables chosen by order_id, an equal value can only be in a table of the same name.
-- The nodes that were written are asked too, since a row there may have yet to move.
local function nodes_to_ask(target, batch)
  local key, strategy, names, written, nodes = batch.key, target.table.table, {}, {}, {}
  if not (strategy and strategy.columns[1]) or target.table.hinted then return batch.nodes end
  for _, column in ipairs(strategy.columns) do
    if not unique_keys.has_part(key.index, column) then return batch.nodes end
  end
  for _, row in ipairs(batch.rows) do
    local name = row_nodes.target_of(target, strategy, row_nodes.reader(by_name(key.columns, row)))
    if not (name and row.node) then return batch.nodes end
    names[name], written[row.node] = true, true
  end
  for _, node in ipairs(batch.nodes) do
    if names[node.table] or written[node] then nodes[#nodes + 1] = node end
  end
  return nodes
end

local function write_and_check(operator, call, walker)
  local dispatcher, rules = call.session.dispatcher, call.session.generation.rules
  local answer, due, placed = walker.run(call, operator.inputs[1]), {}, operator.placed
  local transaction, nodes = assert(dispatcher.transaction), candidate_nodes.all(call, operator.target.table)
  local moves = placed and any_row_moves(call, operator.target, checked_write.rows(operator, call, walker, placed))
  for _, each in ipairs(operator.keys) do
    local rows = checked_write.rows(operator, call, walker, each.stored)
    local is_due = rows[1] and (moves or call.takes_rows or not each.only_if_moved)
    local batch = is_due and { key = each.key, rows = rows, nodes = nodes }
    if batch and deferred.applies(transaction, each.key) then
      deferred.add(transaction, rules, batch)
    elseif batch then
      if call.takes_rows then check.among_themselves(dispatcher, rules, batch) end
      batch.nodes = nodes_to_ask(operator.target, batch)
      due[#due + 1] = batch
    end
  end
  if due[1] then check.run(dispatcher, rules, due) end
  return answer
end

local function try_one_row(operator, call, walker, returned)
  local short = one_row.plan(call, operator, walker.places(call, operator), function(batch)
    return nodes_to_ask(operator.target,
      { key = batch.key, rows = batch.rows, nodes = candidate_nodes.all(call, operator.target.table) })
  end)
  if not short then return nil end
  if short.is_certain then
    for _, each in ipairs(operator.keys) do call.state[each.stored] = nil end
  end
  local function run_insert(demand) return walker.run(call, operator.inputs[1], demand) end
  local answer = one_row.run(short, call.session.dispatcher, run_insert, returned)
  if not answer then ask(operator, call) end
  return answer
end

---@param operator moonshard.UniqueCheck
local function run(operator, call, walker, returned)
  local answer = operator.plain_insert and try_one_row(operator, call, walker, returned)
  if answer then return answer end
  -- The write may be undone and run again, which would close a snapshot that it had taken itself.
  target_rows.snapshot(call)
  return deleters.outlast(call.session.dispatcher, function() return write_and_check(operator, call, walker) end)
end

local function key_names(operator)
  return map(operator.keys, function(each) return each.key.name end)
end

return checked_write.kind { label = "Unique Check", names = key_names, ask = ask, run = run }
