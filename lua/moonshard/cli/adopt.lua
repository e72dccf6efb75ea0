-- `moonshard adopt`: verifies every row, and then records the rules as those that place them.
local Report = require "moonshard.cli.verify.report"
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "adopt" }

local LISTED_FINDINGS = 20

---@type moonshard.AdoptOutput
local OUTPUT = {
  new_report = function() return Report.new(LISTED_FINDINGS) end,
  note = function(name, text) print(("%s: note: %s"):format(terminal.safe(name), text)) end,
}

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
    if engine.rules.previous then
      return nil, "these rules have previous ones: run `moonshard reshard`, or remove `previous` if the rows have moved"
    end
    local count, problem = require("moonshard.admin.adopt").tables(engine, options.table, OUTPUT)
    if count then print(terminal.count(count, "table") .. " adopted") end
    return count ~= nil, problem
  end)
end

return command
