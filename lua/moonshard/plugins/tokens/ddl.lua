-- The built-in token generators for DDL.
return {
  (require "moonshard.plugins.tokens.ddl.table_names"),
  (require "moonshard.plugins.tokens.ddl.index_names"),
  (require "moonshard.plugins.tokens.ddl.constraint_names"),
  (require "moonshard.plugins.tokens.ddl.object_lists"),
}
