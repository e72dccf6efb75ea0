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

local LEFT_OPEN = "engine:query cannot leave a transaction open, so it was rolled back: "
  .. "use engine:transaction or engine:session"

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
  local left_open = session.block
  session:close()
  if not rows then return nil, message, sqlstate end
  if left_open then return nil, LEFT_OPEN, errors.sqlstate.refused end
  return rows
end

local ISOLATION_LEVELS = {
  ["read uncommitted"] = true, ["read committed"] = true, ["repeatable read"] = true, serializable = true,
}
local FLAGS = { read_only = { "READ ONLY", "READ WRITE" }, deferrable = { "DEFERRABLE", "NOT DEFERRABLE" } }

local function begin_sql(options)
  local sql = "BEGIN"
  for name in pairs(options) do
    if name ~= "isolation" and not FLAGS[name] then error(("there is no option %q"):format(tostring(name)), 3) end
  end
  if options.isolation then
    local level = tostring(options.isolation):lower()
    if not ISOLATION_LEVELS[level] then error(("there is no isolation level %q"):format(level), 3) end
    sql = sql .. " ISOLATION LEVEL " .. level
  end
  for _, name in ipairs { "read_only", "deferrable" } do
    if options[name] ~= nil then sql = sql .. " " .. FLAGS[name][options[name] and 1 or 2] end
  end
  return sql
end

local function conclude(session, ok, ...)
  local first, message, sqlstate = ...
  local cause = session.block and session.link.transaction.failed and session.failure
  if not ok then
    session:close()
    -- `assert(session:query(...))` raises the bare message, perhaps behind a position.
    local last = session.failure
    if errors.is(last) and type(first) == "string" and first:sub(-#last.message) == last.message then first = last end
    return errors.report(first)
  end
  if not first and message ~= nil then
    session:close()
    return nil, message, sqlstate or errors.is(cause) and cause.sqlstate or nil
  end
  local committed = false
  if not cause then committed, message, sqlstate = session:query("COMMIT") end
  session:close()
  if cause then return errors.report(cause) end
  if not committed then return nil, message, sqlstate end
  if first == nil and select("#", ...) <= 1 then return true end
  return ...
end

---Calls `fn` in a transaction. It is rolled back if `fn` raises, returns nil or false with a message, or leaves it
---aborted by a failed statement. An error that is not a statement's is raised again.
---@param fn fun(session: moonshard.Session): ...
---@param options? { isolation?: string, read_only?: boolean, deferrable?: boolean }
---@return any ... what `fn` returns (true for nothing), or nil, message, sqlstate
function Engine:transaction(fn, options)
  if type(fn) ~= "function" then error("the transaction must be a function", 2) end
  local session = Session.new(self)
  assert(session:query(begin_sql(options or {})))
  return conclude(session, pcall(fn, session))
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
