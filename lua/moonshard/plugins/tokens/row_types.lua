-- Writes a table's name that serves as a type, as in `NULL::t_order`, as a physical table of the unit's data source.
local labels = require "moonshard.sql.labels"
local plugin = require "moonshard.plugin"
local row_type = require "moonshard.sql.row_type"
local tree = require "moonshard.sql.tree"

local function with_brackets(view, target)
  local first, span = view.token_at[target.location], view:span(target.val)
  return { first = first, last = span.last + span.first - first }
end

-- A column that is named after the type must not take the physical table's name.
local function keep_label(ctx, type_name)
  for _, query in ipairs(ctx.statement.queries) do
    for _, output in ipairs(query.outputs) do
      if output.expression and not output.target.name and labels.cast_named_by(output.expression) == type_name then
        ctx:append(with_brackets(ctx.statement, output.target), " AS " .. ctx:quote_name(output.name))
        output.target.name = output.name
      end
    end
  end
end

---@param ctx moonshard.Context
local function generate(ctx)
  local view = ctx.statement
  tree.walk(view.root, function(node)
    local logical = node.tag == "TypeName" and node.location and row_type.table_of(ctx.rules, node)
    if not logical then return end
    local names = tree.names(node.names)
    if ctx.rules:encrypted_columns(names[#names - 1], names[#names]) then
      plugin.refuse("the row type of %s has its stored columns in place of the encrypted ones", logical.name)
    end
    if logical.kind == "sharded" then keep_label(ctx, node) end
    local token = view.token_at[node.location] + 2 * (#node.names - 1)
    local written = { first = token, last = view:word(token + 1) == "uescape" and token + 2 or token }
    ctx:replace(written, ctx:row_type(logical, written))
  end)
end

return { kind = "token_generator", name = "row_types", generate = generate }
