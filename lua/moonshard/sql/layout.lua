-- Finds the text of each query of a statement, and of its clauses.
local clauses = require "moonshard.sql.clauses"
local word_set = require("moonshard.util.collections").word_set

local layout = {}

local CONTINUES_QUERY = word_set "union except intersect order limit offset fetch for"
local STARTS_QUERY = { select = true, values = true, table = true, with = true }

local function is_aliased_query(statement, open)
  local first, after = open + 1, statement.partner[open] + 1
  while statement.tokens.kind[first] == "(" do
    first = first + 1
  end
  local word = statement:word(after)
  local has_alias = statement.tokens.kind[after] == "quoted" or (word and not CONTINUES_QUERY[word])
  return STARTS_QUERY[statement:word(first)] and has_alias and statement:word(open - 1) ~= "on"
end

local function derived_table(statement, query)
  local open = statement.enclosing[statement.token_at[query.node.at]]
  while not is_aliased_query(statement, open) do
    open = statement.enclosing[open]
  end
  return statement:inside(open)
end

-- An INSERT's query runs from its column list, or OVERRIDING, to ON CONFLICT or RETURNING.
local function insert_source(statement, insert)
  local node, whole = insert.node, layout.span(statement, insert)
  local first = insert.target.span.last + (node.relation.alias and 3 or 1)
  if node.cols then first = statement.partner[first] + 1 end
  if statement:word(first) == "overriding" then first = first + 3 end
  local last = whole.last
  if node.returningList then last = statement.token_at[node.returningList[1].location] - 2 end
  if node.onConflictClause then last = statement.token_at[node.onConflictClause.location] - 1 end
  return { first = first, last = last }
end

local function find_span(statement, query)
  local parent = query.parent
  if not parent then return statement:whole() end
  if query.cte then return clauses.cte_body(statement, query.cte.node) end
  if query.sublink then return statement:inside(statement.partner[statement:span(query.sublink).last]) end
  if query.holder then return derived_table(statement, query) end
  if parent.source == query then return insert_source(statement, parent) end
  return layout.clauses(statement, parent)[parent.arms[1] == query and "left" or "right"]
end

---@param statement moonshard.Statement
---@param query moonshard.Query one that names a table or has an expression
---@return moonshard.Span span without any parentheses around it
function layout.span(statement, query)
  if not query.span then
    local span = find_span(statement, query)
    while statement.tokens.kind[span.first] == "(" and statement.partner[span.first] == span.last do
      span = statement:inside(span.first)
    end
    query.span = span
  end
  return query.span
end

---@param statement moonshard.Statement
---@param query moonshard.Query
---@return moonshard.Clauses
function layout.clauses(statement, query)
  query.clauses = query.clauses or clauses.locate(statement, query.node, layout.span(statement, query))
  return query.clauses
end

---@param statement moonshard.Statement
---@param query moonshard.Query a plain SELECT
---@return moonshard.Span[] spans each entry of the select list, with its alias
function layout.targets(statement, query)
  local targets = query.node.targetList
  if not targets then return {} end
  local last = layout.clauses(statement, query).select.last
  return statement:split({ first = statement.token_at[targets[1].location], last = last })
end

return layout
