-- `moonshard shell`: an SQL prompt.
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "shell" }

---@param parser table
function command.declare(parser)
  parser:summary("Open an SQL prompt.")
  parser:description("Opens an SQL prompt on the rules' data sources; \\? lists its commands.\n"
    .. "If no data source answers, statements are explained instead of run.")
  parser:epilog([[
Examples:
   moonshard shell rules.yaml
   moonshard shell rules.yaml --sandbox
   echo 'SELECT * FROM t_order WHERE user_id = 7;' | moonshard shell rules.yaml --offline]])
  parser:argument("rules", "The rules file.")
  parser:option("--format", "How to print results.", "table"):choices { "table", "csv", "json" }
  parser:flag("--offline", "Open no connection, and explain each statement.")
  sandbox.declare(parser)
end

---@param options { offline?: boolean, sandbox?: boolean }
---@return string? fault
function command.misuse(options)
  return options.offline and options.sandbox and "--offline and --sandbox exclude each other" or nil
end

local function converse(engine, options)
  local input = require("moonshard.cli.console.input").new()
  local shell = require("moonshard.cli.console.shell").new(engine, input, options)
  if input.is_interactive then
    terminal.say(("moonshard %s, %s: %s on %s. Type \\? for help."):format(require "moonshard.version", options.rules,
      terminal.count(#engine.rules.tables, "table"), terminal.count(#engine.rules.sources, "data source")))
    if options.offline then terminal.say "Offline: statements are explained, not run." end
    shell:has_database()
  end
  shell:run()
  local left_open = shell.session.block
  shell.session:close()
  if left_open then terminal.say "moonshard: a transaction was left open, and has been rolled back" end
  return input.is_interactive or not (shell.has_failed or left_open)
end

---@param options { rules: string, format: string, offline?: boolean, sandbox?: boolean }
---@return boolean? ok
---@return string? message
function command.run(options)
  return sandbox.with_engine(options, function(engine) return converse(engine, options) end)
end

return command
