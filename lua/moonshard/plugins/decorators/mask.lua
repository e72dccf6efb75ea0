-- Masks columns in results. A masked value may be tested and passed on, but nothing may be computed from it.
--   SELECT phone FROM t WHERE phone = $1   runs unchanged, and its result is masked
--   SELECT substr(phone, 4) FROM t         is refused
local lineage = require "moonshard.plugins.decorators.lineage"
local plugin = require "moonshard.plugin"

local function refuse(rule, use)
  plugin.refuse("%s would show the masked column %s.%s", use, rule.table, rule.name)
end

local function either(left, right)
  if left and right and left.mask ~= right.mask then refuse(right, "mixing two masks in a set operation") end
  return left or right
end

local function is_count(node)
  return node.funcname and #node.funcname == 1 and node.funcname[1].sval == "count"
end

local function is_row(node)
  return node.tag == "ColumnRef" and not node.column and node.item
end

-- Finds a masked column that the value is computed from. count(phone), phone IS NULL and OVER (ORDER BY phone)
-- only count or choose rows, so they are allowed.
local function source_of(traced, node)
  if is_count(node) or node.tag == "NullTest" or node.subLinkType == "EXISTS_SUBLINK" then return nil end
  ---@type any
  local found = node.column and traced:column(node.column) or is_row(node) and traced:row(node.item)
  found = found or node.query and traced:any_output(node.query)
  for _, child in ipairs(node) do
    local chooses_rows = child == node.over or child == node.subselect or child == node.agg_filter
    if not (found or chooses_rows) then found = source_of(traced, child) end
  end
  return found or nil
end

local function forbid(traced, nodes, use)
  for _, node in ipairs(nodes or {}) do
    local rule = source_of(traced, node)
    if rule then refuse(rule, use) end
  end
end

local function check_items(traced, list)
  for _, item in ipairs(list) do
    if item.kind == "function" then forbid(traced, { item.node }, "a function in FROM") end
    if item.kind == "join" then check_items(traced, { item.left, item.right }) end
  end
end

local function check_assignments(traced, query)
  local node = query.node
  for _, assignment in ipairs((node.onConflictClause or node).targetList or {}) do
    local own = traced:expression(assignment.val)
    if not own or own.name ~= assignment.name or own.table ~= query.target.table.name then
      forbid(traced, { assignment }, "storing it in another column")
    end
  end
  forbid(traced, node.mergeWhenClauses, "MERGE")
  local inserted = query.source and traced:any_output(query.source)
  if inserted then refuse(inserted, "inserting it") end
end

local function check(traced, query)
  local lost = traced:untraceable(query)
  if lost then refuse(lost, "a query whose columns are not all known") end
  for _, target in ipairs(query.node[query.target and "returningList" or "targetList"] or {}) do
    local value = target.val
    local is_star = value.fields and value.fields[#value.fields].tag == "A_Star"
    if not is_star and not traced:expression(value) then forbid(traced, { value }, "an expression") end
  end
  forbid(traced, query.node.valuesLists, "VALUES")
  check_items(traced, query.from)
  if query.target then check_assignments(traced, query) end
end

---@param ctx moonshard.PluginContext
local function decorate(ctx)
  local statement, rules_of = ctx.statement, {}
  for _, item in ipairs(statement.tables) do
    rules_of[item] = ctx:masked_columns(item.node.schemaname, item.node.relname)
  end
  if not next(rules_of) then return end
  local traced = lineage.new(function(column)
    return rules_of[column.item] and rules_of[column.item].named[column.stored]
  end, either)
  for _, reference in ipairs(statement.references) do
    local rule = traced:doubtful(statement, reference)
    if rule then refuse(rule, "a name that may mean another column too") end
  end
  for _, query in ipairs(statement.queries) do
    if not (query.sublink and query.sublink.subLinkType == "EXISTS_SUBLINK") then check(traced, query) end
  end
  for position = 1, #statement.query.outputs do
    local rule = traced:output(statement.query, position)
    if rule then ctx:transform(position, rule.mask.mask) end
  end
end

local function named_in(node, masked)
  local found = node.tag == "ColumnRef" and masked.named[node.fields[#node.fields].sval]
  for _, child in ipairs(node) do
    found = found or named_in(child, masked)
  end
  return found
end

local function check_columns(node, masked)
  local computed = node.contype == "CONSTR_GENERATED" and node.raw_expr
    or node.subtype == "AT_AlterColumnType" and not masked.named[node.name] and node.def
  local rule = computed and named_in(computed, masked)
  if rule then refuse(rule, "computing another column from it") end
  for _, child in ipairs(node) do
    check_columns(child, masked)
  end
end

-- A copy or a new name would hold the clear values where no rule covers them. A view is masked when it is read.
---@param ctx moonshard.PluginContext
local function decorate_definition(ctx)
  local root = ctx.statement.root
  for _, relation in ipairs(ctx:relations_named()) do
    local masked = ctx:masked_columns(relation.schemaname, relation.relname)
    if masked and (root.query and not root.view or root.intoClause) then refuse(masked[1], "a copy") end
    if masked and root.actions then refuse(masked[1], "a rule") end
    if masked and relation == root.relation then
      local renamed = root.renameType == "OBJECT_TABLE" and masked[1]
        or root.renameType == "OBJECT_COLUMN" and masked.named[root.subname]
      if renamed then refuse(renamed, "RENAME") end
      check_columns(root, masked)
    end
  end
end

return {
  kind = "decorator",
  name = "mask",
  before = { "encrypt", "sharding" },
  decorate = decorate,
  decorate_definition = decorate_definition,
}
