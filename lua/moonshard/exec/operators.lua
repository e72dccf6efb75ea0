-- Walks a tree of operators, to run it or to explain it. What each kind does is in its file in exec/operators/.
local cursor = require "moonshard.pg.cursor"
local parameter_types = require "moonshard.exec.parameter_types"

---@class moonshard.Walker
local operators = {}

---What an operator asks of its input.
---@class moonshard.Demand
---@field streams? boolean fetch the rows as they are read
---@field lossless? boolean the text of the rows will be read back, so it must lose nothing
---@field cut? moonshard.Cut only these rows are wanted
---@field spill? moonshard.SpillTarget of a Spool: only SQL on that server reads the rows
---@field followers? moonshard.Followers of an Insert of one row
---@field staging? moonshard.Staging of a Substatement that is one batch of an INSERT
---@field any_order? boolean the units' rows may be mixed

---An operator as it is shown.
---@class moonshard.ExplainStep
---@field operator moonshard.Operator
---@field inputs moonshard.ExplainStep[]
---@field source? string of the first unit that it or its inputs send
---@field label? string
---@field detail? string
---@field units? moonshard.Unit[] what it sends to the shards
---@field finish? moonshard.Unit what it has one server run over spooled rows

---What a file in exec/operators/ returns.
---@class moonshard.OperatorKind
---@field run fun(operator: any, call: moonshard.Execution, walker: moonshard.Walker,
---demand: moonshard.Demand): moonshard.Cursor[] runs its inputs too
---@field atomic? boolean it runs in a transaction, so that its failure undoes what its inputs wrote
---@field label? string enough, in place of `explain`, for one that has nothing else to show
---@field explain? fun(operator: any, call: moonshard.Execution, step: moonshard.ExplainStep, default_source: string,
---walker: moonshard.Walker)
---@field prepare? fun(operator: any, call: moonshard.Execution, walker: moonshard.Walker): any
---supplies holes before its inputs are explained
---@field places? fun(operator: any, call: moonshard.Execution): moonshard.Place[] of one that writes
---@field columns? fun(operator: any, call: moonshard.Execution, walker: moonshard.Walker): moonshard.Unit

---@type table<string, moonshard.OperatorKind>
local KINDS = {
  append = require "moonshard.exec.operators.append",
  choose = require "moonshard.exec.operators.choose",
  finish = require "moonshard.exec.operators.finish",
  first_match = require "moonshard.exec.operators.first_match",
  limit = require "moonshard.exec.operators.limit",
  lock_rows = require "moonshard.exec.operators.lock_rows",
  merge_sort = require "moonshard.exec.operators.merge_sort",
  scatter = require "moonshard.exec.operators.scatter",
  sort = require "moonshard.exec.operators.sort",
  spool = require "moonshard.exec.operators.spool",
  -- Writes: plan/dml/write.lua says how they nest.
  broadcast = require "moonshard.exec.operators.broadcast",
  broadcast_check = require "moonshard.exec.operators.broadcast_check",
  evaluate = require "moonshard.exec.operators.evaluate",
  insert = require "moonshard.exec.operators.insert",
  insert_select = require "moonshard.exec.operators.insert_select",
  lookup = require "moonshard.exec.operators.lookup",
  merge = require "moonshard.exec.operators.merge",
  modify = require "moonshard.exec.operators.modify",
  modifying_cte = require "moonshard.exec.operators.modifying_cte",
  move_rows = require "moonshard.exec.operators.move_rows",
  number_rows = require "moonshard.exec.operators.number_rows",
  on_conflict = require "moonshard.exec.operators.on_conflict",
  parent_check = require "moonshard.exec.operators.parent_check",
  shard_key_check = require "moonshard.exec.operators.shard_key_check",
  stored_keys = require "moonshard.exec.operators.stored_keys",
  substatement = require "moonshard.exec.operators.substatement",
  unique_check = require "moonshard.exec.operators.unique_check",
}

