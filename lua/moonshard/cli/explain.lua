-- `moonshard explain`: shows where a statement would go, why, and how it would be rewritten.
local errors = require "moonshard.util.errors"
local terminal = require "moonshard.cli.terminal"

local command = { name = "explain" }

---@param parser table
function command.declare(parser)
  parser:summary("Show a statement's route and rewritten SQL.")
  parser:description("Shows what each data source would get, why those nodes were chosen, and which plugin changed\n"
    .. "what. Opens no connection.")
  parser:epilog [[
Examples:
   moonshard explain rules.yaml 'SELECT * FROM t_order WHERE user_id = $1' --param 7
   moonshard explain rules.yaml - --json < report.sql
   moonshard explain rules.yaml 'SELECT * FROM task' --var tenant=42]]
  parser:argument("rules", "The rules file.")
  parser:argument("sql", "The statement, or - for standard input.")
  parser:option("-p --param", "The text of $1; repeat it for $2 and so on. \\N is NULL."):argname("<value>"):count("*")
  parser:option("--var", "A session variable, for plugins to read."):argname("<name=value>"):count("*")
  parser:flag("--json", "Write one JSON object.")
end

---@param options { var: string[] }
---@return string? fault
function command.misuse(options)
  for _, setting in ipairs(options.var) do
    if not setting:find "^[^=]+=" then return ("--var takes name=value, not '%s'"):format(setting) end
  end
end

local function call_of(sql, options)
  local call = { text = sql, params = {}, vars = {} }
  for i, text in ipairs(options.param) do call.params[i] = text == "\\N" and require "moonshard.util.null" or text end
  for _, setting in ipairs(options.var) do
    local name, text = setting:match "^([^=]+)=(.*)$"
    call.vars[name] = text:find "^%-?%d+$" and tostring(tonumber(text)) == text and tonumber(text) or text
  end
  return call
end

local function print_json(account)
  local ok, text = pcall(require("moonshard.values.json").encode, account, true)
  if not ok then return nil, "--json needs a statement and parameters in UTF-8" end
  print(text)
  return true
end

---@param options { rules: string, sql: string, param: string[], var: string[], json: boolean? }
---@return boolean? ok
---@return string? message
function command.run(options)
  local engine, problem = require("moonshard").load(options.rules)
  if not engine then return nil, problem end
  ---@type string?
  local sql = options.sql
  if sql == "-" then sql, problem = terminal.read "-" end
  if not sql then return nil, problem end
  local ok, account = errors.try(require "moonshard.cli.explain.account", engine, call_of(sql, options))
  if not ok then return nil, terminal.failure(account, sql) end
  if options.json then return print_json(account) end
  print(require "moonshard.cli.explain.text"(account, sql))
  return true
end

return command
