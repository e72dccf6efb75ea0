-- Plans a statement with a write inside WITH as two: that write, and then the rest over the rows that it returned.
local Context = require "moonshard.plan.context"
local clauses = require "moonshard.sql.clauses"
local errors = require "moonshard.errors"
local guard = require "moonshard.plan.write.guard"
local inputs = require "moonshard.plan.merge.inputs"
local layout = require "moonshard.sql.layout"
local probe = require "moonshard.plan.write.probe"
local template = require "moonshard.plan.template"
local traits = require "moonshard.sql.traits"
local tree = require "moonshard.sql.tree"

local stage = {}

---@class moonshard.Stage
---@field target moonshard.Item
---@field kind string of the write
---@field collations table<integer, string> of the columns that it returns, where not the default
---@field assigned string[] the columns that it sets
---@field filled_later moonshard.Table[] those that the rest inserts into
---@field neighbours moonshard.Table[] those that the rest uses, which a trigger of the write could change
---@field first moonshard.Template the write, as a logical statement
---@field rest moonshard.Template the logical statement, with the query in `call.returned` in the write's place

---@param view moonshard.View
---@return moonshard.Query? write the first one inside WITH
function stage.first_write(view)
  for _, query in ipairs(view.queries) do
    if query.target and query ~= view.query then return query end
  end
end

local function refuse(write, reason, ...)
  errors.refuse("this %s on %s cannot stand inside WITH: " .. reason, write.kind:upper(), write.target.table.name, ...)
end

-- Which of the statement's own WITH queries holds an item; the main query counts as the last.
local function position_of(view, query)
  while query.parent and query.parent ~= view.query do
    query = query.parent
  end
  for i, cte in ipairs(view.query.ctes) do
    if cte.body == query then return i end
  end
  return #view.query.ctes + 1
end

local function are_read_later(view, position)
  for i = 1, position - 1 do
    for _, reader in ipairs(view.query.ctes[i].readers) do
      if position_of(view, reader.query) > position then return true end
    end
  end
  return false
end

local function is_volatile(node)
  return node.routine and node.routine.volatile
end

-- In PostgreSQL the rest does not see the write, but here it would.
local function check_rest(view, write, position, keeps_earlier)
  local neighbours = {}
  for _, item in ipairs(view.tables) do
    local at = position_of(view, item.query)
    if at > position or (at < position and keeps_earlier) then
      neighbours[#neighbours + 1] = item.table
      if item.table.name == write.target.table.name or (item.relation or {}).kind == "v" then
        refuse(write, "the statement also uses %s, which must not show the change", item.table.name)
      end
    end
  end
  for i = 1, keeps_earlier and write.reads_outer_cte and position - 1 or 0 do
    if tree.find(view.query.ctes[i].node, is_volatile) then refuse(write, "a volatile function would run twice") end
  end
  return neighbours
end

local function check_form(view, write)
  local cte = write.cte
  if write.parent ~= view.query then refuse(write, "it must be at the top level") end
  if cte.readers[1] and not write.node.returningList then refuse(write, "it is read, and has no RETURNING") end
  if cte.recursive or (write.reads_outer_cte and write.node.withClause) then
    refuse(write, "that WITH is recursive, or the write has another of its own")
  end
end

-- A result does not describe collations, and the catalog tells only those of stored columns.
local function collations_of(view, write)
  local collations = {}
  if not (write.cte.readers[1] and inputs.has_collations(view)) then return collations end
  for i, output in ipairs(write.outputs) do
    local definition = not write.open and output.from and output.from.definition
    if not definition then refuse(write, "what it computes in RETURNING would lose its collation") end
    collations[i] = definition.collation
  end
  return collations
end

local function filled_later(view, write)
  local list, tie = {}, write.target.table.tie
  local needs_parents = tie and tie.looked_up and (write.kind == "insert" or guard.assigned(view, write) ~= nil)
  for _, query in ipairs(view.queries) do
    local logical = query ~= write and query.kind == "insert" and query.target.table
    if logical and needs_parents and tie.parent.name == logical.name then
      refuse(write, "it would run before the INSERT of its parents in %s", logical.name)
    end
    list[#list + 1] = logical or nil
  end
  return list
end

local function returned_rows(call)
  return call.returned
end

---@param context moonshard.Context
---@param write moonshard.Query
---@return moonshard.Plan
function stage.plan(context, write)
  local view = context.statement
  traits.find(view, context.catalog)
  check_form(view, write)
  local ctes, position = view.query.ctes, position_of(view, write)
  local keeps_earlier = are_read_later(view, position)
  local plan = { target = write.target, kind = write.kind, assigned = {} }
  for i, assignment in ipairs(guard.assignments(write)) do plan.assigned[i] = assignment.name end
  plan.filled_later, plan.collations = filled_later(view, write), collations_of(view, write)
  plan.neighbours = check_rest(view, write, position, keeps_earlier)

  local logical = Context.new(view, context.rules, context.catalog)
  local start, comma = view.token_at[ctes[1].node.location], view.token_at[write.cte.node.location] - 1
  local body = layout.span(view, write)
  local with = write.reads_outer_cte and { first = start - 1, last = comma - 1 } or ""
  plan.first = template.compose(logical, { with, " ", body })
  local rows = { as = "sql", fill = returned_rows }
  local overrides = { template.token("replace", clauses.cte_body(view, write.cte.node), rows) }
  overrides[2] = position > 1 and not keeps_earlier and template.token("replace", { first = start, last = comma }, "")
    or nil
  plan.rest = template.whole(logical, overrides)
  local wide = { kind = "wide", stage = plan }
  probe.add(context, wide)
  if view.params_repeat and not wide.probe then
    refuse(write, "a parameter is used twice, and no data source has all the tables to tell its type")
  end
  return wide
end

return stage
