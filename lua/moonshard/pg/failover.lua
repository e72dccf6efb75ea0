-- Chooses which of a URL's hosts serves a data source.
--
-- libpq chooses again for each connection. Here a process uses one server at a time for all its connections to a
-- source, since locks, snapshots and prepared transactions must be looked for on the server that has them.
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local random = require "moonshard.ffi.random"
local wire = require "moonshard.ffi.wire"

local failover = {}

-- In seconds, how long one host may keep the search from the next: at first, and once a good one has been found.
local FIRST_TURN, EXTRA_TURN = 2, 5
-- How long a connection to a second choice is reused, before a new one looks for the first choice again.
local RECHECK_SECONDS = 10

-- PgBouncer does not pass on what a server reports about itself, hence a query. A standby rejects a default of
-- SERIALIZABLE. A WAL file's name starts with the timeline, which every promotion raises.
local READ_ROLE = [[
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT pg_catalog.concat_ws(' ', pg_catalog.current_setting('default_transaction_read_only'), system_identifier,
  pg_catalog.extract('epoch', pg_catalog.pg_postmaster_start_time()), CASE WHEN NOT pg_catalog.pg_is_in_recovery()
    THEN pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()) END) FROM pg_catalog.pg_control_system();
COMMIT]]
-- A DataRow of one value: its type, its length, the count of values, and the value's length.
local ROW_HEADER_SIZE = 11

---@alias moonshard.HostTarget "read-write"|"read-only"|"primary"|"standby"|"prefer-primary"|"prefer-standby"

-- By target, the roles that will do: 1 is a first choice, and 2 a second.
local RANKS = {
  ["read-write"] = { writable = 1 },
  ["read-only"] = { ["read-only"] = 1, standby = 1 },
  primary = { writable = 1, ["read-only"] = 1 },
  standby = { standby = 1 },
  ["prefer-primary"] = { writable = 1, ["read-only"] = 2, standby = 2 },
  ["prefer-standby"] = { standby = 1, writable = 2, ["read-only"] = 2 },
}
local DESCRIPTIONS = { writable = "a primary", ["read-only"] = "a read-only primary", standby = "a standby" }

---@class moonshard.HostAddress
---@field host string
---@field port integer

---A running server, as found at one of a source's addresses.
---@class moonshard.FoundServer: moonshard.HostAddress
---@field place integer in the URL
---@field role "writable"|"read-only"|"standby" the first two are primaries
---@field rank integer
---@field cluster string the same on a primary and its standbys
---@field timeline? integer a primary's
---@field instance string tells one running primary from another
---@field is_replaced? boolean the source has moved on, so no connection to this server may be used
---@field doubted_at? number its role may have changed then

---@class moonshard.HostChoice
---@field current? moonshard.FoundServer
---@field order integer[] the places in the URL, in the order in which they are tried
---@field timelines table<string, integer> by cluster, the newest that has been seen

-- Keyed by what the URL says, so that a choice outlives a reload of the rules.
---@type table<string, moonshard.HostChoice>
local choices = {}

