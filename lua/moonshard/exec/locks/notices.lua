-- Keeps DDL from starving. On one server, new transactions queue behind a waiting ALTER TABLE. Here its tries are
-- short, and under heavy traffic some transaction is always between two nodes. So DDL that keeps failing posts a
-- notice: an advisory lock for each of its tables. Every host sees that within a second, when it reads the placement
-- records, and holds back the transactions that have not yet used the table.
local control_connection = require "moonshard.pg.control_connection"
local fanout = require "moonshard.pg.fanout"
local quote = require "moonshard.sql.quote"
local settings = require "moonshard.pg.settings"
local side_connections = require "moonshard.exec.side_connections"

local notices = {}

-- The first key of the advisory lock says who should wait. The second is a hash of the table's name.
local FOR_WRITERS, FOR_ALL = 1836281953, 1836281954
local KEY_FOR = {
  SHARE = FOR_WRITERS, ["SHARE ROW EXCLUSIVE"] = FOR_WRITERS, EXCLUSIVE = FOR_WRITERS, ["ACCESS EXCLUSIVE"] = FOR_ALL,
}
local POST = "SELECT pg_catalog.pg_try_advisory_xact_lock(%d, pg_catalog.hashtext(%s))"
-- No deadlock detector sees that a statement is held back, so that has a limit.
local LONGEST_HOLD_SECONDS, POLL_SECONDS, NAP_SECONDS = 2, 0.05, 0.01

---SQL for the notice on the table that a column `table_name` names: "all", "writers" or NULL.
notices.SQL = ([[CASE WHEN NOT pg_try_advisory_xact_lock_shared(%d, hashtext(table_name)) THEN 'all'
  WHEN NOT pg_try_advisory_xact_lock_shared(%d, hashtext(table_name)) THEN 'writers' END]]):format(FOR_ALL, FOR_WRITERS)

---A notice that this process has seen.
---@class moonshard.SeenNotice
---@field source string
---@field is_for_all boolean readers wait too
---@field polled_at number

---A notice that a statement may post. It has a connection of its own, so that it can end before the transaction does.
---@class moonshard.Notice
---@field pools moonshard.Pools
---@field locks moonshard.TableLocks
---@field control? moonshard.ControlConnection
local Notice = {}
Notice.__index = Notice

---@param pools moonshard.Pools
---@param locks moonshard.TableLocks
---@return moonshard.Notice
function notices.new(pools, locks)
  return setmetatable({ pools = pools, locks = locks }, Notice)
end

local function post(self, source, key)
  local host, commands, seen = self.pools.host, {}, {}
  if not self.control then
    self.control = control_connection.open(self.pools.named[source].source, host)
    -- If this process stalls, the server takes the notice down.
    commands = { "BEGIN ISOLATION LEVEL READ COMMITTED", "SET LOCAL idle_in_transaction_session_timeout TO '10s'" }
  end
  for _, node in ipairs(self.locks) do
    if not seen[node.name] then
      seen[node.name], commands[#commands + 1] = true, POST:format(key, quote.string(node.name))
    end
  end
  local leg = { source = source, connection = self.control.connection, places = {} }
  for i, sql in ipairs(commands) do
    leg.connection:queue(sql)
    leg.places[i] = 0
  end
  return not fanout.exchange(host, { leg }, {})
end

---Posts or renews the notice. A failure is not raised: without a notice, DDL only takes longer.
function Notice:post()
  local key, first = KEY_FOR[self.locks.mode], self.locks[1]
  if not (key and first) then return end
  local ok, is_posted = pcall(post, self, first.source, key)
  if not (ok and is_posted) then self:withdraw() end
end

function Notice:withdraw()
  if self.control then self.control:close() end
  self.control = nil
end

---Call with what `notices.SQL` gave for a table on a source.
---@param seen table<string, moonshard.SeenNotice> by table name
---@param name string
---@param source string
---@param value any
---@param now number
function notices.note(seen, name, source, value, now)
  if type(value) == "string" then
    seen[name] = { source = source, is_for_all = value == "all", polled_at = now }
  elseif seen[name] and seen[name].source == source then
    seen[name] = nil
  end
end

local function read(control, name)
  return control:read(("SELECT %s FROM (VALUES ($1::text)) t (table_name)"):format(notices.SQL), { name }).rows[1][1]
end

local function poll(dispatcher, seen, name)
  local pools, source = dispatcher.pools, seen[name].source
  seen[name].polled_at = pools.host.now()
  local controls = side_connections.new(pools, dispatcher)
  local ok, value = pcall(controls.run, controls, controls.on_source_briefly, controls, source, read, name)
  notices.note(seen, name, source, ok and value, pools.host.now())
end

local function wait_out(dispatcher, seen, name)
  local host, own_limit = dispatcher.pools.host, settings.seconds(dispatcher.settings.value_of.lock_timeout or "0")
  local ends_at = host.now() + math.min(LONGEST_HOLD_SECONDS, own_limit > 0 and own_limit or math.huge)
  while seen[name] and host.now() < ends_at and not dispatcher.deadline:failure() do
    if host.now() >= seen[name].polled_at + POLL_SECONDS then poll(dispatcher, seen, name) end
    if seen[name] then host.sleep(NAP_SECONDS) end
  end
end

---Call before a query or a write runs. It waits while DDL wants one of its tables, unless DDL may be waiting for it.
---@param route moonshard.Route
---@param seen table<string, moonshard.SeenNotice>
function notices.give_way(route, seen)
  local session = route.call.session --[[@as moonshard.Session]]
  local open, dispatcher = session.block, session.dispatcher
  -- A lone statement on one node never holds one lock while it wants another.
  if not (open or route.distributed or route.units[2]) then return end
  for _, use in ipairs(route.plan.uses) do
    local name = use.table.name
    local notice = seen[name]
    if notice and (notice.is_for_all or route.plan.kind ~= "read") and not (open and open.used[name])
      and not dispatcher:is_streaming() then
      wait_out(dispatcher, seen, name)
    end
    if open then open.used[name] = true end
  end
end

return notices
