-- The frame of the operators that have a write return extra columns, and then act on the rows that it wrote.
local checked_write = {}

---The extra columns of one written row, as text.
---@class moonshard.WrittenRow
---@field [integer] string|lightuserdata
---@field node moonshard.DataNode where it was written

---@class moonshard.WriteCheck
---@field label string
---@field names fun(operator: any): string[] what EXPLAIN shows after the label
---@field ask fun(operator: any, call: moonshard.Execution, walker: moonshard.Walker): any asks for the extra columns;
---gives false if this call needs no check
---@field run fun(operator: any, call: moonshard.Execution, walker: moonshard.Walker, asked: any): moonshard.Cursor[]
---runs the write, in a transaction that its failure undoes

---@param check moonshard.WriteCheck
---@return moonshard.OperatorKind
function checked_write.kind(check)
  return {
    prepare = check.ask,
    run = function(operator, call, walker)
      local asked = check.ask(operator, call, walker)
      if not asked then return walker.run(call, operator.inputs[1]) end
      return call.session.dispatcher:atomically(check.run, operator, call, walker, asked)
    end,
    explain = function(operator, _, step)
      step.label, step.detail = check.label, table.concat(check.names(operator), ", ")
    end,
  }
end

---Call once the write has run.
---@param operator moonshard.ShardKeyCheck|moonshard.UniqueCheck
---@param call moonshard.Execution
---@param walker moonshard.Walker
---@param extra moonshard.ExtraColumns that were asked for
---@return moonshard.WrittenRow[] rows of all the places
function checked_write.rows(operator, call, walker, extra)
  local rows, rows_at = {}, call.state[extra]
  for i, place in ipairs(walker.places(call, operator)) do
    local node = place[operator.target.index]
    for _, row in ipairs(rows_at[i] or {}) do row.node, rows[#rows + 1] = node, row end
  end
  return rows
end

return checked_write
