-- Number Rows: runs an UPDATE that calls nextval, in the three steps that plan/dml/numbering.lua shows.
local errors = require "moonshard.util.errors"
local json = require "cjson"
local result = require "moonshard.pg.result"

local number_rows = { atomic = true }

---@param operator moonshard.NumberRows
function number_rows.run(operator, call, walker)
  local lock, draw, update = unpack(operator.inputs)
  if call.session.dispatcher.settings.inexact then
    errors.refuse("an UPDATE of %s that calls nextval finds its rows by the text of their keys, which is exact only "
      .. "while DateStyle is ISO and extra_float_digits is 1 or more", operator.table.name)
  end
  local keys, values_of = result.first_column(walker.rows(call, lock)), {}
  if keys[1] then
    call.state[operator.count] = tostring(#keys)
    -- A join may give a row several times. As in PostgreSQL, each draws, and the first is stored.
    for i, row in ipairs(result.raw(walker.rows(call, draw)).rows) do values_of[keys[i]] = values_of[keys[i]] or row end
  end
  call.state[operator.values] = json.encode(values_of)
  return walker.run(call, update)
end

---@param operator moonshard.NumberRows
function number_rows.explain(operator, _, step)
  step.label, step.detail = "Number Rows", operator.table.name
end

return number_rows
