-- Decides when an engine's recovery runs, and counts what it has done.
local passes = require "moonshard.txn.recovery_pass"

local recovery = {}

local SOON = 1
-- nginx drops a timer when too many are running.
local PRESUMED_LOST_AFTER = 60
-- Seconds to wait for a commit that is still running: a timer can simply come again.
local TIMER_PATIENCE, CALLER_PATIENCE = 0.1, 1
local COUNTED = { "committed", "rolled_back", "cleaned" }

---@class moonshard.RecoveryTotals
---@field passes integer
---@field failed_passes integer those in which a source failed
---@field committed integer
---@field rolled_back integer
---@field cleaned integer
---@field pending integer as of the last pass

---@class moonshard.Recovery
---@field sources moonshard.Source[]
---@field host moonshard.Host
---@field interval? number seconds; nil when it does not run by itself
---@field due? number when the next pass starts
---@field running? moonshard.RecoveryPass the timer's
---@field attempts table<string, moonshard.CommitAttempt> this engine's commits in progress, by id
---@field totals moonshard.RecoveryTotals
local Recovery = {}
Recovery.__index = Recovery

---Opens nothing and starts no timer.
---@param sources moonshard.Source[]
---@param host moonshard.Host
---@param interval? number
---@return moonshard.Recovery
function recovery.new(sources, host, interval)
  return setmetatable({
    sources = sources, host = host, interval = sources[2] and interval, attempts = setmetatable({}, { __mode = "v" }),
    totals = { passes = 0, failed_passes = 0, committed = 0, rolled_back = 0, cleaned = 0, pending = 0 },
  }, Recovery)
end

local function run_counted(self, pass)
  local report, totals = pass:run(), self.totals
  totals.passes, totals.pending = totals.passes + 1, report.pending
  if report.failures[1] then totals.failed_passes = totals.failed_passes + 1 end
  for _, name in ipairs(COUNTED) do totals[name] = totals[name] + report[name] end
  return report
end

---@param pass? moonshard.RecoveryPass in place of one over all sources
---@return moonshard.RecoveryReport
function Recovery:run(pass)
  return run_counted(self, pass or passes.new(self.sources, self.host, CALLER_PATIENCE))
end

local schedule

local function run_on_timer(self)
  if self.running then return schedule(self, SOON) end
  -- Asking about a commit of our own could only hold it up.
  self.running = passes.new(self.sources, self.host, TIMER_PATIENCE, function(id)
    local attempt = self.attempts[id]
    return attempt ~= nil and self.host.now() - attempt.started < SOON / 2
  end)
  local ok = pcall(run_counted, self, self.running)
  local totals = self.totals
  if not ok then totals.passes, totals.failed_passes = totals.passes + 1, totals.failed_passes + 1 end
  self.running = nil
  schedule(self, self.interval)
end

-- The timer holds the engine weakly, so that one that is dropped without `close` stops too.
local function timer_for(weak, due)
  return function()
    local self = weak[1]
    if not (self and self.interval and self.due == due) then return end
    self.due = nil
    run_on_timer(self)
  end
end

function schedule(self, delay)
  if not self.interval then return end
  local due = self.host.now() + delay
  if self.due and self.due <= due and self.due > due - PRESUMED_LOST_AFTER then return end
  if self.host.after(delay, timer_for(setmetatable({ self }, { __mode = "v" }), due)) then self.due = due end
end

---Has a pass run now, in the background, and from then on at every interval.
function Recovery:start()
  schedule(self, 0)
end

---Brings the next pass forward, since a commit has left something behind.
function Recovery:hasten()
  schedule(self, SOON)
end

function Recovery:stop()
  self.interval = nil
  if self.running then self.running:stop() end
end

return recovery
