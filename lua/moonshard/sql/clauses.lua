-- Finds the clauses of a SELECT among its tokens. The parser records no place for their keywords.
local clauses = {}

local CLAUSE_OF = {
  select = "select",
  values = "values",
  table = "table",
  into = "into",
  from = "from",
  where = "where",
  group = "group",
  having = "having",
  window = "window",
  order = "order",
  limit = "limit",
  fetch = "limit",
  offset = "offset",
  ["for"] = "lock",
}
local TRAILING = { order = true, limit = true, offset = true, lock = true }
local BINDS_LOOSELY = { union = true, except = true, intersect = false }

-- A word after AS is a name: `SELECT 1 AS from`. But in `SELECT 1 AS as FROM t`, the word before FROM is that name.
local function follows_as(statement, i)
  return statement:word(i - 1) == "as" and statement.tokens.kind[i - 2] ~= "." and not follows_as(statement, i - 1)
end

-- The word at `i`, unless it starts no clause there: `t.order`, `WITHIN GROUP (`, `IS DISTINCT FROM`.
local function keyword(statement, i)
  local word, before = statement:word(i), statement:word(i - 1)
  if statement.tokens.kind[i - 1] == "." or follows_as(statement, i) then return nil end
  if word == "group" and statement:word(i + 1) ~= "by" or word == "for" and statement.tokens.kind[i + 1] == "(" then
    return nil
  end
  if word == "from" and before == "distinct" and (statement:word(i - 2) == "is" or statement:word(i - 2) == "not") then
    return nil
  end
  return word
end

---Calls `visit` for each keyword of the span that stands outside brackets, until it returns true.
---@param statement moonshard.Statement
---@param span moonshard.Span
---@param visit fun(word: string, token: integer): boolean?
function clauses.each_keyword(statement, span, visit)
  local i = span.first
  while i <= span.last do
    local word = keyword(statement, i)
    if word and visit(word, i) then return end
    i = math.max(i, statement.partner[i] or i) + 1
  end
end

---@param statement moonshard.Statement
---@param cte moonshard.Node
---@return moonshard.Span span the body, without its parentheses
function clauses.cte_body(statement, cte)
  local i = statement.token_at[cte.location] + 1
  if statement.tokens.kind[i] == "(" then i = statement.partner[i] end
  while statement.tokens.kind[i] ~= "(" do
    i = i + 1
  end
  return statement:inside(i)
end

local STARTS_BODY = { select = true, values = true, table = true }

local function past_with(statement, node, first)
  if statement:word(first) ~= "with" then return first end
  local ctes = node.withClause.ctes
  local i = clauses.cte_body(statement, ctes[#ctes]).last + 2
  while statement.tokens.kind[i] ~= "(" and not STARTS_BODY[statement:word(i)] do
    i = i + 1
  end
  return i
end

local function cut(statement, span, found)
  local open
  clauses.each_keyword(statement, span, function(word, i)
    local name = CLAUSE_OF[word]
    if not name or found[name] or (STARTS_BODY[name] and i ~= span.first) then return end
    if open then open.last = i - 1 end
    open = { first = i, last = span.last }
    found[name] = open
  end)
end

local function last_operator(statement, span)
  local loose, tight
  clauses.each_keyword(statement, span, function(word, i)
    if BINDS_LOOSELY[word] then
      loose = i
    elseif BINDS_LOOSELY[word] == false then
      tight = i
    end
  end)
  return loose or tight
end

---@class moonshard.Clauses
---@field scattered? boolean some clauses stand outside the parentheses around the others
---@field [string] moonshard.Span each clause with its keyword; `left` and `right` for a set operation

---@param statement moonshard.Statement
---@param node moonshard.Node a SelectStmt
---@param span moonshard.Span all its text
---@return moonshard.Clauses
function clauses.locate(statement, node, span)
  local found = {}
  while true do
    local body = { first = past_with(statement, node, span.first), last = span.last }
    local operator = node.larg and last_operator(statement, body)
    if operator then
      local quantifier = statement:word(operator + 1)
      local right = { first = operator + ((quantifier == "all" or quantifier == "distinct") and 2 or 1) }
      right.last = body.last
      clauses.each_keyword(statement, right, function(word, i)
        if TRAILING[CLAUSE_OF[word]] then right.last = i - 1 end
        return right.last < i
      end)
      found.left, found.right = { first = body.first, last = operator - 1 }, right
      cut(statement, { first = right.last + 1, last = body.last }, found)
      return found
    end
    if statement.tokens.kind[body.first] ~= "(" then
      cut(statement, body, found)
      return found
    end
    local close = statement.partner[body.first]
    found.scattered = found.scattered or close ~= body.last or body.first ~= span.first
    span = statement:inside(body.first)
  end
end

return clauses
