-- Runs one statement in a session and prints its result.
local errors = require "moonshard.util.errors"
local formats = require "moonshard.cli.console.formats"
local interrupt = require "moonshard.standalone.interrupt"
local result = require "moonshard.pg.result"
local terminal = require "moonshard.cli.terminal"

---@class moonshard.Display
---@field format "table"|"csv"|"json"
---@field expanded? boolean

local function check_interrupt()
  if interrupt.pressed() then errors.raise("timeout", "canceling statement due to user request") end
end

local function check_written(ok, problem)
  if not ok then errors.raise("system", "cannot write the result: %s", problem) end
end

local function print_rows(cursor, display, streams)
  -- The table format escapes control characters itself. The others do so only when they write to a terminal.
  local escapes = streams and terminal.is_terminal(io.stdout)
  local writer = formats[display.format](cursor.columns, display.expanded)
  local function write(text)
    check_written(io.stdout:write(escapes and terminal.safe_lines(text) or text))
  end
  -- A statement that fails before its first row prints nothing.
  local head = writer.head
  for batch in cursor.next do
    if streams then check_interrupt() end
    local texts = { head }
    for i, row in ipairs(result.raw_rows(batch, cursor.columns)) do texts[i + 1] = writer.row(row) end
    write(table.concat(texts))
    head = ""
  end
  write(head .. writer.tail())
end

local function print_result(cursor, inner, display, streams)
  local has_columns = cursor.columns[1] ~= nil
  if has_columns then print_rows(cursor, display, streams) else repeat until not cursor.next() end
  local tag = inner.tag or ""
  local is_write = tag:find "^INSERT" or tag:find "^UPDATE" or tag:find "^DELETE"
  if tag ~= "" and (is_write or not has_columns) then
    if streams then terminal.say(tag) else check_written(io.stdout:write(tag, "\n")) end
  end
  check_written(io.stdout:flush())
end

local function run(session, sql, display)
  local streams = display.format ~= "table"
  local cursor, inner = session:cursor(sql, streams)
  local printed, failure = pcall(print_result, cursor, inner, display, streams)
  local closed, closing_failure = pcall(cursor.close)
  if not (printed and closed) then error(printed and closing_failure or failure, 0) end
end

---@param session moonshard.Session
---@param sql string one statement
---@param display moonshard.Display
---@return moonshard.Error? failure
return function(session, sql, display)
  local ok, failure = interrupt.cancelling(session, pcall, run, session, sql, display)
  if ok then return nil end
  if not errors.is(failure) then error(failure, 0) end
  return failure
end
