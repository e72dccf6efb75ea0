-- Writes the SQL with which exec/target_rows.lua has UPDATE, DELETE and FOR UPDATE find their rows at one moment.
-- For `UPDATE t SET done = true WHERE batch = 7`:
--
--   missed:      SELECT count(*) FROM t WHERE (batch = 7) AND <another transaction has written the row lately>
--   identities:  SELECT array_agg(ROW(id)::text), txid_current_snapshot() FROM t WHERE (batch = 7)
--   restricted:  UPDATE t SET done = true WHERE (batch = 7) AND ROW(id)::text = ANY ($1)
local add = require("moonshard.util.collections").add
local layout = require "moonshard.sql.layout"
local query_parts = require "moonshard.sql.query_parts"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local target_rows = {}

---@class moonshard.TargetRows
---@field item { table: moonshard.Table, index: integer, schema: string } the table whose rows are changed or locked
---@field missed moonshard.Template for FOR UPDATE it counts all the rows that match, since a lock leaves no mark
---@field identities moonshard.Template
---@field restricted moonshard.Template
---@field horizon moonshard.Hole in `missed`: a transaction id below all that were running when the write began
---@field wanted moonshard.Hole in `restricted`: an array of identities
---@field only_locks boolean
---@field key_lists? moonshard.List[] if WHERE spells out the whole primary key: the IN lists that it uses for that

-- Some overload of each is volatile, yet a second call does no harm.
local HARMLESS = { clock_timestamp = true, timeofday = true, unnest = true }
local TABLE_KINDS = { r = true, p = true }

local function joined(...)
  local all = {}
  for _, list in ipairs({ ... }) do add(all, unpack(list)) end
  return all
end

local function varies(node)
  return node.routine and node.routine.volatile and not HARMLESS[tree.builtin_name(node.funcname) or ""]
end

---@param statement moonshard.Statement
---@return boolean is_repeatable a second run would have no other effect, and meet the same rows
function target_rows.is_repeatable(statement)
  return not tree.find(statement.query.node, varies)
end

---`WHERE random() < 0.5` would choose other rows each time.
---@param query moonshard.Query
---@return boolean
function target_rows.can_search_twice(query)
  for _, name in ipairs { "whereClause", "fromClause", "usingClause", "withClause" } do
    if tree.find(query.node[name] or {}, varies) then return false end
  end
  return true
end

local function key_lists(item, key)
  local lists, is_given = {}, {}
  for _, predicate in ipairs(item.implied or {}) do
    local columns = predicate.op == "list" and predicate.columns or predicate.op == "equal" and { predicate.column }
    local is_used = false
    for _, column in ipairs(columns or {}) do
      for _, name in ipairs(key) do
        if column and column.item == item and column.stored == name then is_given[name], is_used = true, true end
      end
    end
    if is_used and predicate.op == "list" then lists[#lists + 1] = predicate.list end
  end
  for _, name in ipairs(key) do
    if not is_given[name] then return nil end
  end
  return lists
end

-- A row that is visible though its transaction has not committed is our own. `xmin` has only the low 32 bits of an id.
local function written_by_another(qualifier, horizon)
  local id = { "((", qualifier, ".xmin::pg_catalog.text::pg_catalog.int8 - ", horizon,
    "::pg_catalog.int8) & 4294967295) + ", horizon, "::pg_catalog.int8" }
  return joined({ "CASE WHEN " }, id,
    { " < pg_catalog.txid_snapshot_xmax(pg_catalog.txid_current_snapshot()) THEN pg_catalog.txid_status(" }, id,
    { ") = 'committed' END" })
end

---@param context moonshard.Context
---@param query moonshard.Query an UPDATE, a DELETE, or a plain SELECT that locks the rows of its one table
---@param item moonshard.Item that table
---@param overrides moonshard.Token[] those of the statement's own template
---@param ending moonshard.Piece[] what that template has after the statement's text
---@return moonshard.TargetRows? targets nil if the rows cannot be looked for twice
function target_rows.plan(context, query, item, overrides, ending)
  local relation, only_locks = item.relation, query.kind == "select"
  if not (relation and TABLE_KINDS[relation.kind] and item.table.kind ~= "broadcast") then return nil end
  if not target_rows.can_search_twice(query) then return nil end
  local parts = (only_locks and query_parts.of_select or query_parts.of_write)(context.statement, query)
  local qualifier = context:qualifier(item)
  local key, identity = relation.stored_key or relation.primary_key, {}
  for i, name in ipairs(key or { "tableoid", "ctid", "xmin" }) do
    add(identity, i == 1 and "ROW(" or ", ", qualifier, "." .. context:quote_name(name))
  end
  add(identity, ")::pg_catalog.text")

  local horizon, wanted = { as = "literal", placeholder = "0" }, { as = "parameter", placeholder = "{}" }
  local where = parts.condition and { " WHERE (", parts.condition, ") AND " } or { " WHERE " }
  local function compose(...) return template.compose(context, joined(...), overrides) end
  local function search(columns, test)
    return compose(add({}, parts.with, " SELECT "), columns, parts.from, where, test)
  end
  return {
    item = { table = item.table, index = item.index, schema = relation.schema },
    missed = search({ "pg_catalog.count(*)" }, only_locks and { "true" } or written_by_another(qualifier, horizon)),
    identities = search(joined({ "pg_catalog.array_agg(DISTINCT " }, identity,
      { ' COLLATE "C"), pg_catalog.txid_current_snapshot()' }), { "true" }),
    restricted = compose({ parts.head }, where, identity, add({}, " = ANY (", wanted, ") ", parts.tail), ending),
    horizon = horizon, wanted = wanted, only_locks = only_locks,
    key_lists = key and key_lists(item, key),
  }
end

---@param context moonshard.Context
---@param query moonshard.Query with a locking clause, which the nodes run as it is
---@return moonshard.TargetRows?
function target_rows.of_select(context, query)
  local item, found = query.from[1], layout.clauses(context.statement, query)
  if found.scattered or not found.select or not item or item.kind ~= "table" or query.from[2] then return nil end
  if query.properties.returns_sets or item.node.alias and item.node.alias.colnames then return nil end
  return target_rows.plan(context, query, item, {}, {})
end

return target_rows
