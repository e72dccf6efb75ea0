-- Refuses the statements that would get around !ENCRYPT and !MASK without naming a column that those rules know.
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local protection = require "moonshard.topology.protection"
local suggest = require "moonshard.util.suggest"
local tree = require "moonshard.sql.tree"

local protected_columns = {}

-- The catalogs that show values, with the columns that hold them: ANALYZE's samples, and the literals in the text of
-- other statements.
local SAMPLES = {
  pg_stats = { "most_common_vals", "histogram_bounds", "most_common_elems", "range_bounds_histogram" },
  pg_stats_ext = { "most_common_vals" },
  pg_stats_ext_exprs = { "most_common_vals", "histogram_bounds", "most_common_elems" },
  pg_statistic = { "stavalues1", "stavalues2", "stavalues3", "stavalues4", "stavalues5" },
  pg_statistic_ext_data = { "stxdmcv", "stxdexpr" },
  pg_stat_activity = { "query" },
  pg_prepared_statements = { "statement" },
  pg_cursors = { "statement" },
}

-- The functions behind those that show statements.
local SHOWS_STATEMENTS = {
  pg_stat_get_activity = true, pg_stat_get_backend_activity = true, pg_prepared_statement = true, pg_cursor = true,
}

---@param name string of a catalog or a built-in function
---@return boolean
function protected_columns.shows_values(name)
  return SAMPLES[name] ~= nil or SHOWS_STATEMENTS[name] ~= nil
end

local function samples_in(relation)
  return (relation.schemaname or "pg_catalog") == "pg_catalog" and SAMPLES[relation.relname] or nil
end

local function check_samples(item)
  for _, name in ipairs(samples_in(item.node) or {}) do
    for _, column in ipairs(item.columns) do
      if column.stored == name and column.used then
        errors.refuse("%s.%s would show values of masked or encrypted columns: select its other columns by name",
          item.node.relname, name)
      end
    end
  end
end

-- PostgreSQL 18 has `RETURNING old.*` and `to_jsonb(new)`. The resolver knows neither name, so no decorator sees them.
local function check_old_and_new(query, rules)
  local target = query.target
  local masked = rules:masked_columns(target.node.schemaname, target.node.relname)
  local encrypted = rules:encrypted_columns(target.node.schemaname, target.node.relname)
  if not (masked or encrypted) then return end
  tree.walk(query.node.returningList, function(node)
    local path = node.tag == "ColumnRef" and not (node.column or node.item or node.output) and tree.names(node.fields)
    if not path or path[1] ~= "old" and path[1] ~= "new" then return end
    local name = path[2]
    local is_ordinary = target.relation and target.relation.column_named[name]
      and not (masked and masked.named[name]) and not (encrypted and encrypted.named[name])
    if not is_ordinary then
      errors.refuse("RETURNING %s would show masked or encrypted columns of %s as they are stored: "
        .. "name those columns without %s", table.concat(path, "."), target.node.relname, path[1])
    end
  end)
end

---@param tag string "!ENCRYPT" or "!MASK"
---@param rule { table: string, name: string }
---@param relation moonshard.Relation
---@return string
function protected_columns.no_such_column(tag, rule, relation)
  local names = {}
  for i, column in ipairs(relation.columns) do names[i] = column.name end
  return ('%s names the column "%s", which %s does not have: correct the rules, or add the column%s'):format(tag,
    rule.name, rule.table, suggest.advice(rule.name, names))
end

-- A sharded table may just not be created yet. A name with capitals has two spellings, and either may exist.
local function has_no_table(context, all, folded)
  for _, list in pairs(all) do
    if list.table:lower() == folded then
      local is_placed = not context.rules:table(list.schema, list.table).implicit
      if is_placed or context.catalog:get(list.schema, list.table) ~= false then return false end
    end
  end
  return true
end

-- A rule for the misspelt table "acount" leaves account.card unprotected, just as one for the column "crad" does.
local function check_table_name(context, item, tag, all)
  for _, list in pairs(all) do
    local name = item.node.relname
    local is_alike = list.table ~= name and item.relation.column_named[list[1].name]
      and suggest.among(list.table, { name })
    if is_alike and has_no_table(context, all, list.table:lower()) then
      errors.refuse('%s names the table "%s", which does not exist: correct the rules, or create it; '
        .. 'did you mean "%s"?', tag, list.table, name)
    end
  end
end

local function check_rule(context, item, tag, list, all)
  if not list then return check_table_name(context, item, tag, all) end
  for _, rule in ipairs(list) do
    if not item.relation.column_named[rule.name] then
      errors.refuse("%s", protected_columns.no_such_column(tag, rule, item.relation))
    end
  end
end

-- With a misspelt name in the rules, a write would store the real column in clear, and a read would show it.
local function check_names(context, item)
  local rules, schema, name, query = context.rules, item.node.schemaname, item.node.relname, item.query
  local is_target = item == query.target
  if is_target and query.kind ~= "delete" then
    check_rule(context, item, "!ENCRYPT", rules:encrypted_columns(schema, name), rules.encrypted)
  end
  if not is_target or query.node.returningList then
    check_rule(context, item, "!MASK", rules:masked_columns(schema, name), rules.masked)
  end
end

-- A partition or an inheriting table shows its parent's rows under a name with no rule, and a parent its children's.
local function check_relatives(context, item)
  local rules, schema, name = context.rules, item.node.schemaname, item.node.relname
  for _, relative in ipairs(item.relation.relatives or {}) do
    local owner = physical.owner(rules, relative.schema, relative.name)
    for _, columns_of in ipairs { rules.masked_columns, rules.encrypted_columns } do
      local own = columns_of(rules, schema, name)
      for _, rule in ipairs(columns_of(rules, relative.schema, owner and owner.name or relative.name) or {}) do
        if item.relation.column_named[rule.cipher and rule.cipher.column or rule.name]
          and not (own and own.named[rule.name]) then
          errors.refuse("%s shares rows with %s, whose column %s is masked or encrypted: use that name, or give %s "
            .. "the same rule", name, rule.table, rule.name, name)
        end
      end
    end
  end
end

---@param context moonshard.Context of a query or a write, resolved with its logical columns
function protected_columns.check_query(context)
  local statement, rules = context.statement, context.rules
  if not protection.applies(rules) then return end
  for _, item in ipairs(statement.tables) do
    check_samples(item)
    if item.relation then
      check_names(context, item)
      check_relatives(context, item)
    end
  end
  for _, query in ipairs(statement.queries) do
    if query.target and query.node.returningList then check_old_and_new(query, rules) end
  end
end

---@param context moonshard.Context of DDL
function protected_columns.check_definition(context)
  local rules, root = context.rules, context.statement.root
  local copies = (root.query or root.intoClause or root.actions) and protection.applies(rules)
  for _, relation in ipairs(copies and context:relations_named() or {}) do
    if samples_in(relation) then
      errors.refuse("a view or a copy of %s would show values of masked or encrypted columns", relation.relname)
    end
  end
end

return protected_columns
