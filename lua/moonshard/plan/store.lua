-- Finds a statement's plan by exact text, else by shape, else by planning it.
local Cache = require "moonshard.plan.cache"
local errors = require "moonshard.errors"
local planner = require "moonshard.plan.planner"
local point = require "moonshard.plan.point"
local shape = require "moonshard.ffi.shape"

local state = shape.state

---One use of a statement. Holes and plugins may keep their own fields in it.
---@class moonshard.Call
---@field text string
---@field params table the values of `$1`..., with their count in `n`
---@field session? moonshard.Session
---@field decorator? integer the first decorator that has yet to see this text
---@field exact? table what was found out about this very text
---@field [any] any

---The plans that hold for one catalog.
---@class moonshard.PlanStore
---@field rules moonshard.Rules
---@field private reader table
---@field private by_text moonshard.Cache
---@field private by_shape moonshard.Cache
local Store = {}
Store.__index = Store

local TEXT_SHARE = 0.25
local PIN_BYTES = 200

---@param rules moonshard.Rules
---@param max_bytes integer
---@param reader table see `moonshard.PlanRequest`
---@return moonshard.PlanStore
function Store.new(rules, max_bytes, reader)
  local by_text, by_shape = Cache.new(max_bytes * TEXT_SHARE), Cache.new(max_bytes * (1 - TEXT_SHARE))
  return setmetatable({ rules = rules, reader = reader, by_text = by_text, by_shape = by_shape }, Store)
end

local function pinned(key, slots)
  local parts = { key }
  for i, slot in ipairs(slots) do
    parts[i + 1] = shape.slot_text(slot)
  end
  return table.concat(parts, "\0")
end

-- A plan that looked at literals is filed behind an entry that names their slots.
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

---@private
function Store:compile(key, call, catalog_for, wide)
  if state.statements > 1 then return { kind = "script", once = true, bytes = 0 } end
  local setting = { rules = self.rules, catalog = catalog_for(call) }
  local request = { decorator = call.decorator or 1, wide = wide, reader = self.reader }
  local plan, pins = planner.compile(call.text, setting, request)
  shape.ensure(call.text)
  if not plan.once then file(self.by_shape, key, plan, pins) end
  return plan
end

---@private
function Store:by_key(key, call, catalog_for, wide)
  local cache = self.by_shape
  local entry, path = cache:get(key), key
  while entry and entry.pins do
    path = pinned(path, entry.pins)
    entry = cache:get(path)
  end
  return entry or self:compile(key, call, catalog_for, wide)
end

local function check_count(params, needed)
  if params.n ~= needed then
    errors.raise("protocol_violation", "the statement takes %d parameters, but %d were given", needed, params.n)
  end
end

---@param call moonshard.Call
---@param catalog_for fun(call: moonshard.Call): moonshard.Catalog asked only when there is planning to do
---@return moonshard.Plan
function Store:plan(call, catalog_for)
  local text, stage = call.text, call.decorator
  -- A text with literals seldom comes twice, so only those with parameters are worth remembering.
  local by_text = call.params.n > 0 and not stage
  local exact = by_text and self.by_text:get(text)
  if exact then
    check_count(call.params, exact.params)
    call.exact = exact
    return exact.plan
  end
  local key = shape.scan(text)
  local plan = self:by_key(stage and key .. "\0\0" .. stage or key, call, catalog_for, false)
  if plan.once then return plan end
  check_count(call.params, state.max_param)
  if by_text then
    local entry = { plan = plan, params = state.max_param, bytes = plan.bytes + #text }
    entry.point = plan.point and point.settle(plan.point, text)
    self.by_text:put(text, entry)
  end
  return plan
end

---The plan for a read that needs several nodes. Most statements never need theirs.
---@param call moonshard.Call
---@param catalog_for fun(call: moonshard.Call): moonshard.Catalog
---@return moonshard.Plan
function Store:wide_plan(call, catalog_for)
  return self:by_key(shape.scan(call.text) .. "\0\0wide" .. (call.decorator or ""), call, catalog_for, true)
end

return Store
