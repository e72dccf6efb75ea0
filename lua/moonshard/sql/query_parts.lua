-- Cuts a statement's text around its WHERE condition, so that other SQL can be written for the same rows.
--   UPDATE t SET a = 1 FROM u WHERE t.id = u.id RETURNING a
--   head: UPDATE t SET a = 1 FROM u     condition: t.id = u.id     tail: RETURNING a     from: FROM t, u
local add = require("moonshard.util.collections").add
local clauses = require "moonshard.sql.clauses"
local layout = require "moonshard.sql.layout"

local query_parts = {}

---@class moonshard.QueryParts
---@field with? moonshard.Span the WITH clause
---@field from moonshard.Piece[] the FROM clause of a SELECT over the same tables
---@field head? moonshard.Span all before WHERE
---@field condition? moonshard.Span
---@field tail? moonshard.Span all after the condition

local function span(first, last)
  return first <= last and { first = first, last = last } or nil
end

---@param statement moonshard.Statement
---@param query moonshard.Query an UPDATE or a DELETE
---@return moonshard.QueryParts
function query_parts.of_write(statement, query)
  local whole, target = layout.span(statement, query), assert(query.target.span)
  local start, at = whole.first, {}
  clauses.each_keyword(statement, whole, function(word, i)
    if i < target.first and word == query.kind then start = i end
    if i > target.last then at[word] = at[word] or i end
  end)
  local body_last = (at.returning or whole.last + 1) - 1
  local head_last = (at.where or body_last + 1) - 1
  local is_update = query.kind == "update"
  local others = is_update and at.from or not is_update and at.using
  local from = { " FROM ", is_update and span(start + 1, at.set - 1) or span(start + 2, (others or head_last + 1) - 1) }
  if others then add(from, ", ", span(others + 1, head_last)) end
  return { with = span(whole.first, start - 1), from = from, head = span(whole.first, head_last),
    condition = at.where and span(at.where + 1, body_last), tail = span(body_last + 1, whole.last) }
end

---@param statement moonshard.Statement
---@param query moonshard.Query a plain SELECT with FROM
---@return moonshard.QueryParts
function query_parts.of_select(statement, query)
  local whole, found = layout.span(statement, query), layout.clauses(statement, query)
  local where = found.where
  return { with = span(whole.first, found.select.first - 1), from = { " ", found.from },
    head = span(whole.first, found.from.last), condition = where and span(where.first + 1, where.last),
    tail = span((where or found.from).last + 1, whole.last) }
end

return query_parts
