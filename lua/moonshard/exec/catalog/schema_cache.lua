-- Caches table definitions together with the plans that depend on them, so that both are dropped at once.
local catalog = require "moonshard.catalog"
local router = require "moonshard.route.router"

---@class moonshard.SchemaCache
---@field catalog moonshard.Catalog what the servers have said
---@field plans moonshard.PlanCache
---@field previews moonshard.PlanCache plans that may rest on guesses, and so are never run
---@field epoch integer changes whenever all this is forgotten, and prepared statements with it
---@field private rules moonshard.Rules
---@field private bytes integer
---@field private scopes table<string, moonshard.SchemaCache>
---@field private scope_count integer
---@field private expires_at? number
local SchemaCache = {}
SchemaCache.__index = SchemaCache

local PLAN_BYTES, SCOPE_PLAN_BYTES = 32 * 2 ^ 20, 4 * 2 ^ 20
local MAX_SCOPES = 64

local epochs = 0

---@param rules moonshard.Rules
---@param bytes? integer bounds its plans
---@return moonshard.SchemaCache
function SchemaCache.new(rules, bytes)
  local schema_cache = setmetatable({ rules = rules, bytes = bytes or PLAN_BYTES }, SchemaCache)
  schema_cache:forget()
  return schema_cache
end

---Starts afresh. Statements under way keep what they began with.
function SchemaCache:forget()
  epochs = epochs + 1
  self.epoch = epochs
  self.catalog, self.scopes, self.scope_count, self.expires_at = catalog.new(), {}, 0, nil
  self.plans, self.previews = router.new_store(self.rules, self.bytes), router.new_store(self.rules, self.bytes)
  -- A preview may have guessed what the servers now say.
  function self.catalog.on_put()
    self.previews = router.new_store(self.rules, self.bytes)
  end
end

---Forgets what is too old. This catches the changes that no statement checks for, such as a new index.
---@param now number
function SchemaCache:expire(now)
  if self.expires_at and now >= self.expires_at then self:forget() end
  self.expires_at = self.expires_at or now + self.rules.limits.catalog_age
end

---@param scope string a role and a search path
---@return moonshard.SchemaCache cache for what names mean under those
function SchemaCache:within(scope)
  local found = self.scopes[scope]
  if found then return found end
  if self.scope_count == MAX_SCOPES then
    self.scopes[next(self.scopes)] = nil
  else
    self.scope_count = self.scope_count + 1
  end
  found = SchemaCache.new(self.rules, SCOPE_PLAN_BYTES)
  self.scopes[scope] = found
  return found
end

return SchemaCache
