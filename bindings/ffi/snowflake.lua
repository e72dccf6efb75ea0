-- Snowflake ids from the core's shared counter, with the waiting that the clock calls for.
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"
local system_error = require "moonshard.ffi.system_error"

local snowflake = {}

-- In milliseconds.
local POLL = 0.1
local STUCK_AFTER = 1000

local this_boot

---@class moonshard.Clock
---@field now fun(): number whole milliseconds since 1970
---@field sleep fun(milliseconds: number)

---@type moonshard.Clock
local system_clock = { now = core.ms_snowflake_now, sleep = core.ms_snowflake_sleep }

---@class moonshard.SnowflakeOptions
---@field prefix string of the state file's path, which ends in the user's number
---@field worker integer for the examples that are made without a lease
---@field lease fun(holder: string, now: integer): moonshard.WorkerLease? nil if an example will do
---@field epoch integer milliseconds since 1970
---@field spread integer a power of two from 8 to 4,096: each millisecond's sequence starts below it
---@field tolerance integer the clock may step back by less than this many milliseconds
---@field clock? moonshard.Clock

local function path_of(generator)
  return ffi.string(core.ms_snowflake_path(generator))
end

local function raise_failure(code, generator, options)
  if code == core.MS_SNOWFLAKE_SYSTEM_ERROR then
    local reason = system_error()
    errors.raise("system", "cannot use the snowflake state file %s: %s", path_of(generator), reason)
  elseif code == core.MS_SNOWFLAKE_FOREIGN_FILE then
    errors.raise("system", "%s is not a snowflake state file that only this user can write: remove it or set "
      .. "state-directory", path_of(generator))
  end
  errors.raise("system", "cannot make a snowflake id: the clock is before the epoch (%d) or over 69 years after it",
    options.epoch)
end

---@return number milliseconds how long to sleep before the next try
local function pause_for(generator, clock, options)
  -- In this order: another process may move on between the two readings, and that is no step back.
  local latest = core.ms_snowflake_latest(generator)
  local behind = latest - clock.now()
  if behind > 0 and behind >= options.tolerance then
    errors.raise("system", "the clock moved back: it is %d ms behind the last snowflake id (see %s)",
      behind, path_of(generator))
  end
  return behind < 0 and 0 or math.max(behind, POLL)
end

-- A state file on disk may lose its last writes in a crash, and one on a network is not shared between kernels.
-- So the same file under another boot of Linux is another holder.
local function boot_id()
  local file = io.open("/proc/sys/kernel/random/boot_id")
  if not file then return "" end
  local id = file:read("*l")
  file:close()
  return id
end

local function take_after(code, generator, clock, options)
  local slept, needs_lease = 0, true
  repeat
    if code == core.MS_SNOWFLAKE_NO_LEASE then
      local holder = core.ms_snowflake_holder(generator)
      this_boot = this_boot or boot_id()
      local lease = options.lease(("%s/%016x"):format(this_boot, holder), clock.now())
      if lease then core.ms_snowflake_use_lease(generator, holder, lease.worker, lease.first, lease.last) end
      needs_lease = lease ~= nil
    elseif code == core.MS_SNOWFLAKE_WAIT then
      if slept > options.tolerance + STUCK_AFTER then
        errors.raise("system", "cannot make a snowflake id: the clock does not advance")
      end
      local pause = pause_for(generator, clock, options)
      if pause > 0 then clock.sleep(pause) end
      slept = slept + pause
    else
      raise_failure(code, generator, options)
    end
    code = core.ms_snowflake_take(generator, clock.now(), needs_lease)
  until code >= 0
  return code
end

---The state file is opened by the first id, so by the user who needs it.
---@param options moonshard.SnowflakeOptions
---@return fun(): integer next_id gives an int64
function snowflake.new(options)
  local clock = options.clock or system_clock
  local generator = core.ms_snowflake_new(options.prefix, options.worker, options.epoch, options.spread)
  if generator == nil then error(errors.new(errors.sqlstate.out_of_memory, "out of memory"), 0) end
  ffi.gc(generator, core.ms_snowflake_free)

  return function()
    local id = core.ms_snowflake_take(generator, clock.now(), true)
    if id >= 0 then return id end
    return take_after(id, generator, clock, options)
  end
end

return snowflake
