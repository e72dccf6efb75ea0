-- Plans views, materialized views and CREATE TABLE AS whose query one data source cannot run.
-- The default source has a shell for each table, so PostgreSQL can still check the query and record its dependencies.
-- A table or a materialized view is made WITH NO DATA, and session/materialize.lua then fills it.
local Finder = require "moonshard.plan.views.finder"
local ddl_spans = require "moonshard.sql.ddl_spans"
local errors = require "moonshard.util.errors"
local items = require "moonshard.sql.items"
local passes = require "moonshard.rewrite.passes"
local query_text = require "moonshard.plan.views.query_text"
local quote = require "moonshard.sql.quote"
local resolve = require "moonshard.sql.resolve"

local from_query = {}

---What is left to do around the DDL itself.
---@class moonshard.FromQuery
---@field action "view"|"table"|"materialized_view"|"refresh"
---@field source string
---@field schema? string
---@field name string
---@field tables moonshard.Node[] those in the query that need a shell
---@field query? string
---@field head? string the statement up to AS
---@field no_data? boolean
---@field if_not_exists? boolean
---@field hides_own_table? boolean the query names a table that the new one would hide in the search path

local HAS_SHELL = { r = true, p = true }

local function new_job(draft, action, range_var)
  local job = { action = action, schema = range_var.schemaname, name = range_var.relname, tables = {} }
  job.source, draft.facts.from_query = draft.places[1].source, job
  return job
end

local function add_shells(job, statement)
  for _, item in ipairs(statement.tables) do
    if item.table.kind == "sharded" or not item.table.nodes_on[job.source] then
      if item.relation and not HAS_SHELL[item.relation.kind] then
        errors.refuse('"%s" belongs on data source "%s", but "%s" is on "%s", and is no table', job.name, job.source,
          item.node.relname, item.table.sources[1])
      end
      table.insert(job.tables, item.node)
    end
  end
end

-- The database has no column `card`, so the view reads (SELECT id, card_cipher AS card FROM t) AS t.
local function show_encrypted_columns(context, item)
  local schema, name = item.node.schemaname, item.node.relname
  local encrypted, list = context.rules:encrypted_columns(schema, name), {}
  if not (encrypted and item.relation) or query_text.is_renamed(item, context.rules) then return end
  if item.sample then errors.refuse('a view cannot sample the encrypted table "%s"', name) end
  for i, column in ipairs(assert(passes.catalog(context, 1):get(schema, name)).columns) do
    local rule = encrypted.named[column.name]
    list[i] = (rule and quote.name(rule.stored[1].column) .. " AS " or "") .. quote.name(column.name)
  end
  local keyword = items.table_keyword(item)
  if keyword then context:replace(keyword, "SELECT * FROM") end
  context:prepend(item.span, ("(SELECT %s FROM "):format(table.concat(list, ", ")))
  context:append(item.span, item.node.alias and ")" or ") AS " .. quote.name(name) .. " ")
end

---@param draft moonshard.Draft with the view's place
---@param node moonshard.Node a CREATE VIEW
---@return boolean planned false if its data source has no shells
function from_query.view(draft, node)
  local statement = resolve.embedded(draft.statement, node.query, draft.rules, draft.catalog)
  for _, item in ipairs(statement.tables) do show_encrypted_columns(draft.context, item) end
  if draft.places[1].source ~= draft.rules.default_source then return false end
  add_shells(new_job(draft, "view", node.view), statement)
  return true
end

local function text_between(statement, first, last)
  return first <= last and statement:text_of { first = first, last = last } or ""
end

