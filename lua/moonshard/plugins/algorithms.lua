-- The built-in sharding algorithms, each with the strategies that it can serve.
local errors = require "moonshard.util.errors"
local hashes = require "moonshard.plugins.algorithms.hashes"
local ranges = require "moonshard.plugins.algorithms.ranges"

local function serving(kinds, plugin)
  local new = plugin.new
  function plugin.new(props, targets, columns, kind)
    if kind and not kinds:find(kind, 1, true) then
      errors.raise("bad_rules", "%s is for a %s strategy, not a %s one", plugin.name, kinds, kind)
    end
    return new(props, targets, columns)
  end
  return plugin
end

local ONE_KEY = "standard or hint"

return {
  serving(ONE_KEY, require "moonshard.plugins.algorithms.inline"),
  serving(ONE_KEY, require "moonshard.plugins.algorithms.mod"),
  serving(ONE_KEY, require "moonshard.plugins.algorithms.hash_mod"),
  serving(ONE_KEY, require "moonshard.plugins.algorithms.interval"),
  serving(ONE_KEY, ranges.volume),
  serving(ONE_KEY, ranges.boundary),
  serving(ONE_KEY, ranges.time),
  serving(ONE_KEY, require "moonshard.plugins.algorithms.list"),
  serving(ONE_KEY, hashes.partition),
  serving(ONE_KEY, hashes.jump),
  serving("complex", require "moonshard.plugins.algorithms.complex_inline"),
  serving("hint", require "moonshard.plugins.algorithms.hint_inline"),
}
