-- Leases worker ids from the default data source, and renews them in the background.
-- A lease is a range of the keys' own time. Its holder stops at the end and a successor starts after it, so no pause
-- and no difference between clocks can make two holders use one worker id for the same millisecond.
-- Each lease is also claimed on the other sources. That stops a host with another default source from getting the same
-- id, and so too any host after the default source has lost the lease in a failover.
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local key_epochs = require "moonshard.exec.key_epochs"
local metadata = require "moonshard.pg.metadata"

local worker_leases = {}

local TABLE = {
  name = "worker_lease_v1", privileges = "SELECT, INSERT, UPDATE", needed_by = "leasing a worker id",
  columns = "worker integer PRIMARY KEY, holder text NOT NULL, first_ms bigint NOT NULL, last_ms bigint NOT NULL, "
    .. "requested boolean NOT NULL",
}

-- $1 is the holder, $2 its time, $3 the id that it asks for, or NULL, and $4 the ids that are held on other sources.
-- Without a request, the order keeps clear of the ids that people choose: those once requested, and the low ones.
-- md5 sends a host's processes to the same id, and different hosts to different ones.
-- A lease lasts four times its age, from 30 s to 10 minutes: a short run soon frees its id, and a long-lived host
-- outlasts a failover.
local TAKE = [[
INSERT INTO %s AS lease
SELECT n, $1::text, $2::bigint, $2 + 30000, n IS NOT DISTINCT FROM $3::integer
FROM generate_series(0, 1023) n LEFT JOIN %s old ON old.worker = n,
  set_config('synchronous_commit', 'on', true)
WHERE (old.holder = $1 OR coalesce(old.last_ms, 0) < $2) AND (n > 0 OR n = $3) AND n <> ALL ($4::integer[])
ORDER BY (n = $3) IS NOT TRUE, (old.holder = $1) IS NOT TRUE, old.requested IS TRUE, n < 512, md5($1 || n)
LIMIT 1
ON CONFLICT (worker) DO UPDATE SET
  holder = $1, requested = lease.requested OR excluded.requested,
  first_ms = CASE WHEN lease.last_ms < $2 THEN $2 ELSE lease.first_ms END,
  last_ms = greatest(lease.last_ms, excluded.last_ms,
    CASE WHEN lease.last_ms >= $2 THEN $2 + least(4 * ($2 - lease.first_ms), 600000) END)
WHERE lease.holder = $1 OR lease.last_ms < $2
RETURNING worker, first_ms, last_ms]]

-- $1 is the holder, and $2 to $4 are the lease. It writes no row if another holder's lease reaches into this one.
local CLAIM = [[
INSERT INTO %s AS lease
SELECT $2::integer, $1::text, $3::bigint, $4::bigint, false FROM set_config('synchronous_commit', 'on', true)
ON CONFLICT (worker) DO UPDATE SET holder = $1, first_ms = $3, last_ms = greatest(lease.last_ms, $4)
WHERE lease.holder = $1 OR lease.last_ms < $3]]

local TAKE_ATTEMPTS = 5
local RENEW_AFTER_FRACTION = 1 / 4
-- In seconds.
local RETRY_PAUSE, WAIT_FOR_OTHER, POLL, CLAIM_CONNECT = 5, 4, 0.005, 1

---One holder's lease, as this process knows it.
---@class moonshard.WorkerLeaseState
---@field holder string
---@field wanted? integer
---@field clock_offset number the holder's time less the host's, in milliseconds
---@field lease? moonshard.WorkerLease
---@field attempt? { until_time: number, failure: any } the request that is under way
---@field is_scheduled? boolean
---@field is_failing? boolean the log has been told so

---@class moonshard.WorkerLeases: moonshard.WorkerLeaseProvider
---@field source moonshard.Source the default one
---@field sources moonshard.Source[] all of them
---@field host moonshard.Host
---@field states table<integer|"any", table<string, moonshard.WorkerLeaseState>> by the id wanted, then by holder
---@field stopped boolean
---@field epochs? string as `key_epochs.of` gives them; they are checked before the first lease
---@field has_checked_epochs? boolean
local WorkerLeases = {}
WorkerLeases.__index = WorkerLeases

---Opens nothing.
---@param source moonshard.Source
---@param host moonshard.Host
---@param sources? moonshard.Source[] those on which a lease is claimed too
---@param epochs? string
---@return moonshard.WorkerLeases
function worker_leases.new(source, host, sources, epochs)
  return setmetatable({
    source = source, sources = sources or {}, host = host, states = {}, stopped = false, epochs = epochs,
  }, WorkerLeases)
end

local function holder_time(self, state)
  return math.floor(self.host.now() * 1000 + state.clock_offset + 0.5)
end

local function claim(control, holder, lease)
  local params = { holder, lease.worker, lease.first, lease.last }
  return metadata.query(control, TABLE, metadata.create(control, TABLE), CLAIM, params).count == 1
end