local function split_create(context, node, job)
  local statement, whole = context.statement, context.statement:whole()
  local name = statement.token_at[node.into.rel.location]
  local as, last = ddl_spans.bare_name(statement, node.into.rel).last, whole.last
  repeat as = math.max(as, statement.partner[as] or as) + 1 until statement:word(as) == "as"
  if node.into.skipData then
    last = last - 3
  elseif statement:word(last) == "data" and statement:word(last - 1) == "with" then
    last = last - 2
    context:replace({ first = whole.last, last = whole.last }, "NO DATA")
  else
    context:append(whole, " WITH NO DATA")
  end
  -- It must not fill a table that someone else has just made.
  if node.if_not_exists then context:replace({ first = name - 3, last = name - 1 }, "") end
  job.head, job.query = text_between(statement, whole.first, as), text_between(statement, as + 1, last)
  job.no_data, job.if_not_exists = node.into.skipData, node.if_not_exists
end

-- SELECT a INTO t FROM u  ->  CREATE TABLE t AS SELECT a FROM u WITH NO DATA
local function split_select_into(context, node, job)
  local statement, whole, target = context.statement, context.statement:whole(), node.intoClause.rel
  local into = { first = statement.token_at[target.location], last = ddl_spans.bare_name(statement, target).last }
  repeat into.first = into.first - 1 until statement:word(into.first) == "into"
  local kind = target.relpersistence == "u" and "UNLOGGED TABLE" or "TABLE"
  context:prepend(whole, ("CREATE %s %s AS "):format(kind, quote.qualified(job.schema, job.name)))
  context:replace(into, "")
  context:append(whole, " WITH NO DATA")
  job.query = text_between(statement, whole.first, into.first - 1) .. " "
    .. text_between(statement, into.last + 1, whole.last)
end

---@param draft moonshard.Draft with the new relation's place
---@param node moonshard.Node a CREATE TABLE AS, CREATE MATERIALIZED VIEW or SELECT INTO
---@return boolean planned false if its data source can run the query by itself, or has no shells
function from_query.copy(draft, node)
  local context, source = draft.context, draft.places[1].source
  if source ~= draft.rules.default_source then return false end
  local statement = resolve.embedded(draft.statement, node.query or node, draft.rules, draft.catalog)
  local finder, obstacle = Finder.new(context), nil
  for _, item in ipairs(statement.tables) do obstacle = obstacle or finder:obstacle(item, source) end
  if not obstacle then return false end
  local action = node.objtype == "OBJECT_MATVIEW" and "materialized_view" or "table"
  local job = new_job(draft, action, (node.into or node.intoClause).rel)
  add_shells(job, statement)
  for _, item in ipairs(statement.tables) do
    if item == item.query.target then
      errors.refuse('the query for "%s" %s, and so cannot write: create the table first, and fill it with INSERT',
        job.name, obstacle)
    end
    job.hides_own_table = job.hides_own_table or item.node.relname == job.name and not item.node.schemaname
  end
  (node.into and split_create or split_select_into)(context, node, job)
  return true
end

---LOCK of a view also locks its tables, and would reach only their shells.
---@param draft moonshard.Draft
---@param node moonshard.Node
function from_query.check_lock(draft, node)
  local live = draft.catalog --[[@as moonshard.LiveCatalog]]
  local transaction = live.dispatcher and live.dispatcher.transaction
  -- A query could wait for a lock, or take the snapshot that an earlier LOCK has put off. What is cached must do then.
  local catalog = transaction and (node.nowait or transaction.before_query) and live.store or draft.catalog
  local finder = Finder.new { rules = draft.rules, catalog = catalog }
  for _, item in ipairs(draft.items) do
    local relation = item.table.kind == "single" and catalog:get(item.schema, item.name) or nil
    local named = { schemaname = item.schema, relname = item.name }
    local view = finder:inlined { node = named, table = item.table, relation = relation }
    if view then errors.refuse('cannot lock view "%s", which %s: lock its tables', item.name, view.reason) end
  end
end

---@param draft moonshard.Draft with the materialized view's place
---@param node moonshard.Node a REFRESH
function from_query.refresh(draft, node)
  new_job(draft, "refresh", node.relation).no_data = node.skipData
end

return from_query
