-- Limit: applies LIMIT and OFFSET to the merged rows. For `LIMIT 10 OFFSET 20` it has each shard give 30.
local canonical = require "moonshard.key.canonical"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local scatter = require "moonshard.exec.operators.scatter"

local limit = {}

---The LIMIT and OFFSET of one execution.
---@class moonshard.Cut
---@field offset integer
---@field limit? integer
---@field with_ties boolean
---@field is_applied? boolean set by a Sort, which cuts the rows on its server

local BIGINT = { name = "limit", type = "int8", family = "integer", reader = canonical.reader("int8") }

-- Gives the number, false for NULL or no bound, or nil when only a server can tell and there is no walker.
local function read(operator, call, bound, walker)
  if not bound then return false end
  local number = bound.fixed or (bound.value and keys.read(call, bound.value, BIGINT))
  if type(number) == "userdata" then return false end
  if number ~= nil or not walker then return tonumber(number) end
  walker.supply(call, bound.template)
  local unit = render.unit(bound.template, call, { source = scatter.source_near(call, operator) })
  return tonumber(result.raw(call.session.dispatcher:run({ unit })[1]).rows[1][1]) or false
end

---Works out the bounds, and supplies the shards' row count.
---@param operator moonshard.LimitOperator
---@param call moonshard.Execution
---@param walker? moonshard.Walker
---@return moonshard.Cut?
local function work_out(operator, call, walker)
  local offset, count = read(operator, call, operator.offset, walker), read(operator, call, operator.limit, walker)
  if offset and offset < 0 then errors.raise("negative_offset", "OFFSET must not be negative") end
  if count and count < 0 then errors.raise("negative_limit", "LIMIT must not be negative") end
  if offset == nil or count == nil then return nil end
  offset = offset or 0
  if count and offset + count < 2 ^ 53 then call.state[operator.row_count] = offset + count end
  return { offset = offset, limit = count or nil, with_ties = operator.with_ties }
end

limit.work_out = work_out

function limit.prepare(operator, call)
  work_out(operator, call)
end

function limit.run(operator, call, walker, demand)
  local cut = assert(work_out(operator, call, walker))
  local wanted = { streams = demand.streams, lossless = demand.lossless, cut = cut }
  local rows = walker.rows(call, operator.inputs[1], wanted)
  return { cut.is_applied and rows or cursor.slice(rows, cut.offset, cut.limit) }
end

function limit.explain(operator, _, step)
  step.label, step.detail = "Limit", operator.with_ties and "WITH TIES" or nil
end

return limit