---@return moonshard.HostChoice
local function choice_for(source)
  local words = { source.name, source.database, source.user, source.target, tostring(source.balances_hosts) }
  for _, address in ipairs(source.addresses) do words[#words + 1] = address.host .. ":" .. address.port end
  local key = table.concat(words, "\0")
  if choices[key] then return choices[key] end
  local order, lots = {}, {}
  for place in ipairs(source.addresses) do
    order[place], lots[place] = place, source.balances_hosts and random.uuid(4, false) or place
  end
  table.sort(order, function(a, b) return lots[a] < lots[b] end)
  choices[key] = { order = order, timelines = {} }
  return choices[key]
end

---@param source moonshard.Source
---@return moonshard.FoundServer? server nil if there is no choice to make, or none has been made
function failover.current(source)
  return source.addresses and choice_for(source).current
end

---@param source moonshard.Source
---@param address? moonshard.HostAddress
---@return moonshard.Source source with that as its host and port
function failover.at(source, address)
  return address and setmetatable({ host = address.host, port = address.port }, { __index = source }) or source
end

local function read_role(channel, deadline)
  channel.deadline = deadline
  channel:send("Q", READ_ROLE .. "\0")
  local row = ""
  repeat
    local type, body = channel:receive(1)
    if type == "E" then error(channel:server_error(body), 0) end
    if type == "D" then row = body:sub(ROW_HEADER_SIZE + 1) end
  until type == "Z"
  channel.deadline = nil
  local read_only, cluster, started, file = row:match "^(%l+) (%S+) (%S+) ?(%x*)$"
  if not file then channel:unexpected("D") end
  local timeline = tonumber(file:sub(1, 8), 16)
  return {
    role = not timeline and "standby" or read_only == "on" and "read-only" or "writable", cluster = cluster,
    -- One address may lead to several standbys, which then count as one.
    timeline = timeline, instance = timeline and ("%s %d %s"):format(cluster, timeline, started) or "",
  }
end

local function hang_up(channel)
  if not channel.closed then channel.socket:send(wire.TERMINATE, 0) end
  channel:close()
end

---@return string? why the server must not be used
local function objection(source, choice, server)
  if not server.rank then return ("it is %s, and the target is %s"):format(DESCRIPTIONS[server.role], source.target) end
  local newest = choice.timelines[server.cluster]
  if server.timeline and server.timeline < newest then
    return ("it is a former primary (timeline %d, after a promotion to %d); to go back to it, restart this process")
      :format(server.timeline, newest)
  end
end

---@return { server: moonshard.FoundServer, channel: moonshard.Channel, key: string? }? found
---@return moonshard.Error? failure
local function visit(source, choice, place, deadline, login)
  local address = source.addresses[place]
  local channel, outcome = login(failover.at(source, address), deadline)
  if not channel then return nil, outcome end
  local ok, server = errors.try(read_role, channel, deadline)
  if not ok then
    channel:close()
    if server.sqlstate == errors.sqlstate.connection_lost then server.sqlstate = errors.sqlstate.cannot_connect end
    return nil, server
  end
  server.host, server.port, server.place = address.host, address.port, place
  server.rank = RANKS[source.target][server.role]
  choice.timelines[server.cluster] = math.max(server.timeline or 0, choice.timelines[server.cluster] or 0)
  local why = objection(source, choice, server)
  if not why then return { server = server, channel = channel, key = outcome } end
  hang_up(channel)
  return nil, errors.new(errors.sqlstate.cannot_connect, why)
end

local function is_same(a, b)
  return b ~= nil and a.place == b.place and a.instance == b.instance and a.rank == b.rank
end

-- Between two primaries all processes must choose alike, whatever order they tried them in.
local function is_better(a, b)
  local are_rivals = a.timeline and b.timeline and a.instance ~= b.instance
  if are_rivals and a.cluster == b.cluster and a.timeline ~= b.timeline then return a.timeline > b.timeline end
  if a.rank ~= b.rank then return a.rank < b.rank end
  return are_rivals and a.place < b.place
end

local function timed_out(failure)
  return failure ~= nil and failure.message:find "timeout$" ~= nil
end

-- Visits each host once, or until nothing better can come. A primary that is new to us does not end the round: it may
-- be a former one that has been started again, while a later host has been promoted.
local function run_round(source, host, order, turn, deadline, login, failures)
  local choice, best = choice_for(source), nil
  for i, place in ipairs(order) do
    local now = host.now()
    if now >= deadline then break end
    local seconds = math.min(best and EXTRA_TURN or turn, (deadline - now) / ((best or order[i + 1]) and 2 or 1))
    local found, failure = visit(source, choice, place, now + seconds, login)
    failures[place] = failure
    if found and best and not is_better(found.server, best.server) then
      hang_up(found.channel)
    elseif found then
      if best then hang_up(best.channel) end
      best = found
      if found.server.rank == 1 and (is_same(found.server, choice.current) or not found.server.timeline) then break end
    elseif choice.current and choice.current.place == place and not health.is_down(failure) then
      -- A wrong password, or too many clients, is no reason to leave a server.
      return best, true
    end
  end
  return best, false
end

local function current_first(choice)
  local first = choice.current and choice.current.place
  local order = collections.filter(choice.order, function(place) return place ~= first end)
  if first then table.insert(order, 1, first) end
  return order
end

-- Names every host with its reason. The SQLSTATE is that of a server's refusal, if there was one.
local function summarise(source, failures)
  local reasons, sqlstate = {}, errors.sqlstate.cannot_connect
  for place, address in ipairs(source.addresses) do
    local failure = failures[place]
    local why = failure and failure.message:gsub('^data source ".-": ', ""):gsub("^cannot connect to .-:%d+: ", "")
    reasons[place] = ("%s:%d: %s"):format(address.host, address.port, why or "not tried")
    if failure and not health.is_down(failure) then sqlstate = failure.sqlstate end
  end
  local failure = errors.new(sqlstate,
    ('data source "%s": cannot connect to %s'):format(source.name, table.concat(reasons, "; ")))
  failure.source = source.name
  return failure
end

local function adopt(source, host, choice, server)
  local current = choice.current
  if is_same(server, current) then return end
  choice.current = server
  if not current then return end
  current.is_replaced = true
  if current.place ~= server.place then
    host.warn(('moonshard: data source "%s" has moved from %s:%d to %s:%d, which is %s'):format(source.name,
      current.host, current.port, server.host, server.port, DESCRIPTIONS[server.role]))
  end
end

---Logs in to the source's server, and first finds another if that is gone or has the wrong role.
---@param source moonshard.Source one with `addresses`
---@param host moonshard.Host
---@param deadline number
---@param login fun(at: moonshard.Source, deadline: number): moonshard.Channel?, any logs in at one address
---@return moonshard.Channel? channel whose `server` is set
---@return any cancel_key or the failure
---@return moonshard.Error? own_failure that of the server that was in use, or else of the first host
function failover.connect(source, host, deadline, login)
  local choice, failures, turn = choice_for(source), {}, FIRST_TURN
  local order = current_first(choice)
  repeat
    local before = choice.current
    local best, is_final = run_round(source, host, order, turn, deadline, login, failures)
    -- Another coroutine's search may have ended meanwhile, with newer facts.
    local is_outdated = best and (objection(source, choice, best.server)
      or choice.current ~= before and not is_same(best.server, choice.current))
    if best and not is_outdated then
      adopt(source, host, choice, best.server)
      best.channel.server = choice.current
      return best.channel, best.key
    end
    -- Hosts that were silent get a longer turn, after the others, one of which may have been promoted by now.
    local silent = collections.filter(order, function(place) return timed_out(failures[place]) end)
    order = collections.filter(order, function(place) return not timed_out(failures[place]) end)
    order, turn = table.move(silent, 1, #silent, #order + 1, order), turn * 2
    if best then
      hang_up(best.channel)
      order = current_first(choice)
    end
  until is_final or not (best or silent[1]) or host.now() >= deadline
  return nil, summarise(source, failures), failures[choice.current and choice.current.place or choice.order[1]]
end

---@param server moonshard.FoundServer
---@param opened_at number when a connection to it was opened
---@param now number
---@return boolean may_reuse false if a new connection should look at the hosts again
function failover.may_reuse(server, opened_at, now)
  return not server.is_replaced and opened_at > (server.doubted_at or -math.huge)
    and (server.rank == 1 or now < opened_at + RECHECK_SECONDS)
end

return failover
