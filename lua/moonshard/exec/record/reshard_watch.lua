-- What one set of rules has seen of reshardings. The record guard feeds it with each look at a data source.
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local fingerprint = require "moonshard.topology.fingerprint"
local health = require "moonshard.pg.health"
local reshard_store = require "moonshard.exec.record.reshard_store"
local side_connections = require "moonshard.exec.side_connections"

local reshard_watch = {}

local POLL_SECONDS = 0.02
-- A switch takes under a second. One whose command was killed lasts until recovery has ended its transaction.
local PATIENCE_SECONDS = 30

---@class moonshard.ReshardWatch
---@field rules moonshard.Rules
---@field pools moonshard.Pools
---@field successor? moonshard.Rules those that name `rules` as their previous ones
---@field announced_on table<string, moonshard.Resharding> by source
---@field is_active boolean a resharding is announced, or has superseded these rules
---@field superseded_by? moonshard.Resharding the switch to `successor`
---@field outdated_by? moonshard.Resharding a switch away from these rules, whether or not they have a successor
---@field is_displaced? boolean a data source says that the default source of these rules is that no longer
---@field is_early? boolean these rules have no previous ones, and their default source has yet to be switched to
---@field switch? moonshard.Resharding the last one that happened while it watched
---@field switch_seen_at number
---@field private on_switch fun(source: string, list: moonshard.Resharding[])
---@field private seen table<string, { at: number, last_switch: string? }> by source
---@field private poll_began number
---@field private polled_as_of number
local Watch = {}
Watch.__index = Watch

---@param rules moonshard.Rules
---@param pools moonshard.Pools
---@param on_switch fun(source: string, list: moonshard.Resharding[]) a source's last switch is news
---@return moonshard.ReshardWatch
function reshard_watch.new(rules, pools, on_switch)
  return setmetatable({
    rules = rules, pools = pools, on_switch = on_switch, announced_on = {}, seen = {}, is_active = false,
    switch_seen_at = -math.huge, poll_began = -math.huge, polled_as_of = -math.huge,
  }, Watch)
end

---@param source string
---@param list moonshard.Resharding[]
---@param at number when the reading began
function Watch:note(source, list, at)
  local before, last = self.seen[source], reshard_store.last_switch(list)
  if before and before.at > at then return end
  self.seen[source] = { at = at, last_switch = last and last.id }
  self.announced_on[source] = reshard_store.announced(list)
  local function own(each) return fingerprint.in_rules(self.rules, each) end
  -- The default source has the last word, unless a switch has yet to commit there.
  if source == self.rules.default_source and not self.announced_on[source] then
    self.is_displaced = not self.successor and reshard_store.has_left_default(list, own)
  end
  if last and last.id ~= (before and before.last_switch) then
    self.is_displaced = self.is_displaced or not self.successor and reshard_store.has_left_default(list, own)
    if before then self.switch, self.switch_seen_at = last, self.pools.host.now() end
    self.outdated_by = reshard_store.switch_from(list, own)
    self.superseded_by = self.superseded_by or self.successor and self.outdated_by
    self.on_switch(source, list)
  end
  self.is_early = false
  for _, announced in pairs(self.rules.previous and {} or self.announced_on) do
    self.is_early = self.is_early or any(announced.tables, function(each)
      return each.name == "" and not each.schema and each.to == own(each)
    end)
  end
  self.is_active = self.superseded_by ~= nil or self.is_displaced or next(self.announced_on) ~= nil
end

---@param logical moonshard.Table
---@return boolean moving an announced resharding lists it, or one that has superseded these rules
function Watch:is_moving(logical)
  for _, announced in pairs(self.announced_on) do
    if reshard_store.lists(announced, logical) then return true end
  end
  return self.superseded_by ~= nil and reshard_store.lists(self.superseded_by, logical)
end

local function read_all(self, controls, sources)
  local host, is_reached, first_failure = self.pools.host, {}, nil
  for _, source in ipairs(sources) do
    local began = host.now()
    if not health.is_avoided(self.pools.named[source].source, began) then
      local ok, list = errors.try(controls.on_source_briefly, controls, source, reshard_store.read)
      if ok then self:note(source, list, began) else first_failure = first_failure or list end
      is_reached[source] = ok or nil
    end
  end
  for _, source in ipairs(sources) do
    -- Nobody waits for a source that is down. Its prepared transactions are ended when it is next connected to.
    if self.announced_on[source] and not is_reached[source] then self.announced_on[source].is_unreached = true end
  end
  return next(is_reached) ~= nil, first_failure
end

---Reads the state of data sources now.
---@param dispatcher moonshard.Dispatcher
---@param sources? string[] those of the rules in force, unless given
---@return boolean is_read some source has answered
---@return moonshard.Error? failure the first
function Watch:poll(dispatcher, sources)
  local controls = side_connections.new(self.pools, dispatcher)
  local rules = self.superseded_by and self.successor or self.rules
  return controls:run(read_all, self, controls, sources or rules.source_names)
end

---@return boolean switching the command is taking its locks, or its commit has not reached every source
function Watch:is_switching()
  local rules, done = self.superseded_by and self.successor or self.rules, self.superseded_by or self.switch
  return any(rules.source_names, function(source)
    local announced = self.announced_on[source]
    return announced and not announced.is_unreached and (announced.is_switching or done and done.id == announced.id)
  end)
end

---Waits until a switch has happened everywhere, or its command has let go. All who wait share the polls.
---@param dispatcher moonshard.Dispatcher it should hold no lock that the switch needs
---@return boolean is_over false if it has waited too long
function Watch:await(dispatcher)
  local host = self.pools.host
  local began = host.now()
  while self.polled_as_of <= began or self:is_switching() do
    local interruption = dispatcher.deadline:failure()
    if interruption then error(interruption, 0) end
    if host.now() - began > PATIENCE_SECONDS then return false end
    self.pools.recovery:hasten()
    host.sleep(POLL_SECONDS)
    local now = host.now()
    if now - self.poll_began >= POLL_SECONDS / 2 then
      self.poll_began = now
      local was_superseded = self.superseded_by
      self:poll(dispatcher)
      -- The new rules may have sources that this poll did not ask.
      if was_superseded == self.superseded_by then self.polled_as_of = math.max(self.polled_as_of, now) end
    end
  end
  return true
end

return reshard_watch
