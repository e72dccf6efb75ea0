-- Collects a DDL plan: the tables and names in the statement, and the nodes where it runs.
local any = require("moonshard.util.collections").any
local ddl_spans = require "moonshard.sql.ddl_spans"
local sequences = require "moonshard.plan.analysis.sequences"

---A table that a DDL statement names, or whose index it names.
---@class moonshard.DdlItem
---@field index integer its node's key in a place
---@field schema? string
---@field name string
---@field table moonshard.Table
---@field exists fun(node: moonshard.DataNode): boolean

---A name in the text that differs from node to node.
---@class moonshard.NameUse
---@field span moonshard.Span without the schema
---@field item moonshard.DdlItem
---@field name? string of an index or constraint; nil for the table's own
---@field is_new? boolean

---@class moonshard.ListEntry
---@field whole moonshard.Span the entry, with its ONLY, schema and columns
---@field use moonshard.NameUse

---@class moonshard.Draft
---@field context moonshard.Context
---@field statement moonshard.Statement
---@field rules moonshard.Rules
---@field catalog moonshard.Catalog
---@field facts table
---@field places moonshard.Place[]
---@field transactional boolean
---@field writes boolean
---@field changes_catalog boolean
---@field items moonshard.DdlItem[] every table that it names
local Draft = {}
Draft.__index = Draft

---@param context moonshard.Context
---@return moonshard.Draft
function Draft.new(context)
  local facts = context.facts
  facts.table_names, facts.index_names, facts.constraint_names = {}, {}, {}
  return setmetatable({
    context = context, statement = context.statement, rules = context.rules, catalog = context.catalog, facts = facts,
    places = {}, transactional = true, writes = true, changes_catalog = true, items = {},
  }, Draft)
end

---@param schema string|nil
---@param name string
---@return moonshard.DdlItem
function Draft:item(schema, name)
  local logical, live = self.rules:table(schema, name), self.catalog --[[@as moonshard.LiveCatalog]]
  -- GRANT USAGE ON SEQUENCE note_id_seq must reach the source of the single table `note`.
  local owner = logical.implicit and sequences.owner(self, schema, name)
  if owner and owner.table.kind == "single" then logical = self.rules.unlisted(owner.table.sources[1], name) end
  local later = logical.dynamic and live.dynamic_nodes and live:dynamic_nodes(schema, logical)
  local function exists(node)
    if later and node.dynamic then return later[node] == true end
    return not node.absent
  end
  local index = #self.items + 1
  self.items[index] = { index = index, schema = schema, name = name, table = logical, exists = exists }
  return self.items[index]
end

---@param range_var moonshard.Node
---@return moonshard.NameUse
function Draft:table_use(range_var)
  local span = ddl_spans.bare_name(self.statement, range_var)
  return { span = span, item = self:item(range_var.schemaname, range_var.relname) }
end

---For an unknown index, the statement goes to the default source unchanged, and PostgreSQL reports the error.
---@param schema string|nil
---@param name string
---@param span moonshard.Span
---@return moonshard.NameUse
function Draft:index_use(schema, name, span)
  local owner = self.catalog:index(schema, name)
  local item = self:item(schema, owner or name)
  if not owner then item.table = self.rules:table("pg_catalog", name) end
  return { span = span, item = item, name = name }
end

---Has the name of a table or an index rewritten for each node.
---@param use moonshard.NameUse
---@return moonshard.DdlItem
function Draft:rewrite(use)
  table.insert(use.name and self.facts.index_names or self.facts.table_names, use)
  return use.item
end

---@param item moonshard.DdlItem
---@param token integer
---@param name string
---@param is_new? boolean
function Draft:index_name(item, token, name, is_new)
  self:rewrite { span = ddl_spans.part(self.statement, token), item = item, name = name, is_new = is_new }
end

---@param item moonshard.DdlItem
---@param token integer
---@param name string
---@param is_new? boolean
function Draft:constraint_name(item, token, name, is_new)
  local use = { span = ddl_spans.part(self.statement, token), item = item, name = name, is_new = is_new }
  table.insert(self.facts.constraint_names, use)
end

---Runs the statement once for each node of a table.
---@param use moonshard.NameUse
---@return moonshard.DdlItem
function Draft:on_nodes(use)
  local count = 0
  for _, node in ipairs(use.item.table.nodes) do
    if use.item.exists(node) then
      count = count + 1
      self.places[count] = { source = node.source, [use.item.index] = node }
    end
  end
  return self:rewrite(use)
end

---@param range_var moonshard.Node
---@return moonshard.DdlItem
function Draft:on_table(range_var)
  return self:on_nodes(self:table_use(range_var))
end

function Draft:on_every_source()
  for i, source in ipairs(self.rules.sources) do self.places[i] = { source = source.name } end
end

---Runs a statement that lists objects. With several, each source gets one statement with all of its own,
---because PostgreSQL drops or truncates tables that refer to each other only together.
---@param entries moonshard.ListEntry[]
function Draft:on_list(entries)
  if not entries[2] then
    self:on_nodes(entries[1].use)
    return
  end
  self.facts.object_list = entries
  for _, source in ipairs(self.rules.sources) do
    local has_any = any(entries, function(entry) return entry.use.item.table.nodes_on[source.name] end)
    if has_any then table.insert(self.places, { source = source.name }) end
  end
end

---@param range_vars moonshard.Node[]
function Draft:on_tables(range_vars)
  local entries = {}
  for i, range_var in ipairs(range_vars) do
    entries[i] = { whole = ddl_spans.relation(self.statement, range_var), use = self:table_use(range_var) }
  end
  self:on_list(entries)
end

return Draft
