-- Finds a statement's plan by its whole text, else by shape, else by planning it.
local Cache = require "moonshard.util.cache"
local errors = require "moonshard.util.errors"
local planner = require "moonshard.plan.planner"
local point = require "moonshard.plan.point"
local shape = require "moonshard.ffi.shape"

local state = shape.state

---What is known of one text with parameters, so that its calls need no scan.
---@class moonshard.KnownText
---@field plan moonshard.Plan
---@field params integer how many it takes
---@field bytes integer
---@field database? integer of a point: the parameter that holds this key
---@field within? integer likewise
---@field one_row? boolean
---@field quick? moonshard.Point|false its point, if every key is a plain parameter
---@field sql table<moonshard.DataNode, string> a point's rewritten text

---The plans that hold for one catalog.
---@class moonshard.PlanCache
---@field rules moonshard.Rules
---@field private reader table
---@field by_text moonshard.Cache
---@field by_shape moonshard.Cache
---@field observe? fun(call: moonshard.Execution, plan: moonshard.Plan, context: moonshard.Context?) in place of caching
local PlanCache = {}
PlanCache.__index = PlanCache

local TEXT_SHARE = 0.5
local PIN_BYTES, STRING_BYTES = 200, 64
local NO_POINT = {}

---@param rules moonshard.Rules
---@param max_bytes integer
---@param reader table see `moonshard.PlanRequest`
---@return moonshard.PlanCache
function PlanCache.new(rules, max_bytes, reader)
  local by_text, by_shape = Cache.new(max_bytes * TEXT_SHARE), Cache.new(max_bytes * (1 - TEXT_SHARE))
  return setmetatable({ rules = rules, reader = reader, by_text = by_text, by_shape = by_shape }, PlanCache)
end

local function pinned(key, slots)
  local parts = { key }
  for i, slot in ipairs(slots) do
    parts[i + 1] = shape.slot_text(slot)
  end
  return table.concat(parts, "\0")
end

