-- Writes the Choose operator for what rules/send_small_side.lua has planned.
local clone = require "table.clone"
local key_filters = require "moonshard.plan.distributed.key_filters"
local map = require("moonshard.util.collections").map
local scatter = require "moonshard.plan.distributed.scatter"

local choice = {}

---Kind "choice": its input is a gather, which runs unless one of the alternatives fits the call's values.
---@class moonshard.LogicalChoice: moonshard.Logical
---@field queries moonshard.Query[] as in a gather
---@field unfetched moonshard.LogicalFetch[] as in a gather
---@field alternatives moonshard.LogicalAlternative[]

---@class moonshard.LogicalAlternative
---@field sent moonshard.LogicalFetch[] the inputs whose rows go to the shards; any may be a subplan
---@field kept moonshard.LogicalFetch[] those that stay there
---@field plan moonshard.Logical a merge or an aggregate
---@field branch moonshard.LogicalBranch its one branch

---Runs one of its alternatives, or else its input.
---@class moonshard.ChooseOperator: moonshard.Operator
---@field alternatives moonshard.Alternative[]

---@class moonshard.Alternative
---@field root moonshard.Operator
---@field sent moonshard.SpoolOperator[] the Spools under `root` that hold the small side
---@field estimated moonshard.SpoolOperator[] the same without key filters. Like `kept`, they are only ever estimated.
---@field kept moonshard.SpoolOperator[] what a gather would fetch of the side that stays
---@field scatter moonshard.Scatter tells the nodes that get the rows

local function write_alternative(context, node, alternative, emit)
  local branch, in_place = alternative.branch, {}
  for _, item in ipairs(branch.tables) do in_place[item] = true end
  local overrides, spool_of = emit.replacements(context, {
    inputs = alternative.sent, queries = node.queries, in_place = in_place, unfetched = node.unfetched,
  })
  table.move(overrides, 1, #overrides, #branch.overrides + 1, branch.overrides)
  for _, input in ipairs(alternative.kept) do key_filters.route_by_inputs(context, input, spool_of) end
  return emit.operator(context, alternative.plan), map(alternative.sent, function(input) return spool_of[input] end)
end

---@param context moonshard.Context
---@param node moonshard.LogicalChoice
---@param emit table the module emit.lua, which calls this
---@return moonshard.ChooseOperator
function choice.write(context, node, emit)
  local gather, unfiltered = emit.operator(context, node.inputs[1]), {}
  -- Alternatives share these, so that each input is estimated once.
  local function to_estimate(input)
    if not unfiltered[input] then
      local bare = clone(input)
      bare.key_filter = nil
      unfiltered[input] = emit.operator(context, bare)
    end
    return unfiltered[input]
  end
  local alternatives = map(node.alternatives, function(alternative)
    local root, sent = write_alternative(context, node, alternative, emit)
    return {
      root = root, sent = sent, estimated = map(alternative.sent, to_estimate),
      kept = map(alternative.kept, to_estimate),
      scatter = scatter.new(context, nil, alternative.branch.tables, alternative.branch.distribution),
    }
  end)
  context.facts.alternatives = (context.facts.alternatives or 0) + #alternatives
  return { kind = "choose", inputs = { gather }, alternatives = alternatives, tier = "gather", reason = gather.reason }
end

return choice
