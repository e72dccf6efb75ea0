-- Finds the text of each query of a statement, and of its clauses.
local clauses = require "moonshard.sql.clauses"

local layout = {}

local CONTINUES_QUERY = {}
for word in ("union except intersect order limit offset fetch for"):gmatch("%S+") do
  CONTINUES_QUERY[word] = true
end
local STARTS_QUERY = { select = true, values = true, table = true, with = true }

local function inside(view, open)
  return { first = open + 1, last = view.partner[open] - 1 }
end

local function is_aliased_query(view, open)
  local first, after = open + 1, view.partner[open] + 1
  while view.tokens.kind[first] == "(" do
    first = first + 1
  end
  local has_alias = view.tokens.kind[after] == "quoted" or (view:word(after) and not CONTINUES_QUERY[view:word(after)])
  return STARTS_QUERY[view:word(first)] and has_alias and view:word(open - 1) ~= "on"
end

local function derived_table(view, query)
  local open = view.enclosing[view.token_at[query.node.at]]
  while not is_aliased_query(view, open) do
    open = view.enclosing[open]
  end
  return inside(view, open)
end

-- An INSERT's query runs from its column list, or OVERRIDING, to ON CONFLICT or RETURNING.
local function insert_source(view, insert)
  local node, whole = insert.node, layout.span(view, insert)
  local first = insert.target.span.last + (node.relation.alias and 3 or 1)
  if node.cols then first = view.partner[first] + 1 end
  if view:word(first) == "overriding" then first = first + 3 end
  local last = whole.last
  if node.returningList then last = view.token_at[node.returningList[1].location] - 2 end
  if node.onConflictClause then last = view.token_at[node.onConflictClause.location] - 1 end
  return { first = first, last = last }
end

local function find_span(view, query)
  local parent = query.parent
  if not parent then return view:whole() end
  if query.cte then return clauses.cte_body(view, query.cte.node) end
  if query.sublink then return inside(view, view.partner[view:span(query.sublink).last]) end
  if query.holder then return derived_table(view, query) end
  if parent.source == query then return insert_source(view, parent) end
  return layout.clauses(view, parent)[parent.arms[1] == query and "left" or "right"]
end

---@param view moonshard.Statement
---@param query moonshard.Query one that names a table or has an expression
---@return moonshard.Span span without any parentheses around it
function layout.span(view, query)
  if not query.span then
    local span = find_span(view, query)
    while view.tokens.kind[span.first] == "(" and view.partner[span.first] == span.last do
      span = inside(view, span.first)
    end
    query.span = span
  end
  return query.span
end

---@param view moonshard.Statement
---@param query moonshard.Query
---@return moonshard.Clauses
function layout.clauses(view, query)
  query.clauses = query.clauses or clauses.locate(view, query.node, layout.span(view, query))
  return query.clauses
end

---@param view moonshard.Statement
---@param query moonshard.Query a plain SELECT
---@return moonshard.Span[] spans each entry of the select list, with its alias
function layout.targets(view, query)
  local targets = query.node.targetList
  if not targets then return {} end
  return view:split({ first = view.token_at[targets[1].location], last = layout.clauses(view, query).select.last })
end

return layout
