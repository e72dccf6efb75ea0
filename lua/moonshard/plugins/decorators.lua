-- The built-in decorators.
return {
  (require "moonshard.plugins.decorators.mask"),
  (require "moonshard.plugins.decorators.encrypt"),
  (require "moonshard.plugins.decorators.sharding"),
}
