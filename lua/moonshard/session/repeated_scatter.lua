-- The short way for a read of all nodes that comes again with the same text, outside a transaction:
--   SELECT id, score FROM account WHERE region = $1 ORDER BY score DESC LIMIT 10
-- Its units are written once and remembered, so a call needs no plan lookup, no routing and no walk over operators.
-- The checks and the snapshots are those of session/statement.lua, which runs whatever is declined here.
local clock_words = require "moonshard.session.clock_words"
local cursor = require "moonshard.pg.cursor"
local executions = require "moonshard.route.execution"
local fence = require "moonshard.exec.record.fence"
local heavy_reads = require "moonshard.exec.heavy_reads"
local isolation = require "moonshard.txn.isolation"
local limit = require "moonshard.exec.operators.limit"
local merge_sort = require "moonshard.exec.operators.merge_sort"
local render = require "moonshard.route.render"
local retries = require "moonshard.exec.retries"
local schema_check = require "moonshard.exec.catalog.schema_check"
local short_path = require "moonshard.session.short_path"
local snapshot = require "moonshard.txn.snapshot"
local statement = require "moonshard.session.statement"
local targets = require "moonshard.route.targets"
local trust = require "moonshard.exec.trust"

local repeated_scatter = {}

local NONE = {}
-- Of all the units that are remembered for one plan cache. When they reach this, all are forgotten.
local MOST_BYTES, UNIT_BYTES = 2 ^ 20, 400

---What is remembered of one text.
---@class moonshard.RepeatedScatter
---@field plan moonshard.Plan
---@field distributed moonshard.DistributedPlan
---@field limit? moonshard.LimitOperator
---@field cut? moonshard.Cut the LIMIT and OFFSET that the units were written for
---@field sort? moonshard.SortOperator
---@field units moonshard.Unit[] with no value that a user gave
---@field param_count integer

---@type table<moonshard.PlanCache, { bytes: integer, by_text: table<string, moonshard.RepeatedScatter?> }>
local remembered = setmetatable({}, { __mode = "k" })
---By plan: the text of its last call, or false if it cannot come this way.
---@type table<moonshard.DistributedPlan, string|false>
local last_text = setmetatable({}, { __mode = "k" })

local function is_ordinary(session)
  local generation, dispatcher = session.generation, session.dispatcher
  local pools, watch = dispatcher.pools, generation.records.watch
  return pools.consistent_reads and not (dispatcher.transaction or dispatcher.settings[1] or watch.is_active
    or watch.successor) and short_path.is_open_to(session) and isolation.level(pools, nil) == "read committed"
end

local function does_more(plan, distributed)
  return plan.kind ~= "read" or short_path.does_more(plan) or plan.locks or plan.commented or plan.has_dynamic_nodes
    or distributed.may_fail_early or distributed.probe or distributed.watched_sources
end

-- Whether the nodes and their SQL are the same for all values of the parameters, the row count aside.
local function is_constant(scatter, row_count)
  for _, found in ipairs(scatter.tables) do
    if found.groups or found.key_sources or found.table.hinted then return false end
  end
  for _, step in ipairs(scatter.template.open) do
    if step.hole ~= row_count then return false end
  end
  return true
end

---@return moonshard.RepeatedScatter? found nil unless the tree is [Limit >] (Merge Sort | Append) > Scatter
local function examine(routed, plan, distributed)
  local root, request = distributed.operator, routed.request
  local limiter = root.kind == "limit" and not root.inputs[2] and not root.with_ties and root or nil
  local joiner = limiter and limiter.inputs[1] or root
  local leaf = (joiner.kind == "merge_sort" or joiner.kind == "append") and joiner.inputs[1]
  if does_more(plan, distributed) or not leaf or leaf.kind ~= "scatter" or leaf.inputs[1] or leaf.scatters[2]
    or leaf.locks or not is_constant(leaf.scatters[1], limiter and limiter.row_count) then
    return nil
  end
  local call = executions.new(request)
  call.is_live, call.keeps_order = true, true
  local cut = limiter and limit.work_out(limiter, call)
  if limiter and not cut then return nil end
  local units = render.units(leaf.scatters[1].template, call, targets.scattered(call, leaf.scatters[1]))
  for _, unit in ipairs(units) do
    if not unit.order then unit.params = NONE end
    for new, old in ipairs(unit.order or NONE) do
      if old <= #request.params then unit.params[new] = false end
    end
  end
  return units[2] and {
    plan = plan, distributed = distributed, limit = limiter, cut = cut, units = units, param_count = #request.params,
    sort = joiner.kind == "merge_sort" and joiner or nil,
  }
end

local function remember(store, text, found)
  local bytes = found.distributed.bytes or 0
  for _, unit in ipairs(found.units) do bytes = bytes + #unit.sql + UNIT_BYTES end
  if bytes > MOST_BYTES then return end
  if not remembered[store] or remembered[store].bytes + bytes > MOST_BYTES then
    remembered[store] = { bytes = 0, by_text = {} }
  end
  remembered[store].bytes, remembered[store].by_text[text] = remembered[store].bytes + bytes, found
end

---@param generation moonshard.Generation
---@param text string
---@return moonshard.RepeatedScatter?
function repeated_scatter.find(generation, text)
  local known = remembered[generation.schema_cache.plans]
  return known and known.by_text[text]
