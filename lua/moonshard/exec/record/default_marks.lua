-- Makes sure that all hosts draw from sequences, and take certain locks, on the same data source. Those locks are
-- advisory locks, and the row locks of a query that reads only broadcast tables. Each host uses its default source,
-- which depends on its rules file. So the first host marks that database with an empty table, and a host that finds
-- the mark elsewhere refuses.
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local metadata = require "moonshard.pg.metadata"
local side_connections = require "moonshard.exec.side_connections"
local store = require "moonshard.exec.record.store"

local default_marks = {}

---@class moonshard.DefaultMark: moonshard.MetadataTable
---@field use string what the hosts do on the marked source
---@field is_checked table<moonshard.Rules, true>

---@return moonshard.DefaultMark
local function new_mark(name, needed_by, use)
  local is_checked = setmetatable({}, { __mode = "k" })
  return { name = name, columns = "", needed_by = needed_by, use = use, is_checked = is_checked }
end

-- They are apart because recovery orders its commits with more care on a source that has the first.
default_marks.LOCKS = new_mark("lock_source_v1", "an advisory lock", "take advisory locks and lock broadcast rows")
default_marks.SEQUENCES = new_mark("sequence_source_v1", "a sequence", "draw from sequences")

local function locks_on_default(plan)
  if plan.advisory_locks then return true end
  if not (plan.locks and plan.uses and plan.uses[1]) then return false end
  for _, use in ipairs(plan.uses) do
    if use.table.kind ~= "broadcast" then return false end
  end
  return true
end

-- Two data sources may be schemas of one database, which has one set of advisory locks and one mark.
local function shares_default_database(controls, rules, source)
  return controls:on_source(source, store.identify).instance
    == controls:on_source(rules.default_source, store.identify).instance
end

---@param may_skip boolean the default source has the mark, so a source that is down can be skipped
local function check_others(controls, rules, mark, may_skip)
  -- A switch takes the previous default's mark away, but may commit there a moment later.
  local pools, previous = controls.pools, rules.previous and rules.previous.default_source
  for _, source in ipairs(rules.source_names) do
    local is_skipped = may_skip and health.is_avoided(pools.named[source].source, pools.host.now())
    if source ~= rules.default_source and source ~= previous and not is_skipped then
      local ok, found = pcall(controls.on_source_briefly, controls, source, metadata.find, mark)
      if not (ok or may_skip and errors.is(found)) then error(found, 0) end
      if ok and found.oid and not shares_default_database(controls, rules, source) then
        errors.refuse('other hosts %s on data source "%s", but the default source of these rules is "%s": make "%s" '
          .. "the default, or stop those hosts and run DROP TABLE %s there",
          mark.use, source, rules.default_source, source, found.table)
      end
    end
  end
end

---@param may_mark boolean false during a resharding, whose switch may be about to take the mark away
local function check(controls, rules, mark, may_mark)
  local is_marked = controls:on_source(rules.default_source, metadata.find, mark).oid ~= nil
  check_others(controls, rules, mark, is_marked)
  if is_marked or not may_mark then return end
  errors.if_allowed(controls.on_source, controls, rules.default_source, metadata.create, mark)
  -- Of two hosts that mark different sources at once, at least one now sees the other's mark.
  check_others(controls, rules, mark, false)
end

---Raises 0A000 if another source has the mark. Once it has passed, it costs nothing until the rules are reloaded.
---@param session moonshard.Session
---@param mark moonshard.DefaultMark
function default_marks.check(session, mark)
  local rules, dispatcher = session.generation.rules, session.dispatcher
  if mark.is_checked[rules] or not rules.source_names[2] then return end
  local controls = side_connections.new(dispatcher.pools, dispatcher)
  controls:run(check, controls, rules, mark, not session.generation.records.watch.is_active)
  mark.is_checked[rules] = true
end

---Checks the marks for what a plan does on the default source only because it is the default.
---@param session moonshard.Session
---@param plan moonshard.Plan
function default_marks.check_plan(session, plan)
  if locks_on_default(plan) then default_marks.check(session, default_marks.LOCKS) end
  if plan.sequence_effects and plan.sequence_source == session.generation.rules.default_source then
    default_marks.check(session, default_marks.SEQUENCES)
  end
end

return default_marks
