-- ADD COLUMN evaluates a stable default once, for all the rows that the table has. Each node would get another
-- now(), so one server evaluates it first:
--   ADD made timestamptz DEFAULT now()
--   ADD made timestamptz DEFAULT '2024-03-31T08:00:00+00:00'::timestamptz, ALTER COLUMN made SET DEFAULT now()
local map = require("moonshard.util.collections").map
local quote = require "moonshard.sql.quote"
local row_type = require "moonshard.sql.row_type"
local tree = require "moonshard.sql.tree"

local add_column = {}

---A new column of a table with several nodes. It has `default`, `type_name` or `numbered`.
---@class moonshard.Filling
---@field table moonshard.Table
---@field column string
---@field default? string SQL
---@field type_name? string it may be a domain, with a default of its own
---@field numbered? moonshard.DdlItem its table, if it is a serial or identity column
---@field unless_in? string with IF NOT EXISTS: the quoted name of the table's first node

---A column as `columns.check_added` leaves it in `facts.added_columns`.
---@class moonshard.AddedColumn
---@field subject moonshard.DdlItem
---@field definition moonshard.Node
---@field stable_default? moonshard.Node
---@field has_default boolean
---@field is_serial? boolean it is a serial or identity column

local function command_of(statement, definition)
  for _, command in ipairs(statement.root.cmds) do
    if command.def == definition then
      local rest = { first = statement.token_at[definition.location], last = statement:whole().last }
      return command, statement:split(rest)[1]
    end
  end
end

local function rewrite(context, filling, default, command_span)
  local span = context.statement:span(default)
  filling.default = context.statement:text_of(span)
  local restoring = (", ALTER COLUMN %s SET DEFAULT %s"):format(quote.name(filling.column), filling.default)
  context:replace(span, { as = "sql", otherwise = { span }, fill = function(call)
    return call.state[filling] and { call.state[filling] }
  end })
  context:append(command_span, { as = "sql", otherwise = {}, fill = function(call)
    return call.state[filling] and { restoring }
  end })
end

---The executor puts each value in the call, as SQL under its filling. Without one, the text stays as typed.
---@param context moonshard.Context
---@return moonshard.Filling[]?
function add_column.plan(context)
  local list = {}
  for _, added in ipairs(context.facts.added_columns or {}) do
    local subject, definition = added.subject, added.definition
    local command, span = command_of(context.statement, definition)
    local filling, first = { table = subject.table, column = definition.colname }, subject.table.nodes[1].table
    filling.unless_in = command.missing_ok and quote.qualified(subject.schema, first)
    if added.is_serial then
      filling.numbered = subject
    elseif added.stable_default then
      rewrite(context, filling, added.stable_default, span)
    elseif not (added.has_default or definition.typeName.arrayBounds or row_type.is_built_in(definition.typeName)) then
      filling.type_name = table.concat(map(tree.names(definition.typeName.names), quote.name), ".")
    end
    list[#list + 1] = (filling.default or filling.type_name or filling.numbered) and filling or nil
  end
  return list[1] and list
end

return add_column
