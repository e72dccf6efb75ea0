-- The history: what each operation was, when it ran and how it ended. Each worker writes a file of JSON lines.
-- An operation is written when it starts and again when it ends, so a killed worker leaves one with no `outcome`.
-- Times are from the monotonic clock, which all processes of a machine share.
local cjson = require "cjson"

local history = {}

function history.writer(path)
  local file = assert(io.open(path, "w"))
  return function(op)
    assert(file:write(cjson.encode(op) .. "\n"))
    assert(file:flush())
  end
end

-- Returns the operations of all the files, in the order of their start.
function history.read(paths)
  local by_id, ops = {}, {}
  for _, path in ipairs(paths) do
    local file = io.open(path)
    for line in (file and file:read("*a") or ""):gmatch "([^\n]*)\n" do
      local op = cjson.decode(line)
      by_id[op.id] = op
    end
    if file then file:close() end
  end
  for _, op in pairs(by_id) do ops[#ops + 1] = op end
  table.sort(ops, function(a, b) return a.started < b.started end)
  return ops
end

-- Whether a write may or may not have happened: its worker was killed, or its commit got no answer.
function history.is_in_doubt(op)
  return op.outcome == nil or op.outcome == "08007"
end

-- Whether `write` was acknowledged before `read` began, so that the read must see it.
function history.precedes(write, read)
  return write.outcome == "ok" and write.ended < read.started
end

-- Reports a write that was found in `found` places, if it should be in all `whole` of them or in none.
function history.check_write(op, found, whole, report)
  if found == 0 and op.outcome == "ok" then
    report("lost write", op, "it was acknowledged, and is not there")
  elseif found ~= 0 and found ~= whole then
    report("partial write", op, "it is in %d places, and should be in %d", found, whole)
  elseif found ~= 0 and op.outcome ~= "ok" and not history.is_in_doubt(op) then
    report("failed write applied", op, "it failed with %s, and is there", op.outcome)
  end
end

-- The numbers in the text of an int[].
function history.numbers(text)
  local list = {}
  for number in text:gmatch "%-?%d+" do list[#list + 1] = tonumber(number) end
  return list
end

return history
