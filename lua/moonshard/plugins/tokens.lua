-- The built-in token generators and parameter rewriters.
return {
  require "moonshard.plugins.tokens.table_names",
  require "moonshard.plugins.tokens.row_types",
  require "moonshard.plugins.tokens.in_split",
  require "moonshard.plugins.tokens.array_split",
  require "moonshard.plugins.tokens.values_split",
  require "moonshard.plugins.tokens.added_columns",
  require "moonshard.plugins.tokens.generated_keys",
  require "moonshard.plugins.tokens.transaction_time",
  require "moonshard.plugins.tokens.object_lists",
  unpack((require "moonshard.plugins.tokens.object_names")),
}
