-- `moonshard test`: holds the rules to the routes, SQL and errors that test files expect.
local any = require("moonshard.util.collections").any
local index_of = require("moonshard.util.collections").index_of

local command = { name = "test" }

---@param parser table
function command.declare(parser)
  parser:summary("Run rule tests.")
  parser:description([=[
Plans each test's statement, with a fixed clock and fixed keys, and compares the nodes, SQL or error with what
the test expects. It never connects to the servers that the rules name. A test file looks like this:

   tests:
   - sql: SELECT * FROM t_order WHERE user_id = $1
     params: [7]
     nodes: [ds_1.t_order_0, ds_1.t_order_1]]=])
  parser:epilog([[
Examples:
   moonshard test rules.yaml
   moonshard test rules.yaml new_test.yaml --update
   moonshard test rules.yaml --sandbox --format junit > report.xml]])
  parser:argument("rules", "The rules file.")
  parser:argument("files", "YAML or Lua test files, or - for standard input. For rules.yaml, the default is\n"
    .. "rules_test.yaml and rules_test.lua beside it."):args("*")
  parser:flag("--update", "Write what is planned now into the YAML files, as what they expect.")
  parser:flag("--sandbox", "Also run the statements on throwaway shards and on one plain database, and compare.")
  parser:option("--format", "The form of the report.", "text"):choices { "text", "tap", "junit" }
end

---@param options { files: string[], update?: boolean }
---@return string?
function command.misuse(options)
  if options.update and index_of(options.files, "-") then return "--update cannot rewrite standard input" end
end

---@param options { rules: string, files: string[], format: string, update?: boolean, sandbox?: boolean }
---@return boolean ok
function command.run(options)
  local outcomes = require("moonshard.cli.test.runner").run(options)
  require("moonshard.cli.test.formats")[options.format](outcomes)
  return not any(outcomes, function(outcome) return outcome.faults[1] end)
end

return command
