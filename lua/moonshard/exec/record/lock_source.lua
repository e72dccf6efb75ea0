-- Makes sure that all hosts take certain locks on the same data source: advisory locks, and the row locks of a query
-- that reads only broadcast tables. Each host takes them on its default source, which depends on its rules file.
-- So the first host marks that database with an empty table, and a host that finds the mark elsewhere refuses.
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local metadata = require "moonshard.pg.metadata"
local side_connections = require "moonshard.exec.side_connections"
local store = require "moonshard.exec.record.store"

local lock_source = {}

---@type moonshard.MetadataTable
local MARK = { name = "lock_source_v1", columns = "", needed_by = "an advisory lock" }
lock_source.MARK = MARK

---@type table<moonshard.Rules, true>
local is_checked = setmetatable({}, { __mode = "k" })

---@param route moonshard.Route
---@return boolean is_needed the statement takes locks on the default source only because it is the default
function lock_source.is_needed(route)
  local plan = route.plan
  if plan.advisory_locks then return true end
  if not (plan.locks and plan.uses and plan.uses[1]) then return false end
  for _, use in ipairs(plan.uses) do
    if use.table.kind ~= "broadcast" then return false end
  end
  return true
end

-- Two data sources may be schemas of one database, which has one set of advisory locks.
local function shares_default_database(controls, rules, source)
  return controls:on_source(source, store.identify).instance
    == controls:on_source(rules.default_source, store.identify).instance
end

---@param may_skip boolean the default source has the mark, so a source that is down can be skipped
local function check_others(controls, rules, may_skip)
  local pools = controls.pools
  for _, source in ipairs(rules.source_names) do
    local is_skipped = may_skip and health.is_avoided(pools.named[source].source, pools.host.now())
    if source ~= rules.default_source and not is_skipped then
      local ok, found = pcall(controls.on_source_briefly, controls, source, metadata.find, MARK)
      if not (ok or may_skip and errors.is(found)) then error(found, 0) end
      if ok and found.oid and not shares_default_database(controls, rules, source) then
        errors.refuse('other hosts take advisory locks and lock broadcast rows on data source "%s", but the default '
          .. 'source of these rules is "%s": make "%s" the default, or stop those hosts and run DROP TABLE %s there',
          source, rules.default_source, source, found.table)
      end
    end
  end
end

---@param may_mark boolean false during a resharding, whose switch may be about to take the mark away
local function check(controls, rules, may_mark)
  local is_marked = controls:on_source(rules.default_source, metadata.find, MARK).oid ~= nil
  check_others(controls, rules, is_marked)
  if is_marked or not may_mark then return end
  errors.if_allowed(controls.on_source, controls, rules.default_source, metadata.create, MARK)
  -- Of two hosts that mark different sources at once, at least one now sees the other's mark.
  check_others(controls, rules, false)
end

---Raises 0A000 if another source has the mark. Once it has passed, it costs nothing until the rules are reloaded.
---@param session moonshard.Session
function lock_source.check(session)
  local rules, dispatcher = session.generation.rules, session.dispatcher
  if is_checked[rules] or not rules.source_names[2] then return end
  local controls = side_connections.new(dispatcher.pools, dispatcher)
  controls:run(check, controls, rules, not session.generation.records.watch.is_active)
  is_checked[rules] = true
end

return lock_source
