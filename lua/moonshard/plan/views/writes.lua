-- Turns a write through a simple view into a write to its table. The view's condition limits the rows that it finds:
--   DELETE FROM live WHERE id = 2  ->  DELETE FROM t AS live WHERE (id = 2) AND (live.n > 0)
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local query_text = require "moonshard.plan.views.query_text"
local quote = require "moonshard.sql.quote"
local restriction = require "moonshard.rewrite.restriction"
local tree = require "moonshard.sql.tree"

local writes = {}

local OTHER_CLAUSES = { "distinctClause", "groupClause", "havingClause", "limitCount", "limitOffset", "withClause",
  "lockingClause", "sortClause" }

-- The table of a view that only picks some of its rows and columns.
---@param statement moonshard.Statement the view's query
---@return moonshard.Item?
local function base_table(statement)
  local query = assert(statement.query)
  local base = query.from[1]
  if query.kind ~= "select" or statement.queries[2] or query.from[2] or not (base and base.relation) then return nil end
  if base.sample or base.whole_row or base.system_column then return nil end
  if any(OTHER_CLAUSES, function(clause) return query.node[clause] end) then return nil end
  for _, output in ipairs(query.outputs) do
    if not (output.from and output.from.stored == output.name) then return nil end
  end
  return base
end

local function is_permitted(query, view)
  local conflict = query.node.onConflictClause
  return view.writes:find(query.kind, 1, true) and (not (conflict and conflict.targetList) or view.writes:find "update")
end

local function says_default(assignment)
  return (tree.assigned(assignment) or assignment).tag == "SetToDefault"
end

-- Whether the statement would come to use a column of the table that the view leaves out, or has in another position.
local function sees_difference(item, base)
  local shown, hidden, differs = item.relation, {}, false
  for i, column in ipairs(base.relation.columns) do
    hidden[column.name] = not shown.column_named[column.name]
    differs = differs or column.name ~= (shown.columns[i] or {}).name
  end
  if not differs then return false end
  local write = item.query.node
  if any(write.returningList or {}, function(target) return tree.is_star(target.val) end) then return true end
  return item.query.kind == "insert" and write.selectStmt and not write.cols or tree.find(write, function(node)
    if node.tag == "ResTarget" or node.tag == "IndexElem" then return hidden[node.name] end
    if node.tag ~= "ColumnRef" then return false end
    local is_other_table = node.fields[2] and node.item and node.item ~= item and node.item.kind ~= "excluded"
    local is_qualified_star = node.fields[2] and tree.is_star(node)
    return not is_other_table and (is_qualified_star or hidden[node.fields[#node.fields].sval or ""])
  end) ~= nil
end

---@param context moonshard.Context
---@param item moonshard.Item the target of a write
---@param found moonshard.InlinedView
function writes.redirect(context, item, found)
  local query, view, base = item.query, assert(item.relation.view), base_table(found.statement)
  local function refuse(why)
    errors.refuse('cannot write through view "%s", which %s, %s: write to the table itself', item.node.relname,
      found.reason, why)
  end
  if not base then return refuse "since it is more than a choice of one table's rows and columns" end
  if query.kind == "merge" then refuse "with MERGE" end
  if item.whole_row then refuse "and use its whole row" end
  if view.barrier or not is_permitted(query, view) then
    refuse "since it has options, triggers, rules or defaults, or a privilege is missing"
  end
  if sees_difference(item, base) then refuse "without naming its own columns one by one" end
  local alias, conflict = quote.name(item.name), query.node.onConflictClause
  local condition, arbiter = query_text.condition(found.statement, alias), conflict and conflict.infer
  if condition and conflict and conflict.targetList then
    refuse "with DO UPDATE, since releases of PostgreSQL differ on a row that its WHERE hides"
  end
  if any((conflict or query.node).targetList or {}, says_default) then
    refuse "with SET ... = DEFAULT, which there means the view's default and not the table's"
  end
  if arbiter and arbiter.conname then
    errors.raise("undefined_object", 'constraint "%s" for table "%s" does not exist', arbiter.conname,
      item.node.relname)
  end
  context:replace(item.span, found.statement:text_of(base.span) .. (item.node.alias and " " or " AS " .. alias .. " "))
  context.derived[item] = true
  if condition and query.kind ~= "insert" then restriction.add(context, item, { condition }) end
end

return writes
