-- Unique Check: undoes a write that stored a unique key's value which another node has too.
local candidate_nodes = require "moonshard.route.candidate_nodes"
local check = require "moonshard.exec.unique.check"
local deferred = require "moonshard.exec.unique.deferred"
local deleters = require "moonshard.exec.unique.deleters"
local one_row = require "moonshard.exec.unique.one_row"
local placement = require "moonshard.topology.placement"
local row_nodes = require "moonshard.route.row_nodes"
local target_rows = require "moonshard.exec.target_rows"
local unique_keys = require "moonshard.plan.dml.unique_keys"
local write = require "moonshard.exec.write"

local unique_check = { atomic = true }

local function ask(operator, call)
  local returned = {}
  for i, each in ipairs(operator.keys) do returned[i] = write.ask_for(call, each.stored) end
  return returned, operator.placed and write.ask_for(call, operator.placed)
end

local function written_rows(operator, places, rows_at)
  local rows = {}
  for i, place in ipairs(places) do
    for _, row in ipairs(rows_at[i] or {}) do
      row.node, rows[#rows + 1] = place[operator.target.index], row
    end
  end
  return rows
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
  local returned, placed = ask(operator, call)
  local short = operator.plain_insert and one_row.plan(call, operator, walker.places(call, operator), function(batch)
    return nodes_to_ask(operator.target,
      { key = batch.key, rows = batch.rows, nodes = candidate_nodes.all(call, operator.target.table) })
  end)
  local answer, due = walker.run(call, operator.inputs[1], short and { followers = short.here }), {}
  if short and one_row.finish(short, dispatcher, returned) then return answer end
  local transaction, nodes = assert(dispatcher.transaction), candidate_nodes.all(call, operator.target.table)
  local places = walker.places(call, operator)
  local moves = placed and any_row_moves(call, operator.target, written_rows(operator, places, placed))
  for i, each in ipairs(operator.keys) do
    local rows = written_rows(operator, places, returned[i])
    local batch = rows[1] and (moves or not each.only_if_moved) and { key = each.key, rows = rows, nodes = nodes }
    if batch and deferred.applies(transaction, each.key) then
      deferred.add(transaction, rules, batch)
    elseif batch then
      batch.nodes = nodes_to_ask(operator.target, batch)
      due[#due + 1] = batch
    end
  end
  if due[1] then check.run(dispatcher, rules, due) end
  return answer
end

---@param operator moonshard.UniqueCheck
function unique_check.run(operator, call, walker)
  -- The write may be undone and run again, which would close a snapshot that it had taken itself.
  target_rows.snapshot(call)
  return deleters.outlast(call.session.dispatcher, function() return write_and_check(operator, call, walker) end)
end

unique_check.prepare = ask

---@param operator moonshard.UniqueCheck
function unique_check.explain(operator, _, step)
  local names = {}
  for i, each in ipairs(operator.keys) do names[i] = each.key.name end
  step.label, step.detail = "Unique Check", table.concat(names, ", ")
end

return unique_check
