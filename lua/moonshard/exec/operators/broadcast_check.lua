-- Broadcast Check: undoes a write that gave the copies of a broadcast table different values.
local clock = require "moonshard.sql.clock"
local copies = require "moonshard.exec.locks.copies"
local shape = require "moonshard.ffi.shape"
local write = require "moonshard.exec.write"

local broadcast_check = { atomic = true, label = "Broadcast Check" }

local LONGEST_TIME = 100

local function is_clock_word(text)
  return type(text) == "string" and #text <= LONGEST_TIME and clock.word_in(text) ~= nil
end

-- Whether a value may be read as a time, such as 'now', which each server takes from its own clock.
local function may_read_clock(call)
  for _, value in ipairs(call.request.params) do
    if is_clock_word(value) then return true end
  end
  shape.ensure(call.request.text)
  for i = 0, shape.state.cell_count - 1 do
    local kind, text = shape.cell(i)
    if kind == shape.STRING and is_clock_word(text) then return true end
  end
  return false
end

local function ask(operator, call)
  local extra = may_read_clock(call) and operator.written or operator.order_dependent
  return extra and write.ask_for(call, extra)
end

function broadcast_check.run(operator, call, walker)
  local returned = ask(operator, call)
  local answer = walker.run(call, operator.inputs[1])
  if returned then copies.require_same(returned, operator.table) end
  return answer
end

broadcast_check.prepare = ask

return broadcast_check
