-- The built-in sharding algorithms.
return {
  (require "moonshard.plugins.algorithms.inline"),
  (require "moonshard.plugins.algorithms.mod"),
  (require "moonshard.plugins.algorithms.hash_mod"),
  (require "moonshard.plugins.algorithms.interval"),
}
