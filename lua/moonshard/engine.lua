-- An engine: one rules file, with its pools, catalog and plans.
local Knowledge = require "moonshard.exec.knowledge"
local Session = require "moonshard.exec.session"
local errors = require "moonshard.errors"
local pack = require "moonshard.pack"
local pools = require "moonshard.exec.pools"
local result = require "moonshard.exec.result"
local router = require "moonshard.route.router"
local schema_file = require "moonshard.plan.schema_file"

---@class moonshard.Engine
---@field rules moonshard.Rules internal, like the fields below
---@field pools moonshard.Pools
---@field knowledge moonshard.Knowledge
---@field options { bigint_as_string?: boolean }
---@field private offline fun(): moonshard.Catalog
local Engine = {}
Engine.__index = Engine

-- Answers from what the servers have said, else from the schema file, and asks nobody.
local function offline_catalog(engine, declared)
  local function ask(method)
    return function(_, ...)
      local learnt = engine.knowledge.catalog
      return learnt[method](learnt, ...) or (declared and declared[method](declared, ...)) or nil
    end
  end
  return { get = ask "get", routine = ask "routine", index = ask "index" }
end

---Internal: use `moonshard.load`.
---@param rules moonshard.Rules
---@param host moonshard.Host
---@param options table
---@return moonshard.Engine
function Engine.new(rules, host, options)
  local engine = { rules = rules, pools = pools.new(rules, host), knowledge = Knowledge.new(rules), options = options }
  local catalog = offline_catalog(engine, rules.schema_file and schema_file.load(rules.schema_file))
  engine.offline = function()
    return catalog
  end
  return setmetatable(engine, Engine)
end

-- `router.route` in its two halves. LuaJIT abandons a trace that returns into a pcall which it did not see begin, so
-- the hot half runs outside one. Nor can a trace start in a vararg function, such as `plan`.
local function preview(engine, sql, params)
  local call, store = { text = sql, params = params, source = false, sql = false }, engine.knowledge.previews
  local plan, source, rewritten = router.cached(call, store)
  if source then return (router.own_route(call, source, rewritten)) end
  local ok, answer = pcall(router.general, call, store, engine.offline, plan)
  if ok then return answer end
  return errors.report(answer)
end

---Routes and rewrites a statement. It never opens a connection.
---@param sql string
---@param ... any the values of `$1`, `$2`, ...
---@return moonshard.Route? plan with `units`, `tier` and `reason`
---@return string? message
---@return string? sqlstate
function Engine:plan(sql, ...)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  -- No tail call: this frame is where side traces end, rather than in the caller's code.
  local route, message, sqlstate = preview(self, sql, pack(...))
  if route then return route end
  return nil, message, sqlstate
end

---@return moonshard.Session
function Engine:session()
  return Session.new(self)
end

---Runs a statement in a session of its own.
---@param sql string
---@param ... any
---@return table? rows
---@return string? message
---@return string? sqlstate
function Engine:query(sql, ...)
  local session = Session.new(self)
  local rows, message, sqlstate = session:query(sql, ...)
  session:close()
  if rows then return rows end
  return nil, message, sqlstate
end

---Makes a key as an INSERT into the table would.
---@param name string a logical table with a key generator
---@return number|string|nil key in the form in which it is read back
---@return string? message
---@return string? sqlstate
function Engine:next_key(name)
  local key = self.rules:table(nil, name).key
  if not key then error(("the table %s has no key generator"):format(name), 2) end
  local ok, made = pcall(key.generator.next)
  if ok then return result.keys({ made }, self.options)[1] end
  return errors.report(made)
end

---Ends the prepared transactions that interrupted commits left behind, and deletes spent decision rows.
---A data source that fails is listed in the report, and the others are still served.
---@return moonshard.RecoveryReport? report
---@return string? message
---@return string? sqlstate
function Engine:recover()
  local ok, report = pcall(self.pools.recovery.run, self.pools.recovery)
  if ok then return report end
  return errors.report(report)
end

---Closes the idle connections, and stops recovery.
function Engine:close()
  self.pools:close()
end

return Engine
