-- Gives the constraints of a sharded table a name of their own on each physical table, in DDL and in ON CONFLICT.
local node_names = require "moonshard.plugins.tokens.ddl.node_names"

local function conflict_targets(view)
  local uses = {}
  for _, query in ipairs(view.queries or {}) do
    local infer = query.node.onConflictClause and query.node.onConflictClause.infer
    if infer and infer.conname then
      local target, token = query.target, view.token_at[infer.location] + 2
      local written = target.node
      uses[#uses + 1] = {
        name = infer.conname,
        span = { first = token, last = view:word(token + 1) == "uescape" and token + 2 or token },
        item = { index = target.index, table = target.table, schema = written.schemaname, name = written.relname },
      }
    end
  end
  return uses
end

return {
  kind = "token_generator",
  name = "constraint_names",
  generate = function(ctx)
    node_names.replace(ctx, ctx.facts.constraint_names or conflict_targets(ctx.statement))
  end,
}
