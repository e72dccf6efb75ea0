-- Reads a call's LIMIT and OFFSET.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"

local limits = {}

local BIGINT = { name = "limit", type = "int8", family = "integer", reader = canonical.reader("int8") }

-- Gives the number, false for NULL, or nil when only a server can tell.
local function read(call, bound, evaluate)
  if not bound then return false end
  local number = bound.fixed or (bound.value and keys.read(call, bound.value, BIGINT))
  if type(number) == "userdata" then return false end
  if number == nil and evaluate then return tonumber(evaluate(call, bound.template)) or false end
  return tonumber(number)
end

---Notes the page on the call, where the shards' row count reads it.
---@param call moonshard.Execution
---@param plan moonshard.Limit
---@param evaluate? fun(call: moonshard.Execution, template: moonshard.Template): string? asks a server
---@return { offset: integer, limit: integer? }? cut nil if it takes a server and there is none
function limits.settle(call, plan, evaluate)
  local offset, limit = read(call, plan.offset, evaluate), read(call, plan.limit, evaluate)
  if offset and offset < 0 then errors.raise("negative_offset", "OFFSET must not be negative") end
  if limit and limit < 0 then errors.raise("negative_limit", "LIMIT must not be negative") end
  if offset == nil or limit == nil then return nil end
  call.state[plan] = { offset = offset or 0, limit = limit or nil }
  return call.state[plan]
end

return limits
