-- Shows an encrypted column in the catalog as it was declared: one column, with its logical name and its own length.
--   FROM pg_attribute a  ->  FROM (SELECT attrelid, CASE WHEN (it is card_cipher) THEN 'card' ELSE attname END, ...
--                                  FROM pg_attribute WHERE NOT (it is card_lookup)) a
-- A query with a source hint sees the stored columns.
local catalog_listing = require "moonshard.plan.catalog_listing"
local collections = require "moonshard.util.collections"
local items = require "moonshard.sql.items"
local quote = require "moonshard.sql.quote"
local tree = require "moonshard.sql.tree"

local catalog_columns = {}

-- The cipher column of a varchar(n) is a varchar(10000000 + n). `declared` gives the values that a varchar(n) has.
local CATALOGS = {
  ["pg_catalog.pg_attribute"] = {
    name = "attname", name_type = "pg_catalog.name", in_schema = " AND nspname = ",
    of_table = "attrelid IN (SELECT c.oid FROM pg_catalog.pg_class c, pg_catalog.pg_namespace n "
      .. "WHERE n.oid = relnamespace AND relname = %s)",
    declared = { atttypmod = "atttypmod % 10000000" },
  },
  ["information_schema.columns"] = {
    name = "column_name", name_type = "information_schema.sql_identifier", in_schema = " AND table_schema = ",
    of_table = "table_name = %s",
    declared = {
      character_maximum_length = "(character_maximum_length % 10000000)::information_schema.cardinal_number",
      character_octet_length = "coalesce(character_octet_length / character_maximum_length "
        .. "* (character_maximum_length % 10000000), character_octet_length)::information_schema.cardinal_number",
    },
  },
}
local KEY_LISTS = collections.word_set "indkey conkey confkey"

local function is_key_list(node)
  return node.tag == "ColumnRef" and KEY_LISTS[node.fields[#node.fields].sval]
end

-- A plain column may have the logical name already. Otherwise the cipher column stands for the logical one.
local function shown_column(rule)
  return rule.plain and rule.plain.column == rule.name and rule.plain or rule.cipher
end

---@return string[] renames a WHEN clause for each encrypted column
---@return string[] shown a test for each stored column that stands for a logical one
---@return string[] hidden a test for each other stored column
local function tests_of(rules, catalog)
  local renames, shown, hidden = {}, {}, {}
  for _, key in ipairs(collections.sorted_keys(rules.encrypted)) do
    local list = rules.encrypted[key] --[[@as table]]
    local schema = list.schema and catalog.in_schema .. quote.string(list.schema) or ""
    local of_table = catalog.of_table:format(quote.string(list.table) .. schema)
    for _, rule in ipairs(list) do
      for _, stored in ipairs(rule.stored) do
        local test = ("%s = %s AND %s"):format(catalog.name, quote.string(stored.column), of_table)
        table.insert(stored == shown_column(rule) and shown or hidden, test)
      end
      renames[#renames + 1] = ("WHEN %s THEN %s::%s"):format(shown[#shown], quote.string(rule.name), catalog.name_type)
    end
  end
  return renames, shown, hidden
end

local function subquery(context, item, name)
  local catalog = CATALOGS[name]
  local renames, shown, hidden = tests_of(context.rules, catalog)
  local outputs = collections.map(item.relation.columns, function(column)
    local own, declared = quote.name(column.name), catalog.declared[column.name]
    local cases = column.name == catalog.name and table.concat(renames, " ")
      or declared and ("WHEN %s THEN %s"):format(table.concat(shown, " OR "), declared)
    return cases and ("CASE %s ELSE %s END AS %s"):format(cases, own, own) or own
  end)
  -- A unique key may be on an assisted column. A query of keys would lose that key if the column were hidden.
  if tree.find(context.statement.root, is_key_list) then hidden = {} end
  return ("(SELECT %s FROM %s WHERE NOT (%s))"):format(table.concat(outputs, ", "), name,
    hidden[1] and table.concat(hidden, " OR ") or "false")
end

---@param context moonshard.Context
---@param item moonshard.Item a catalog
---@param hole table gives the SQL that takes its place
function catalog_columns.replace(context, item, hole)
  local keyword = items.table_keyword(item)
  if keyword and not context.restrictions[item.query] then context:replace(keyword, "SELECT * FROM") end
  context:add("replace", item.span, { hole, item.node.alias and " " or " AS " .. quote.name(item.name) .. " " })
  context.derived[item] = true
end

---@param context moonshard.Context of a read
function catalog_columns.rewrite(context)
  if not next(context.rules.encrypted) then return end
  for _, item in ipairs(context.statement.tables) do
    local name = catalog_listing.name_of(item)
    -- A subquery has no system columns, and cannot be sampled.
    if CATALOGS[name] and item.relation and not (item.system_column or item.sample) then
      local function if_hinted(call) return call.hint and call.hint.source and { name } or nil end
      local hole = { as = "sql", otherwise = { subquery(context, item, name) }, fill = if_hinted }
      catalog_columns.replace(context, item, hole)
    end
  end
end

return catalog_columns
