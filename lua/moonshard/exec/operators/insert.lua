-- Insert: sends each row of a VALUES list to its node. The operators around it have made the keys known.
local Lookups = require "moonshard.exec.directory.lookups"
local errors = require "moonshard.util.errors"
local row_locks = require "moonshard.exec.locks.rows"
local rows = require "moonshard.route.rows"
local write = require "moonshard.exec.write"

local insert = {}

---@param operator moonshard.InsertOperator
function insert.places(operator, call)
  -- Only a preview comes here with the parents not yet found, or a key not yet evaluated.
  if operator.follows_parents and not call.parent_sources then return {} end
  return Lookups.settle(rows.places, call, operator) or call.is_explained and {}
    or errors.refuse(rows.UNKNOWN_KEY, operator.insert.target.table.name)
end

---@param followers moonshard.Followers
local function run_followed(dispatcher, unit, followers)
  followers.answers = dispatcher:run({ unit, unpack(followers) }, true)
  return { table.remove(followers.answers, 1) }
end

---@param operator moonshard.InsertOperator
function insert.run(operator, call, walker, demand)
  walker.supply(call, operator)
  local places = walker.places(call, operator)
  local units = write.units(call, operator, places)
  write.rehearse_upsert(call, operator, places)
  local answers = demand.followers and run_followed(call.session.dispatcher, units[1], demand.followers)
    or row_locks.write(call.session.dispatcher, units, operator.table)
  return { write.combine(places, write.take_extra_columns(call, operator, answers), places[1].source) }
end

---@param operator moonshard.InsertOperator
function insert.explain(operator, call, step)
  step.label, step.detail = "Insert", operator.insert.target.table.name
  step.units = write.units(call, operator, insert.places(operator, call))
end

return insert
