-- The Lua prompt of `moonshard lua` and of the shell's `\lua`.
local interrupt = require "moonshard.standalone.interrupt"
local lua_text = require "moonshard.cli.console.lua_text"
local protection = require "moonshard.topology.protection"
local terminal = require "moonshard.cli.terminal"

local repl = {}

-- The interpreter's Ctrl-C handler knows typed code by this name.
local CHUNK = "=stdin"

local function is_unfinished(problem)
  return problem:find "'<eof>'$" ~= nil
end

---@return function? chunk
---@return string? problem
local function compile(code)
  local chunk, as_expression = loadstring("return " .. code, CHUNK)
  -- After a tail call, an error would name this file instead of the typed line.
  if chunk then return loadstring("return (function(...) return ... end)(" .. code .. "\n)", CHUNK) or chunk end
  local problem
  chunk, problem = loadstring(code, CHUNK)
  if chunk then return chunk end
  return nil, is_unfinished(as_expression) and as_expression or problem
end

local function print_values(...)
  local texts = {}
  for i = 1, select("#", ...) do texts[i] = lua_text((select(i, ...))) end
  if texts[1] then print(table.concat(texts, "\t")) end
end

local function call(chunk, session)
  -- Compiled loops never look at the hook through which Ctrl-C stops them.
  jit.off(chunk, true)
  local ok, caught = interrupt.cancelling(session, interrupt.pcall, function() print_values(chunk()) end)
  if not ok then terminal.say(type(caught) == "string" and caught or lua_text(caught)) end
  return ok
end

---Runs code, and prints its values or its error.
---@param code string
---@param session? moonshard.Session whose statement Ctrl-C cancels
---@return boolean ok
function repl.evaluate(code, session)
  local chunk, problem = compile(code)
  if chunk then return call(chunk, session) end
  terminal.say(problem --[[@as string]])
  return false
end

local function suggest(before)
  local path, word = before:match "([%w_.:]-)([%w_]*)$"
  ---@type any, string[]
  local holder, names = _G, {}
  for name in path:gmatch "[%w_]+" do holder = type(holder) == "table" and holder[name] end
  local class = getmetatable(holder)
  for _, fields in ipairs { not path:find ":$" and holder, type(class) == "table" and class.__index } do
    for name in pairs(type(fields) == "table" and fields or {}) do
      if type(name) == "string" and name:sub(1, #word) == word then names[#names + 1] = name end
    end
  end
  return word, names, ""
end

---Reads and evaluates until `\q` or the end of the input.
---@param input moonshard.Input
---@param session? moonshard.Session
---@return boolean ok nothing failed
function repl.run(input, session)
  local code, ok = "", true
  input:use "lua"
  while true do
    local line, interrupted = input:read(code == "" and "lua> " or "lua>> ", suggest)
    if not line and not interrupted then return code == "" and ok or code ~= "" and repl.evaluate(code) end
    if line and code == "" and line:find "^%s*\\q%s*$" then return ok end
    code = line and code .. line or ""
    local chunk, problem = compile(code)
    if chunk or not is_unfinished(problem) then
      input:remember(code, protection.is_mentioned_in_any(code))
      ok, code = repl.evaluate(code, session) and ok, ""
    end
  end
end

return repl
