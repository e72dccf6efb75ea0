-- The --sandbox flag, which gives a command throwaway shards in place of the servers that the rules name.
local terminal = require "moonshard.cli.terminal"

local sandbox = {}

---@param parser table
function sandbox.declare(parser)
  parser:flag("--sandbox", "Use throwaway PostgreSQL shards that hold the rules' schema.")
end

local function finish(close, ok, ...)
  close()
  if not ok then error((...), 0) end
  return ...
end

local function traced(caught)
  return type(caught) == "string" and debug.traceback(caught, 2) or caught
end

---Calls `fn` with an engine for the rules, and closes it afterwards. With `sandbox`, the engine is on throwaway
---shards, and so is any other that is loaded or reloaded meanwhile.
---@param options { rules: string, sandbox?: boolean }
---@param fn fun(engine: moonshard.Engine): ...
---@return any ... what `fn` returns, or nil and a message
function sandbox.with_engine(options, fn)
  if not options.sandbox then
    local engine, problems = require("moonshard").load(options.rules)
    if not engine then return nil, problems end
    return finish(function() engine:close() end, xpcall(fn, traced, engine))
  end
  if terminal.is_terminal(io.stderr) then terminal.say "Starting throwaway shards..." end
  local shards = require("moonshard.sandbox.shards").start(options.rules)
  for _, warning in ipairs(shards.warnings) do terminal.say("moonshard: " .. warning) end
  return finish(function() shards:stop() end, xpcall(fn, traced, shards.engine))
end

return sandbox
