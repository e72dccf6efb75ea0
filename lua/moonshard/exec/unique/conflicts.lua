-- Before an INSERT ... ON CONFLICT runs, finds what each of its rows conflicts with: a stored row, or an earlier one.
local batches = require "moonshard.exec.unique.batch"
local candidate_nodes = require "moonshard.route.candidate_nodes"
local deleters = require "moonshard.exec.unique.deleters"
local keys = require "moonshard.route.keys"
local lookup_index = require "moonshard.exec.lookup_index.unique"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local row_locks = require "moonshard.exec.locks.rows"
local rows = require "moonshard.route.rows"

local conflicts = {}

---@class moonshard.ProposedRow: moonshard.UniqueValue
---@field number integer in VALUES, from 0

---@class moonshard.ProposedBatch: moonshard.KeyBatch
---@field rows moonshard.ProposedRow[] those whose value is known
---@field first_of table<integer, integer> by row number: the first row that has the same value

-- By column and row. A value that cannot be known before it is stored is missing.
local function proposed_values(operator, call, walker, node)
  local insert, values, units, asked = operator.insert, {}, {}, {}
  for _, column in ipairs(operator.proposed) do
    local known, typed, defaulted = {}, {}, {}
    local evaluated = call.evaluated and call.evaluated[column.name] or {}
    for i = 0, rows.count(call, insert) - 1 do
      known[i] = evaluated[i]
      local is_typed = column.cell and not keys.is_default(call, insert.rows, i, column.cell)
      if known[i] == nil then table.insert(is_typed and typed or defaulted, i) end
    end
    values[column.name] = known
    if typed[1] and column.template then
      walker.supply(call, column.template)
      local place = { source = node.source, rows = typed, [insert.target.index] = node }
      units[#units + 1] = render.unit(column.template, call, place)
      asked[#units] = { known = known, rows = typed }
    end
    if defaulted[1] and column.default then
      units[#units + 1] = { source = node.source, sql = "SELECT " .. column.default }
      asked[#units] = { known = known, rows = defaulted }
    end
  end
  for n, answer in ipairs(units[1] and call.session.dispatcher:run(units) or {}) do
    local texts = result.first_column(answer)
    for k, i in ipairs(asked[n].rows) do asked[n].known[i] = texts[k] or texts[1] end
  end
  return values
end

local function note_repeats(dispatcher, batch, source)
  for _, pair in ipairs(batches.repeats(dispatcher, batch, source)) do
    batch.first_of[batch.rows[tonumber(pair[1])].number] = batch.rows[tonumber(pair[2])].number
  end
end

---@param operator moonshard.OnConflict
---@param call moonshard.Execution
---@param walker moonshard.Walker
---@param node moonshard.DataNode one that the INSERT goes to; its server computes the values
---@return moonshard.ProposedBatch[] list one for each certain arbiter
function conflicts.proposed(operator, call, walker, node)
  local values, list = proposed_values(operator, call, walker, node), {}
  for _, key in ipairs(operator.arbiters) do
    local batch = { key = key, rows = {}, first_of = {}, nodes = candidate_nodes.all(call, key.table) }
    for i = 0, operator.certain[key] and rows.count(call, operator.insert) - 1 or -1 do
      local row, is_known = { number = i }, true
      for j, name in ipairs(key.columns) do
        row[j], is_known = values[name][i], is_known and values[name][i] ~= nil
      end
      batch.rows[#batch.rows + 1] = is_known and row or nil
    end
    if batch.rows[1] then batches.check_session(call.session.dispatcher, key, node) end
    if batch.rows[2] then note_repeats(call.session.dispatcher, batch, node.source) end
    list[#list + 1] = batch
  end
  return list
end

---@param dispatcher moonshard.Dispatcher
---@param list moonshard.ProposedBatch[]
---@param locks boolean lock the rows that are found: if one were deleted, the proposed row would land on the wrong node
---@return table<integer, moonshard.DataNode> node_of by row number, where a stored row has its value
function conflicts.stored(dispatcher, list, locks)
  local probes, node_of = {}, {}
  for _, batch in ipairs(list) do
    -- A lookup index is read anew on each try, since a rival may have stored the value meanwhile.
    local nodes = lookup_index.nodes(dispatcher, batch) or batch.nodes
    for _, probe in ipairs(batches.probes { key = batch.key, rows = batch.rows, nodes = nodes }) do
      probe.sql, probes[#probes + 1] = locks and probe.sql .. " FOR NO KEY UPDATE OF t" or probe.sql, probe
    end
  end
  if not probes[1] then return node_of end
  for i, answer in ipairs(locks and row_locks.write(dispatcher, probes, list[1].key.table) or dispatcher:run(probes)) do
    for _, stored in ipairs(result.raw(answer).rows) do
      local probe = probes[i]
      local found = { key = probe.batch.key, node = probe.node, row = probe.rows[tonumber(stored[1])] }
      local is_gone = not locks and batches.is_marked(stored) and deleters.await(dispatcher, found)
      if not is_gone then node_of[found.row.number] = found.node end
    end
  end
  return node_of
end

return conflicts
