-- Keeps a statement's meaning where a decorator has put a subquery in a table's place. A subquery has no schema,
-- primary key or system columns, so `public.t.a` becomes `t.a`, GROUP BY gains columns, and `t.ctid` is refused.
local errors = require "moonshard.util.errors"
local functional_deps = require "moonshard.rewrite.functional_deps"
local query_properties = require "moonshard.sql.query_properties"

local derived_table = {}

local function check_uses(item)
  local name = item.node.relname
  if item.system_column then
    errors.refuse("%s is read through a subquery here, which lacks its system column %s", name, item.system_column)
  end
  -- The fields of a table's row keep their names under column aliases, and those of a subquery's row do not.
  if item.whole_row and item.node.alias and item.node.alias.colnames then
    errors.refuse("%s is read through a subquery here, so its whole row cannot be used with column aliases", name)
  end
end

local function drop_schemas(context)
  local statement = context.statement
  for _, reference in ipairs(statement.references) do
    if reference.fields[3] and context.derived[reference.item] then
      local written = statement:span(reference)
      context:replace({ first = written.first, last = written.last - 3 }, "")
    end
  end
end

local function cover_groups(context, query)
  local tokens = {}
  query_properties.find(context.statement, context.catalog)
  functional_deps.cover(context, query, tokens, function(item) return context.derived[item] == true end)
  for _, token in ipairs(tokens) do
    context:add(token.action, token, token.pieces)
  end
end

---@param context moonshard.Context whose decorator has run
function derived_table.mend(context)
  local is_covered = {}
  for _, item in ipairs(context.statement.tables) do
    if context.derived[item] then
      check_uses(item)
      if item.query.node.groupClause and not is_covered[item.query] then cover_groups(context, item.query) end
      is_covered[item.query] = true
    end
  end
  drop_schemas(context)
end

return derived_table
