-- Registers the built-in plugins when it is first required.
local registry = require "moonshard.registry"

for _, list in ipairs {
  (require "moonshard.plugins.algorithms"),
  (require "moonshard.plugins.keys"),
  (require "moonshard.plugins.encryptors"),
  (require "moonshard.plugins.masks"),
  (require "moonshard.plugins.balancers"),
  (require "moonshard.plugins.tokens"),
  (require "moonshard.plugins.decorators"),
} do
  for _, plugin in ipairs(list) do registry.register_built_in(plugin) end
end