-- `CURRENT_TIME(3)` and `CURRENT_TIME(6)` share a shape but not a plan. So a plan that looked at literals is filed
-- behind an entry that names their slots, under a key that includes their text.
local function file(cache, key, plan, pins)
  local covered, entry = {}, cache:get(key)
  while entry and entry.pins do
    for _, slot in ipairs(entry.pins) do
      covered[slot] = true
    end
    key = pinned(key, entry.pins)
    entry = cache:get(key)
  end
  local fresh = {}
  for _, slot in ipairs(pins) do
    if not covered[slot] then fresh[#fresh + 1], covered[slot] = slot, true end
  end
  if fresh[1] then
    cache:put(key, { pins = fresh, bytes = PIN_BYTES + 8 * #fresh })
    key = pinned(key, fresh)
  end
  cache:put(key, plan)
end

local function has_comment()
  for k = 1, state.slot_count do
    if state.slots[k].kind == shape.COMMENT then return true end
  end
  return false
end

---@private
function PlanCache:compile(key, call, catalog_for, variant)
  if state.statements > 1 then
    if call.request.decorator then
      planner.blame_rewrite(self.rules, call.request.decorator, "it is several statements")
    end
    return planner.script(call.request.text, #call.request.params)
  end
  local setting = { rules = self.rules, catalog = catalog_for(call) }
  local request = { decorator = call.request.decorator or 1, unpushed = variant == "unpushed", reader = self.reader }
  request.fetches_all = variant == "fetches_all"
  request.distributed = variant == "distributed" or request.unpushed or request.fetches_all
  request.explains = self.observe and true
  local plan, pins = planner.compile(call.request.text, setting, request)
  shape.ensure(call.request.text)
  plan.commented = has_comment() or nil
  -- A comment may hold a hint, which the short path does not read.
  if plan.point and plan.commented then plan.point.is_plain = false end
  if self.observe then
    self.observe(call, plan, request.context)
  elseif not plan.once then
    file(self.by_shape, key, not variant and point.alone(plan) or plan, pins)
  end
  return plan
end

local function behind_pins(cache, key, entry)
  while entry and entry.pins do
    key = pinned(key, entry.pins)
    entry = cache:get(key)
  end
  return entry
end

local function look_up(cache, key)
  local entry = cache:get(key)
  if entry and entry.pins then entry = behind_pins(cache, key, entry) end
  return entry
end

local function with_decorator(key, call)
  return call.request.decorator and key .. "\0\0" .. call.request.decorator or key
end

local function check_count(params, needed)
  if #params ~= needed then
    errors.raise("protocol_violation", "wrong number of parameters: %d needed, %d given", needed, #params)
  end
end

local function parameter_at(where)
  if not where then return nil end
  local cell = state.cells[state.slots[where.slot].first_cell + where.offset]
  return cell.kind == shape.PARAM and tonumber(cell.value) or nil
end

-- Describes the text scanned last.
local function describe_text(plan, text)
  local found = plan.point or NO_POINT
  local known = {
    plan = plan, params = state.max_param, bytes = plan.bytes + #text, sql = {},
    database = parameter_at(found.database), within = parameter_at(found.within),
    one_row = found.rows and state.slots[found.rows].count == 1,
  }
  local has_keys = (known.database or not found.database) and (known.within or not found.within)
  known.quick = found.is_plain and has_keys and (known.one_row or not found.rows) and found
  return known
end

---Never plans or raises, and so stays short enough for the JIT compiler, however many statements miss.
---@param call moonshard.Execution
---@return moonshard.Plan? plan
---@return moonshard.KnownText? known
function PlanCache:find(call)
  local text, params = call.request.text, call.request.params
  -- A text with literals seldom comes twice, so only those with parameters are worth remembering.
  local by_text = #params > 0 and not call.request.decorator
  local known = by_text and self.by_text:get(text)
  if known and known.params == #params then return known.plan, known end
  if not shape.try_scan(text) or state.max_param ~= #params then return nil end
  local key = with_decorator(shape.key(), call)
  local plan = look_up(self.by_shape, key)
  if not plan then return nil end
  if plan.point and not call.request.decorator then
    self.by_shape:note_recent(state.key_hash, shape.HASHES, key, plan)
  end
  if by_text then
    self.by_text:put(text, describe_text(plan, text))
  end
  return plan
end

---For a call that `find` gave up on.
---@param call moonshard.Execution
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@return moonshard.Plan
function PlanCache:plan(call, catalog_for)
  shape.ensure(call.request.text)
  local key = with_decorator(shape.key(), call)
  local plan = look_up(self.by_shape, key) or self:compile(key, call, catalog_for)
  if not plan.once or plan.kind == "session" then
    -- The parameters in the text of PREPARE get their values from EXECUTE.
    check_count(call.request.params, plan --[[@as moonshard.SessionPlan]].action == "prepare" and 0 or state.max_param)
  end
  return plan
end

---Keeps what a point's text becomes on a node, if there is room.
---@param known moonshard.KnownText
---@param node moonshard.DataNode
---@param sql string
function PlanCache:keep_sql(known, node, sql)
  if self.by_text:grow(known, #sql + STRING_BYTES) then known.sql[node] = sql end
end

---A plan that most statements never need: "distributed" for several steps or nodes, "full" for a point that is none,
---"unpushed" for a distributed one that failed in a part that ran ahead, "fetches_all" for a write whose nodes may have
---read different states of other tables.
---@param call moonshard.Execution
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@param variant "distributed"|"full"|"unpushed"|"fetches_all"
---@return moonshard.Plan
function PlanCache:variant(call, catalog_for, variant)
  shape.ensure(call.request.text)
  local key = with_decorator(shape.key(), call) .. "\0\0" .. variant
  return look_up(self.by_shape, key) or self:compile(key, call, catalog_for, variant)
end

return PlanCache
