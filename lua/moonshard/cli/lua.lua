-- `moonshard lua`: runs a script that can require the engine.
local command = { name = "lua", passes_arguments = true }

---@param parser table
function command.declare(parser)
  parser:summary("Run a Lua script that can require the engine.")
  parser:description("Runs a Lua script under LuaJIT. It can require moonshard and the system's Lua modules.")
  parser:epilog("Example:\n   moonshard lua report.lua rules.yaml --month 2024-05")
  parser:argument("script", "The script's file, or - for standard input.")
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

---@param options { script: string }
---@param argv string[]
---@return boolean? ok
---@return string? message
function command.run(options, argv)
  local script, problem = loadfile(options.script ~= "-" and options.script or nil)
  if not script then return nil, problem end

  -- As in the lua command: the script is at 0, and what started it is below.
  local arguments = {}
  for i = 0, #argv do arguments[i - 2] = argv[i] end
  _G.arg = arguments

  local source = debug.getinfo(script, "S").source
  return xpcall(script, function(caught)
    if os.getenv("MOONSHARD_TRACEBACK") then return debug.traceback(tostring(caught), 2) end
    return locate(caught, source)
  end, unpack(arguments))
end

return command
