-- Makes a built-in algorithm, and feeds it keys written as text.
local canonical = require "moonshard.key.canonical"
local registry = require "moonshard.registry"

local support = {}

local plugins = {}
for _, plugin in ipairs(require "moonshard.plugins.algorithms") do plugins[plugin.name] = plugin end

function support.key(text, type_name)
  return text and assert(canonical.reader(type_name).text(text), text)
end

function support.new(name, props, targets)
  local instance = registry.instantiate(plugins[name], props, targets or {}, { "k" })
  return {
    instance = instance,
    exact = function(text, type_name) return (instance.exact(support.key(text, type_name), type_name)) end,
    range = function(low, high, type_name)
      return instance.range(support.key(low, type_name), support.key(high, type_name), type_name)
    end,
  }
end

-- The message of the bad_rules error that the call must raise.
function support.rejection(fn, ...)
  local ok, failure = pcall(fn, ...)
  assert(not ok, "the call succeeded")
  assert(failure.sqlstate == "F0000", failure)
  return failure.message
end

return support
