-- Turns rules into those of one unsharded database. Plugins, encryption, masks and generated keys stay.
local layout = require "moonshard.topology.layout"
local names = require "moonshard.topology.names"

---@param rules moonshard.Builder not yet given to an engine
return function(rules)
  local source = rules.source_named[rules.default_source]
  source.group, rules.homes = nil, {}
  rules:regroup({ source }, {})
  for _, logical in ipairs(rules.spellings) do
    local places = { { source = source.name, table = logical.name } }
    -- Only a sharded table is given keys.
    local whole = layout.build(logical.key and "sharded" or "single", logical.schema, logical.name, places, names.keep)
    whole.key, whole.binding = logical.key, logical
    -- In place, since the rules' indexes refer to it.
    for field in pairs(logical) do logical[field] = nil end
    for field, value in pairs(whole) do logical[field] = value end
  end
end
