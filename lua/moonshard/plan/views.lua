-- Inlines views: puts a view's query in its place, in a pass ahead of all decorators.
--   SELECT * FROM live WHERE id = 2  ->  SELECT * FROM (SELECT ... FROM t WHERE n > 0) AS live WHERE id = 2
-- That text is planned like any other, so keys route, decorators apply, and the next pass inlines the views in it.
local Finder = require "moonshard.plan.views.finder"
local derived_table = require "moonshard.rewrite.derived_table"
local errors = require "moonshard.util.errors"
local items = require "moonshard.sql.items"
local protection = require "moonshard.topology.protection"
local query_text = require "moonshard.plan.views.query_text"
local quote = require "moonshard.sql.quote"
local template = require "moonshard.rewrite.template"
local writes = require "moonshard.plan.views.writes"

local views = {}

-- PostgreSQL reads a view's tables as its owner. A subquery reads them as the current role.
local function check_access(item, found)
  local name, access = item.node.relname, item.relation.view.access
  if access == "denied" then errors.raise("no_privilege", "permission denied for view %s", name) end
  if access == "partial" or access == "shared" and found.row_security then
    errors.refuse('view "%s" cannot be read with its owner\'s privileges and policies: grant SELECT on the whole view '
      .. "and on its tables, and set security_invoker on it if they have row security", name)
  end
end

local function check_use(context, item, found)
  local schema, name = item.node.schemaname, item.node.relname
  if item.sample then
    errors.refuse("TABLESAMPLE clause can only be applied to tables and materialized views")
  elseif context.rules:masked_columns(schema, name) or context.rules:encrypted_columns(schema, name)
    or found.is_decorated_by_name then
    errors.refuse('a rule or a decorator applies to view "%s", which %s: apply it to the view\'s tables instead', name,
      found.reason)
  end
  check_access(item, found)
end

local function cte_names(statement)
  local names = {}
  for _, query in ipairs(statement.queries) do
    for _, cte in ipairs(query.ctes) do names[cte.node.ctename] = true end
  end
  return names
end

local function inline(context, item, found)
  local sql = query_text.of(found.statement, context.rules, cte_names(context.statement))
  -- No condition is moved below an OFFSET, by the engine or by PostgreSQL.
  if item.relation.view.barrier then sql = ("SELECT * FROM (%s) AS barrier OFFSET 0"):format(sql) end
  local keyword = items.table_keyword(item)
  if keyword then context:replace(keyword, "SELECT * FROM") end
  context:replace(item.span, "(" .. sql .. ")" .. (item.node.alias and "" or " AS " .. quote.name(item.name) .. " "))
  context.derived[item] = true
end

---@param context moonshard.Context of a resolved query or write that no decorator has seen
---@return moonshard.RewritePlan? plan nil unless it names a view that must be inlined
function views.first_pass(context)
  local finder = Finder.new(context)
  for _, item in ipairs(context.statement.tables) do
    local found = finder:inlined(item)
    if found then
      context.author = "views"
      check_use(context, item, found)
      protection.note_indirect(context.rules, item.node.relname)
      if item == item.query.target then writes.redirect(context, item, found) else inline(context, item, found) end
    end
  end
  if not finder.views[1] then return nil end
  derived_table.mend(context)
  context:check_overlaps()
  return { kind = "rewrite", template = template.whole(context), next = 1, transforms = {}, views = finder.views }
end

return views
