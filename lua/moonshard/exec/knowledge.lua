-- What an engine has learnt of its tables, and the plans that rest on it.
local catalog = require "moonshard.catalog"
local router = require "moonshard.route.router"

---@class moonshard.Knowledge
---@field catalog moonshard.Catalog what the servers have said
---@field plans moonshard.PlanStore
---@field previews moonshard.PlanStore plans that may rest on guesses, and so are never run
---@field private rules moonshard.Rules
local Knowledge = {}
Knowledge.__index = Knowledge

local PLAN_BYTES = 32 * 2 ^ 20

---@param rules moonshard.Rules
---@return moonshard.Knowledge
function Knowledge.new(rules)
  local knowledge = setmetatable({ rules = rules }, Knowledge)
  knowledge:forget()
  return knowledge
end

---Starts afresh. Statements under way keep what they began with.
function Knowledge:forget()
  self.catalog = catalog.new()
  self.plans, self.previews = router.new_store(self.rules, PLAN_BYTES), router.new_store(self.rules, PLAN_BYTES)
end

return Knowledge
