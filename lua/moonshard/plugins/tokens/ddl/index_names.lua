-- Gives the indexes of a sharded table a name of their own on each physical table.
local node_names = require "moonshard.plugins.tokens.ddl.node_names"

return {
  kind = "token_generator",
  name = "index_names",
  generate = function(ctx)
    node_names.replace(ctx, ctx.facts.index_names)
  end,
}
