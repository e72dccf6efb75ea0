-- How fast one process makes keys, against the snowflake format's ceiling of 4,096 ids a millisecond.
local fake_leases = require "spec.support.worker_ids"
local harness = require "spec.bench.harness"
local process = require "spec.support.process"
local registry = require "moonshard.registry"

local function case(name, module, props)
  local next_key = registry.instantiate(require(module), props).next
  fake_leases.with(next_key)
  return { name = name, run = function(count) for _ = 1, count do next_key() end end }
end

local folder = process.make_folder()
local nanoseconds = harness.compare("generated keys", {
  case("snowflake", "moonshard.plugins.keys.snowflake", { ["state-directory"] = folder }),
  case("UUID v4", "moonshard.plugins.keys.uuid", {}),
  case("UUID v7", "moonshard.plugins.keys.uuid", { version = 7 }),
}, { seconds = 0.25, rounds = 5 })
process.remove_folder(folder)
print(("  snowflake ids a millisecond: %.0f of 4096"):format(1e6 / nanoseconds.snowflake))
