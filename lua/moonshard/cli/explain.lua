-- `moonshard explain`: shows where a statement would go and how it would be rewritten.
local command = { name = "explain" }

---@param parser table
function command.declare(parser)
  parser:summary("Show a statement's route and rewritten SQL.")
  parser:description("Shows where a statement would go and what each data source would get. Opens no connection.")
  parser:epilog("Example:\n   moonshard explain rules.yaml 'SELECT * FROM t_order WHERE user_id = $1' --param 7")
  parser:argument("rules", "The rules file.")
  parser:argument("sql", "The statement, or - for standard input.")
  parser:option("-p --param", "The text of $1; repeat it for $2 and so on."):argname("<value>"):count("*")
end

---@param options { rules: string, sql: string, param: string[] }
---@return boolean? ok
---@return string? message
function command.run(options)
  -- Required here, so that the other commands start without loading the engine.
  local moonshard = require "moonshard"
  local plan_text = require "moonshard.cli.plan_text"

  local engine, problems = moonshard.load(options.rules)
  if not engine then return nil, problems end
  local sql = options.sql == "-" and io.read("*a") or options.sql
  local plan, message, sqlstate = engine:plan(sql, unpack(options.param))
  if not plan then return nil, ("%s (SQLSTATE %s)"):format(message, sqlstate) end
  print(plan_text(plan))
  return true
end

return command
