-- `moonshard lua`: runs a script that can require the engine.
local sandbox = require "moonshard.cli.sandbox"

local command = { name = "lua" }

---Arguments after the script's path belong to the script, so they are not parsed here.
---@param argv string[]
---@return string[]
function command.own_arguments(argv)
  local first = argv[2] or ""
  return { unpack(argv, 1, math.min(#argv, first == "--sandbox" and 4 or first:find "^%-%-sandbox=" and 3 or 2)) }
end

---@param parser table
function command.declare(parser)
  parser:summary("Run a Lua script, or open a Lua prompt, with the engine at hand.")
  parser:description("Runs a Lua script under LuaJIT. It can require moonshard and the system's Lua modules.\n"
    .. "Without a script it opens a prompt that has `moonshard`, and with --sandbox `engine` and `session`.")
  parser:epilog("Examples:\n   moonshard lua report.lua rules.yaml --month 2024-05\n"
    .. "   moonshard lua --sandbox rules.yaml try.lua\n   moonshard lua --sandbox rules.yaml")
  parser:option("--sandbox", "Start throwaway shards that hold these rules' schema; moonshard.load then reaches them.")
    :argname("<rules>")
  parser:argument("script", "The script's file, or - for standard input."):args("?")
  parser:argument("args", "Passed to the script, in `arg` and `...`."):args("*")
end

-- Names the script's line when the error does not, as with `error(table)` or a failed `assert(f())`.
local function locate(caught, source)
  local message = tostring(caught)
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then break end
    if frame.source == source then
      if message:find(frame.short_src .. ":", 1, true) then break end
      return ("%s:%d: %s"):format(frame.short_src, frame.currentline, message)
    end
  end
  return message
end

local function run_script(script, argv)
  -- As in the lua command, arg[0] is the script, and negative indexes hold the words before it.
  local arguments, place = {}, #command.own_arguments(argv)
  for i = 0, #argv do arguments[i - place] = argv[i] end
  _G.arg = arguments

  local source = debug.getinfo(script, "S").source
  return xpcall(script, function(caught)
    if os.getenv("MOONSHARD_TRACEBACK") then return debug.traceback(tostring(caught), 2) end
    return locate(caught, source)
  end, unpack(arguments))
end

local function run_prompt(engine)
  local input, session = require("moonshard.cli.console.input").new(), engine and engine:session()
  _G.moonshard, _G.engine, _G.session = require "moonshard", engine, session
  local ok = require("moonshard.cli.console.repl").run(input, session)
  if session then session:close() end
  return ok or input.is_interactive
end

---@param options { script?: string, sandbox?: string }
---@param argv string[]
---@return boolean? ok
---@return string? message
function command.run(options, argv)
  if not options.script then
    if not options.sandbox then return run_prompt() end
    return sandbox.with_engine({ rules = options.sandbox, sandbox = true }, run_prompt)
  end
  local script, problem = loadfile(options.script ~= "-" and options.script or nil)
  if not script then return nil, problem end
  if not options.sandbox then return run_script(script, argv) end
  return sandbox.with_engine({ rules = options.sandbox, sandbox = true }, function()
    return run_script(script, argv)
  end)
end

return command
