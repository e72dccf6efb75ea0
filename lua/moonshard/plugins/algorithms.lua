-- The built-in sharding algorithms, each with the strategies that it can serve.
local hashes = require "moonshard.plugins.algorithms.hashes"
local plugin = require "moonshard.plugin"
local ranges = require "moonshard.plugins.algorithms.ranges"

local function serving(kinds, algorithm)
  local new = algorithm.new
  function algorithm.new(props, targets, columns, kind)
    if kind and not kinds:find(kind, 1, true) then
      plugin.fail("F0000", "%s is for a %s strategy, not a %s one", algorithm.name, kinds, kind)
    end
    return new(props, targets, columns)
  end
  return algorithm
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
  serving("standard", require "moonshard.plugins.algorithms.directory"),
  serving("complex", require "moonshard.plugins.algorithms.complex_inline"),
  serving("hint", require "moonshard.plugins.algorithms.hint_inline"),
}
