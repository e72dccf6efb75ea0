-- The built-in load balancers, which choose a replica for a read.
local plugin = require "moonshard.plugin"

local function balancer(name, props, new)
  return { kind = "load_balancer", name = name, props = props, new = new }
end

local round_robin = balancer("ROUND_ROBIN", {}, function()
  local turn = -1
  return {
    choose = function(available)
      turn = turn + 1
      return available[turn % #available + 1]
    end,
  }
end)

local random = balancer("RANDOM", {}, function()
  return { choose = function(available) return available[math.random(#available)] end }
end)

local function weights_of(props, replicas)
  local weights = {}
  for _, name in ipairs(replicas) do
    if not props[name] then
      local given = {}
      for key in pairs(props) do given[#given + 1] = key end
      table.sort(given)
      error(('the replica "%s" has no weight%s'):format(name, plugin.suggest(name, given)), 0)
    end
    local weight, complaint = plugin.convert_prop({ type = "number", min = 0 }, props[name])
    weights[name] = weight or error(('the weight of "%s" %s'):format(name, complaint), 0)
  end
  return weights
end

local weight = balancer("WEIGHT", nil, function(props, replicas)
  local weights = weights_of(props, replicas)
  return {
    choose = function(available)
      local chosen, total = nil, 0
      for i = 1, #available do
        local share = weights[available[i]]
        total = total + share
        if share > 0 and math.random() * total <= share then chosen = available[i] end
      end
      return chosen
    end,
  }
end)

local fixed_primary = balancer("FIXED_PRIMARY", {}, function()
  return { choose = function() return nil end }
end)

return { round_robin, random, weight, fixed_primary }
