-- `moonshard adopt`: verifies every row, and then records the rules as those that place them.
local sandbox = require "moonshard.cli.sandbox"

local command = { name = "adopt" }

---@param parser table
function command.declare(parser)
  parser:summary("Verify every row, and record the rules in the databases.")
  parser:description("For rules under which you have moved rows yourself. It reads every node as `verify` does, and\n"
    .. "records nothing if a row would not be found. Stop the hosts that have the old rules first.")
  parser:epilog("Examples:\n   moonshard adopt rules.yaml\n   moonshard adopt rules.yaml --table t_order")
  parser:argument("rules", "The rules file.")
  parser:option("-t --table", "Only this table; repeat it for more."):argname("<name>"):count("*")
end

---@param options { rules: string, table: string[] }
---@return boolean? ok
---@return string? message
function command.run(options)
  return sandbox.with_engine(options, function(engine)
    return require("moonshard.cli.adopt.tables").adopt(engine, options.table)
  end)
end

return command
