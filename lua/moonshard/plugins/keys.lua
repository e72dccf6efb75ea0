-- The built-in key generators.
return {
  (require "moonshard.plugins.keys.snowflake"),
  (require "moonshard.plugins.keys.uuid"),
}
