-- Sets the rules and tables of rules/orders up on a throwaway PostgreSQL, with a database for each data source.
local moonshard = require "moonshard"
local postgres = require "moonshard.sandbox.postgres"

local throwaway = {}

local ORDERS = "rules/orders/"

---Copies a file of rules/orders into the server's folder.
---@param server moonshard.Sandbox
---@param name string
---@param edit? fun(text: string): string
---@return string text
function throwaway.copy(server, name, edit)
  local original, copy = assert(io.open(ORDERS .. name)), assert(io.open(server.directory .. "/" .. name, "w"))
  local text = original:read("*a")
  original:close()
  assert(copy:write(edit and edit(text) or text))
  assert(copy:close())
  return text
end

---Should the script fail or be interrupted, the server still goes with it.
---@return moonshard.Sandbox server its folder holds the rules, with each URL pointing at it
---@return moonshard.Engine engine
function throwaway.start()
  local server = postgres.start()
  throwaway.copy(server, "rules.yaml", function(rules)
    rules = rules:gsub("postgresql://%S+/([%w_]+)", function(database)
      server:create_database(database)
      return server:url(database)
    end)
    return (rules:gsub("( +)worker%-id: %d+\n", function(indent)
      return ("%sworker-id: 1\n%sstate-directory: %q\n"):format(indent, indent, server.directory)
    end))
  end)
  local schema = throwaway.copy(server, "schema.sql")
  local engine = assert(moonshard.load(server.directory .. "/rules.yaml"))
  for statement in schema:gmatch("([^;]+);") do assert(engine:query(statement)) end
  return server, engine
end

return throwaway
