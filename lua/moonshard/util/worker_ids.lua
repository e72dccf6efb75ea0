-- Lets a key generator lease a worker id from the engine that is calling it. Plugins call `plugin.lease_worker_id`.
-- The engine is found by the running coroutine, so a generator that wraps another has nothing to pass on.
local errors = require "moonshard.util.errors"

local worker_ids = {}

---The right to put a worker id into keys whose time lies in a range. Times are milliseconds since 1970.
---@class moonshard.WorkerLease
---@field worker integer 0 to 1023
---@field first integer
---@field last integer

---@class moonshard.WorkerLeaseProvider
---@field lease fun(self, holder: string, now: integer, wanted?: integer): moonshard.WorkerLease?

---The provider for keys that are only shown, as by `engine:plan`.
---@type moonshard.WorkerLeaseProvider
worker_ids.EXAMPLES = { lease = function() return nil end }

local MAIN_THREAD = {}
local provider_of = setmetatable({}, { __mode = "k" })

---Calls a function that makes keys.
---@param provider moonshard.WorkerLeaseProvider
---@param fn fun(...: any): any
---@param ... any
---@return any
function worker_ids.with(provider, fn, ...)
  local thread = coroutine.running() or MAIN_THREAD
  local outer = provider_of[thread]
  provider_of[thread] = provider
  local ok, outcome = pcall(fn, ...)
  provider_of[thread] = outer
  if not ok then error(outcome, 0) end
  return outcome
end

---Call it from a key generator's `next`. It waits for the database only if the holder has no lease that reaches `now`.
---@param holder string names the counter that keeps this worker's keys apart; no other counter may have this name
---@param now integer milliseconds since 1970, by the clock that the keys use
---@param wanted? integer the worker id to take if it is free
---@return moonshard.WorkerLease? lease nil if the key is only an example, and will not be stored
function worker_ids.lease(holder, now, wanted)
  local provider = provider_of[coroutine.running() or MAIN_THREAD]
  if not provider then
    errors.raise("wrong_state", "a worker id is leased through an engine: make this key with engine:next_key")
  end
  return provider:lease(holder, now, wanted)
end

return worker_ids
