-- Plans an UPDATE of a sharded table that calls nextval. A node cannot draw from the sequence, which is on one data
-- source. So the rows are locked first, and each is given its values by its primary key:
--
--   UPDATE post SET rank = nextval('ranks') WHERE rank IS NULL
--
--   lock:    SELECT ROW(post.id)::text FROM post WHERE rank IS NULL FOR UPDATE OF post
--   draw:    SELECT nextval('ranks') FROM generate_series(1, <the number of rows>)
--   update:  UPDATE post SET rank = ($1::jsonb -> ROW(post.id)::text ->> 0)::int8
--            WHERE (rank IS NULL) AND $1::jsonb ? ROW(post.id)::text
local Context = require "moonshard.rewrite.context"
local any = require("moonshard.util.collections").any
local derived_table = require "moonshard.plan.distributed.derived_table"
local errors = require "moonshard.util.errors"
local is_draw = require("moonshard.plan.analysis.sequences").is_draw
local map = require("moonshard.util.collections").map
local query_parts = require "moonshard.sql.query_parts"
local query_properties = require "moonshard.sql.query_properties"
local quote = require "moonshard.sql.quote"
local target_rows = require "moonshard.plan.distributed.target_rows"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local numbering = {}

---@class moonshard.NumberRows: moonshard.Operator its inputs are the three Substatements
---@field table moonshard.Table
---@field count moonshard.Hole of the draw: how many rows are locked
---@field values moonshard.Hole of the update: a JSON object with an array of values for each row's key

local NONE = {}
-- These evaluate all their arguments, unlike CASE or COALESCE.
local EAGER = { ResTarget = true, TypeCast = true, FuncCall = true }

-- A subquery's calls are left to the plan of the last step.
local function has_draw(node)
  return is_draw(node) or node.tag ~= "SubLink" and any(node, has_draw)
end

---@param query moonshard.Query
---@return boolean
function numbering.is_wanted(query)
  local logical = query.kind == "update" and query.target.table
  return logical and logical.kind == "sharded" and logical.nodes[2] and has_draw(query.node.targetList) or false
end

local function refuse(query, reason)
  errors.refuse("an UPDATE of %s, which has several nodes, can call nextval only %s", query.target.table.name, reason)
end

local function find_draws(query, node, draws)
  if is_draw(node) and not tree.find(node.args, function(each) return each.tag == "ColumnRef" or is_draw(each) end) then
    draws[#draws + 1] = node
  elseif not node.tag or EAGER[node.tag] and not is_draw(node) or node.kind == "AEXPR_OP" then
    for _, child in ipairs(node) do find_draws(query, child, draws) end
  elseif has_draw(node) then
    refuse(query, "once for every row: not under CASE or COALESCE, and with no column in its argument")
  end
  return draws
end

-- PostgreSQL evaluates the assignments in the order of the table's columns.
local function draws_in_order(query, relation)
  local draws = {}
  for _, column in ipairs(relation.columns) do
    for _, assignment in ipairs(query.node.targetList) do
      if assignment.name == column.name then find_draws(query, assignment, draws) end
    end
  end
  return draws
end

local function check(query, relation)
  if not (relation and relation.primary_key) then refuse(query, "if the table has a primary key") end
  if not target_rows.can_search_twice(query) then refuse(query, "if no volatile call chooses its rows") end
  if query.node.withClause and tree.find(query.node.withClause, function(node) return node.relation end) then
    refuse(query, "if its WITH queries do not write")
  end
  for _, assignment in ipairs(query.node.targetList) do
    if not relation.column_named[assignment.name] then
      errors.raise("undefined_column", 'column "%s" of relation "%s" does not exist', assignment.name, relation.name)
    end
  end
  if has_draw(query.node.returningList or NONE) then refuse(query, "in SET") end
end

local function substatement(context, pieces, overrides)
  local present = {}
  for i = 1, table.maxn(pieces) do present[#present + 1] = pieces[i] or nil end
  return { kind = "substatement", inputs = {}, template = template.compose(context, present, overrides) }
end

---@param context moonshard.Context
---@return moonshard.DistributedPlan
function numbering.plan(context)
  local statement = context.statement
  local query = statement.query --[[@as moonshard.Query]]
  local target = assert(query.target)
  query_properties.find(statement, context.catalog)
  check(query, target.relation)
  local relation, alias = assert(target.relation), quote.name(target.name)
  local key = map(assert(relation.primary_key), function(name) return alias .. "." .. quote.name(name) end)
  local identity = ("ROW(%s)::pg_catalog.text"):format(table.concat(key, ", "))
  local count, values = { as = "parameter", placeholder = "0" }, { as = "parameter", placeholder = "{}" }

  local draw, overrides = {}, {}
  for i, node in ipairs(draws_in_order(query, relation)) do
    draw[2 * i - 1], draw[2 * i] = i == 1 and "SELECT " or ", ", statement:span(node)
    overrides[i] = template.token("replace", statement:span(node), "CAST(", values,
      ("::pg_catalog.jsonb -> %s ->> %d AS pg_catalog.int8)"):format(identity, i - 1))
  end
  table.move({ " FROM pg_catalog.generate_series(1, ", count, "::pg_catalog.int4)" }, 1, 3, #draw + 1, draw)

  -- With no tokens, so that its SQL names logical tables.
  local logical, parts = Context.new(statement, context.rules, context.catalog), query_parts.of_write(statement, query)
  local where, from = parts.condition, parts.from
  local lock = substatement(logical, { parts.with, " SELECT " .. identity, from[1], from[2], from[3], from[4],
    where and " WHERE ", where, " FOR UPDATE OF " .. alias })
  local update = substatement(logical, { parts.head, " WHERE (", where or "true", ") AND ", values,
    "::pg_catalog.jsonb ? " .. identity .. " ", parts.tail }, overrides)
  lock.is_first = true
  local node = target.table.nodes[1]
  return {
    kind = "distributed", probe = statement.has_params and derived_table.probe(context) or nil,
    probe_place = { source = node.source, [target.index] = node },
    operator = { kind = "number_rows", table = target.table, inputs = { lock, substatement(logical, draw), update },
      count = count, values = values, tier = "gather", reason = "the rows are locked, and then given their values" },
  }
end

return numbering