local NONE = {}

---Readies a call for the operators of a plan.
---@param call moonshard.Execution
---@param plan moonshard.DistributedPlan
function operators.begin(call, plan)
  call.distributed, call.spent, call.fetching = plan, {}, 0
  if plan.probe then call.types = parameter_types.of(call, plan) end
end

local function run_atomically(operator, call, ...)
  return call.session.dispatcher:atomically(KINDS[operator.kind].run, operator, call, ...)
end

---@param call moonshard.Execution
---@param operator moonshard.Operator
---@param demand? moonshard.Demand
---@return moonshard.Cursor[] cursors from a Scatter, one for each unit; from a Spool, none; otherwise one
function operators.run(call, operator, demand)
  local kind, profile = KINDS[operator.kind], (call.whole or call).profile
  local is_write = (operator --[[@as moonshard.Write]]).extra_columns ~= nil
  local run = is_write and call.in_place_of_write or kind.atomic and run_atomically or kind.run
  if profile then return profile:run(run, operator, call, operators, demand or NONE) end
  return run(operator, call, operators, demand or NONE)
end

---Like `run`, with all the rows in one cursor.
---@param call moonshard.Execution
---@param operator moonshard.Operator
---@param demand? moonshard.Demand
---@return moonshard.Cursor
function operators.rows(call, operator, demand)
  return cursor.concat(operators.run(call, operator, demand))
end

---Runs the Spools whose rows a template holds, so that it can be written.
---@param call moonshard.Execution
---@param holder moonshard.Template|moonshard.Operator a template, or an operator whose inputs are all Spools
---@param demand? moonshard.Demand
function operators.supply(call, holder, demand)
  for _, spool in ipairs(holder.inputs or NONE) do operators.run(call, spool, demand) end
end

---SQL whose result starts with the columns of an operator that has run. A server is asked about it to learn what a
---result does not describe, such as collations. A kind with no `columns` gives those of its first input.
---@param call moonshard.Execution
---@param operator moonshard.Operator
---@return moonshard.Unit
function operators.columns(call, operator)
  local columns = KINDS[operator.kind].columns
  return columns and columns(operator, call, operators) or operators.columns(call, operator.inputs[1])
end

---Where a write will run, worked out once. An operator that is wrapped around a write gives that write's places.
---@param call moonshard.Execution
---@param operator moonshard.Operator
---@return moonshard.Place[]
function operators.places(call, operator)
  local places = KINDS[operator.kind].places
  if not places then return operators.places(call, operator.inputs[1]) end
  call.state[operator] = call.state[operator] or places(operator, call)
  return call.state[operator]
end

---Has an operator supply its holes, as when a check asks for its extra columns, without running it.
---@param call moonshard.Execution
---@param operator moonshard.Operator
---@return any asked
function operators.prepare(call, operator)
  local prepare = KINDS[operator.kind].prepare
  return prepare and prepare(operator, call, operators)
end

local function explain(call, operator, default_source, steps)
  if steps[operator] then return steps[operator] end
  local kind = KINDS[operator.kind]
  local step = { operator = operator, label = kind.label, inputs = {}, source = nil, units = nil }
  operators.prepare(call, operator)
  for i, input in ipairs(operator.inputs) do
    step.inputs[i] = explain(call, input, default_source, steps)
    step.source = step.source or step.inputs[i].source
  end
  if kind.explain then kind.explain(operator, call, step, default_source, operators) end
  steps[operator], step.source = step, step.source or step.units and step.units[1] and step.units[1].source
  return step
end

---Shows what a tree would send, and sends nothing. An operator that several others read has one step.
---@param call moonshard.Execution
---@param operator moonshard.Operator
---@param default_source string
---@return moonshard.ExplainStep
function operators.explain(call, operator, default_source)
  return explain(call, operator, default_source, {})
end

return operators