-- A source that is down or denies the write is passed over, and gets the claim at a later renewal.
local function is_held_on(self, source, holder, lease)
  if source == self.source or health.is_avoided(source, self.host.now()) then return false end
  local is_open, control = pcall(control_connection.open, source, self.host, CLAIM_CONNECT)
  if not is_open then
    if not errors.is(control) then error(control, 0) end
    return false
  end
  local ok, outcome = pcall(claim, control, holder, lease)
  control:close()
  if not (ok or errors.is(outcome)) then error(outcome, 0) end
  return ok and not outcome
end

local function is_held_elsewhere(self, holder, lease)
  for _, source in ipairs(self.sources) do
    if is_held_on(self, source, holder, lease) then return true end
  end
  return false
end

local function take(control, self, state, now)
  local location = metadata.create(control, TABLE)
  if self.epochs and not self.has_checked_epochs then key_epochs.check(control, self.epochs) end
  self.has_checked_epochs = true
  local held = {}
  -- No row comes back if another host took the same id at the same moment.
  for _ = 1, TAKE_ATTEMPTS do
    local params = { state.holder, now, state.wanted, "{" .. table.concat(held, ",") .. "}", n = 4 }
    local row = metadata.query(control, TABLE, location, TAKE, params).rows[1]
    if row then
      local lease = { worker = tonumber(row[1]), first = tonumber(row[2]), last = tonumber(row[3]) }
      if not is_held_elsewhere(self, state.holder, lease) then return lease end
      held[#held + 1] = row[1]
    end
  end
  errors.raise("system", "all are in use (see %s); check this host's clock, or try again later", location.table)
end

local function keep(self, state, lease)
  if state.wanted and lease.worker ~= state.wanted and lease.worker ~= (state.lease or {}).worker then
    self.host.warn(("moonshard: worker-id %d is leased to another host or user, so this one uses %d: give each its "
      .. "own worker-id, or none"):format(state.wanted, lease.worker))
  end
  state.lease, state.is_failing = lease, nil
end

---@return any failure
local function request(self, state, now)
  local attempt = { until_time = self.host.now() + WAIT_FOR_OTHER }
  state.attempt = attempt
  local ok, outcome = pcall(control_connection.run, self.source, self.host, take, self, state, now)
  if state.attempt == attempt then state.attempt = nil end
  if ok then return keep(self, state, outcome) end
  if errors.is(outcome) then outcome.message = "cannot lease a worker id: " .. outcome.message end
  attempt.failure = outcome
  return outcome
end

local schedule

local function seconds_to_renewal(self, state)
  return math.max(RETRY_PAUSE, (state.lease.last - holder_time(self, state)) / 1000 * RENEW_AFTER_FRACTION)
end

local function renew(self, state)
  local failure = request(self, state, holder_time(self, state))
  if failure and not state.is_failing then
    state.is_failing = true
    self.host.warn(("moonshard: %s; trying again"):format(tostring(failure)))
  end
  schedule(self, state, failure and RETRY_PAUSE or seconds_to_renewal(self, state))
end

function schedule(self, state, seconds)
  if state.is_scheduled or self.stopped then return end
  -- An engine that is dropped without `close` must not renew for ever.
  local weak = setmetatable({ self }, { __mode = "v" })
  state.is_scheduled = self.host.after(seconds, function()
    state.is_scheduled = false
    if weak[1] and not weak[1].stopped then renew(weak[1], state) end
  end)
end

-- Many requests start at once in a new worker, and one connection is enough. The wait is bounded because nginx may
-- have ended the request that was asking.
local function wait_for_other(self, state)
  local attempt = state.attempt
  while attempt and state.attempt == attempt and self.host.now() < attempt.until_time do self.host.sleep(POLL) end
  if attempt and attempt.failure then error(attempt.failure, 0) end
end

local function has_lease_at(state, now)
  return state.lease ~= nil and now <= state.lease.last
end

local function state_of(self, holder, wanted)
  local by_holder = self.states[wanted or "any"] or {}
  self.states[wanted or "any"] = by_holder
  by_holder[holder] = by_holder[holder] or { holder = holder, wanted = wanted, clock_offset = 0 }
  return by_holder[holder]
end

---As `worker_ids.lease`.
---@param holder string
---@param now integer
---@param wanted? integer
---@return moonshard.WorkerLease
function WorkerLeases:lease(holder, now, wanted)
  local state = state_of(self, holder, wanted)
  state.clock_offset = now - self.host.now() * 1000
  if not has_lease_at(state, now) then
    local obstacle = self.host.obstacle and self.host.obstacle()
    if obstacle then
      schedule(self, state, 0)
      errors.raise("wrong_state", "this process has no worker id yet, and cannot lease one here: %s", obstacle)
    end
    wait_for_other(self, state)
    local failure = not has_lease_at(state, now) and request(self, state, now)
    if failure then error(failure, 0) end
  end
  schedule(self, state, seconds_to_renewal(self, state))
  return state.lease
end

---Renews nothing more. The leases run out by themselves, since other processes of the host may be using them.
function WorkerLeases:stop()
  self.stopped = true
end

return worker_leases