end

---Call when the general path has run a statement. A text is remembered when it has come twice in a row for its plan.
---@param session moonshard.Session
---@param text string
---@param routed moonshard.Execution
---@param epoch integer the schema cache's before the statement. Plans that were forgotten meanwhile must stay so.
function repeated_scatter.note(session, text, routed, epoch)
  local distributed, request, generation = routed.distributed, routed.request, session.generation
  if not distributed or last_text[distributed] == false or request.text ~= text or request.decorator then return end
  if request.types or request.streams or not is_ordinary(session) or repeated_scatter.find(generation, text) then
    return
  end
  local is_repeated = last_text[distributed] == text
  last_text[distributed] = text
  if not is_repeated or generation.schema_cache.epoch ~= epoch or clock_words.may_have_word(text, NONE) then return end
  local store = generation.schema_cache.plans
  local plan = store:find(routed)
  local found = plan and examine(routed, plan, distributed)
  if found then remember(store, text, found) else last_text[distributed] = false end
end

jit.off(repeated_scatter.note)

local function is_trusted_somewhere(entry, now)
  for _, source in ipairs(entry.sources) do
    if short_path.trusts_code(entry, source, now) then return true end
  end
  return false
end

-- Whether all that is verified once a second still holds.
local function is_trusted(records, plan, now)
  for _, use in ipairs(plan.uses) do
    if not short_path.trusts_table(records, use, now) then return false end
    for _, source in ipairs(use.table.sources) do
      if not trust.is_usable(records.reviewed_at[source], now) then return false end
    end
  end
  for _, entry in ipairs(plan.stored_code or NONE) do
    if not is_trusted_somewhere(entry, now) then return false end
  end
  return true
end

---@return moonshard.SourceSql[]? units nil if the call has another LIMIT or OFFSET than they were written for
local function units_for(found, text, params)
  if found.param_count == 0 then return found.units end
  local cut = found.limit and limit.work_out(found.limit, executions.new { text = text, params = params })
  if found.cut and not (cut and cut.limit == found.cut.limit and cut.offset == found.cut.offset) then return nil end
  local units = {}
  for i, unit in ipairs(found.units) do
    local values = unit.order and {} or params
    for new, old in ipairs(unit.order or NONE) do
      if old <= #params then values[new] = params[old] else values[new] = unit.params[new] end
    end
    units[i] = { source = unit.source, sql = unit.sql, params = values, nodes = unit.nodes }
  end
  return units
end

local function options_for(session, found, now)
  local plan, distributed, generation = found.plan, found.distributed, session.generation
  ---@type any
  local route = { plan = plan, distributed = distributed, tier = distributed.operator.tier,
    call = { schema_cache = generation.schema_cache } }
  return {
    plan = plan, guarded = plan.uses, checks = schema_check.checks_for(route, now), records = generation.records,
    started = now, epoch = generation.schema_cache.epoch, snapshots = "step", data_source = nil,
  }
end

---Returns if the general path would retry after this failure, so that it runs the statement. Otherwise raises it.
local function decline_or_raise(session, found, options, failure)
  if snapshot.is_stale(failure) then snapshot.distrust(session.dispatcher.pools) end
  local attempt = { options = options, is_repeatable = true, suspects = {} }
  if fence.has_stopped(failure) or retries.may_apply(attempt, failure) then return end
  session.generation.meter:routed(found.distributed.operator.tier, false)
  error(failure, 0)
end

jit.off(decline_or_raise)

local function run(session, found, text, units, now)
  local dispatcher, generation = session.dispatcher, session.generation
  local options, outer = options_for(session, found, now), dispatcher.options
  statement.start_clock(session)
  generation.records:look_for_missed_rows(dispatcher, found.plan.uses)
  generation.records:check_refusals(found.plan.uses)
  dispatcher.options = options
  local ok, parts = pcall(dispatcher.run, dispatcher, units)
  dispatcher.options = outer
  if not ok then return decline_or_raise(session, found, options, parts) end
  heavy_reads.note_time(found.distributed, dispatcher.pools.host.now() - now)
  local rows = found.sort and merge_sort.merged(found.sort, parts) or not found.sort and cursor.concat(parts)
  if not rows then
    last_text[found.distributed] = false
    for _, known in pairs(remembered) do
      if known.by_text[text] == found then known.by_text[text] = nil end
    end
    return nil
  end
  generation.meter:routed(found.distributed.operator.tier, false)
  return found.cut and cursor.slice(rows, found.cut.offset, found.cut.limit) or rows
end

---A failure is raised.
---@param session moonshard.Session
---@param text string
---@param params any[]
---@param now number
---@return moonshard.Cursor? rows nil if it was declined
function repeated_scatter.try(session, text, params, now)
  local generation = session.generation
  generation.schema_cache:expire(now)
  local found = repeated_scatter.find(generation, text)
  if not found or #params ~= found.param_count or not is_ordinary(session) then return nil end
  if heavy_reads.was_slow(found.distributed) or heavy_reads.needs_transaction(found.distributed, generation.pools.host)
    or not is_trusted(generation.records, found.plan, now) or params[1] ~= nil and clock_words.may_have_word("", params)
  then
    return nil
  end
  local units = units_for(found, text, params)
  return units and run(session, found, text, units, now)
end

return repeated_scatter
