-- Writes a whole statement for the first nodes of one data source, so that a server can analyse it without running it.
--   SELECT count(*) FROM t_order WHERE made < 'now'  ->  SELECT count(*) FROM t_order_0 WHERE made < 'now'
local Context = require "moonshard.rewrite.context"
local template = require "moonshard.rewrite.template"

local physical_text = {}

local function place_on(source, tables)
  local place = { source = source }
  for _, item in ipairs(tables) do
    local there = item.table.nodes_on[source]
    if not there then return nil end
    place[item.index] = there[1]
  end
  return place
end

---@param statement moonshard.Statement with its names resolved
---@param rules moonshard.Rules
---@param catalog moonshard.Catalog
---@return moonshard.Template? template nil unless some data source has a node of every table
---@return moonshard.Place? place to fill it in for
function physical_text.of(statement, rules, catalog)
  local place
  for _, source in ipairs(statement.tables[1] and statement.tables[1].table.sources or { rules.default_source }) do
    place = place or place_on(source, statement.tables)
  end
  if not place then return nil end
  local renamed = Context.new(statement, rules, catalog)
  for _, generator in ipairs { "table_names", "row_types", "constraint_names" } do renamed:use(generator) end
  return template.compose(renamed, { statement:whole() }), place
end

return physical_text
