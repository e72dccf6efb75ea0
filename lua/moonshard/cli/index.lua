-- `moonshard index`: builds the lookup indexes that the rules list, and drops those that they do not.
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "index" }

---@param parser table
function command.declare(parser)
  parser:summary("Build the lookup indexes that the rules list.")
  parser:description("Builds each lookup index that is not complete, and drops those of the rules' tables that the\n"
    .. "rules do not list. Reads and writes go on meanwhile. Give all hosts the rules first.")
  parser:epilog("Examples:\n   moonshard index rules.yaml\n   moonshard index rules.yaml --rebuild")
  parser:argument("rules", "The rules file.")
  parser:flag("--rebuild", "Also build the complete ones again.")
  parser:option("--schema", "Look for the tables here, in place of the search path."):argname("<name>")
end

---@param options { rules: string, rebuild?: boolean, schema?: string }
---@return boolean? ok
---@return string? message
function command.run(options)
  return sandbox.with_engine(options, function(engine)
    engine:follow_record()
    if not engine.rules.lookup_indexes then print "The rules list no lookupIndexes." end
    return require("moonshard.admin.lookup_indexes").update(engine, {
      rebuild = options.rebuild, schema = options.schema, say = function(line) print(terminal.safe(line)) end,
    })
  end)
end

return command
