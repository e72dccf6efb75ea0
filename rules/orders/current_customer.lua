-- A plugin that turns `current_customer()` into the value of `session.vars.customer`.
-- It runs before sharding, so the router takes that value as a key and the statement goes to the customer's database.

local function customer(call)
  return assert(call.vars.customer, "the session has no customer")
end

local function visit(ctx, node)
  local name = node.tag == "FuncCall" and not node.args and #node.funcname == 1 and node.funcname[1].sval
  if name == "current_customer" then return ctx:replace(node, ctx:hole(customer)) end
  for _, child in ipairs(node) do visit(ctx, child) end
end

return {
  kind = "decorator",
  name = "current_customer",
  decorate = function(ctx) visit(ctx, ctx.statement.root) end,
}
