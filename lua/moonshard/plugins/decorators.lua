-- The built-in decorators.
return {
  (require "moonshard.plugins.decorators.sharding"),
}
