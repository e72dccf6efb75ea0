-- Confines one reference to a table to the rows that pass a predicate. It goes into WHERE if it can, and else
-- into a subquery:
--   FROM t WHERE a OR b      ->  FROM t WHERE (a OR b) AND (predicate)
--   FROM u LEFT JOIN t ON c  ->  FROM u LEFT JOIN (SELECT * FROM t AS t WHERE (predicate)) AS t ON c
local any = require("moonshard.util.collections").any
local clauses = require "moonshard.sql.clauses"
local errors = require "moonshard.util.errors"
local items = require "moonshard.sql.items"
local layout = require "moonshard.sql.layout"
local quote = require "moonshard.sql.quote"
local tree = require "moonshard.sql.tree"

local restriction = {}

-- Whether WHERE can name the item's own columns, and sees no row that an outer join made up for it.
local function is_exposed(part, item)
  if part == item then return not item.by_position end
  if part.kind ~= "join" or part.node.alias or part.join == "full" then return false end
  return (part.join ~= "right" and is_exposed(part.left, item))
    or (part.join ~= "left" and is_exposed(part.right, item))
end

---@param item moonshard.Item
---@return boolean
function restriction.fits_where(item)
  if item.query.kind == "merge" then return false end
  return any(item.query.from, function(part) return is_exposed(part, item) end)
end

-- In `FROM a.t, b.t`, the predicate's `t.column` would be ambiguous.
local function require_own_name(item)
  items.each(item.query.from, function(other)
    local are_bare = other.kind == "table" and not other.node.alias and not item.node.alias
    if are_bare and other.name == item.name and other.node.schemaname ~= item.node.schemaname then
      errors.refuse("%s shares its name with another item of FROM: give it an alias", item.name)
    end
  end)
end

-- Gives the condition of the query's WHERE, or else the span that a WHERE would follow.
local function find_where(statement, query)
  if not query.target then
    local found = layout.clauses(statement, query)
    return found.where and { first = found.where.first + 1, last = found.where.last }, found.from or found.table
  end
  local whole, conflict = layout.span(statement, query), query.node.onConflictClause
  local span = { first = conflict and statement.token_at[conflict.location] or whole.first, last = whole.last }
  local where
  clauses.each_keyword(statement, span, function(word, i)
    -- What comes before DO is the predicate of an index.
    if word == "where" or word == "do" then where = word == "where" and i or nil end
    if word == "returning" then span.last = i - 1 end
    return word == "returning"
  end)
  return where and { first = where + 1, last = span.last }, span
end

local function open_where(context, item)
  local statement, query, pieces = context.statement, item.query, {}
  local condition, before = find_where(statement, query)
  if condition then
    context:prepend(condition, "(")
    pieces[1] = ") AND "
  else
    local keyword = items.table_keyword(item)
    if keyword then context:replace(keyword, "SELECT * FROM") end
    pieces[1] = " WHERE "
  end
  context:add("append", condition or before, pieces)
  return { pieces = pieces, tail = 0 }
end

local function open_subquery(context, item)
  local name = quote.name(item.name)
  local pieces, span = { "(SELECT * FROM ", item.span, " AS " .. name }, item.span
  local tail = item.node.alias and { ")" } or { ") AS " .. name .. " " }
  if item.sample then
    span = { first = span.first, last = item.sample.last }
    pieces[4], pieces[5] = " ", item.sample
    if item.node.alias then tail = { ") ", { first = item.span.last + 1, last = item.sample.first - 1 } } end
  end
  pieces[#pieces + 1] = " WHERE "
  context:add("replace", span, table.move(tail, 1, #tail, #pieces + 1, pieces))
  context.derived[item] = true
  return { pieces = pieces, tail = #tail }
end

local function matches_by_text(node)
  return node.groupClause or node.distinctClause or node.agg_distinct
end

-- GROUP BY and DISTINCT match a repeated subquery by its text, so its copies must have the same `$n`.
local function bind_alike(context, item, predicate)
  if context.matches_by_text == nil then
    context.matches_by_text = tree.find(context.statement.root, matches_by_text) ~= nil
  end
  local parts = { item.node.schemaname or "", item.node.relname }
  for i, piece in ipairs(predicate) do
    parts[i + 2] = type(piece) == "string" and piece or (piece.before or "") .. "$" .. (piece.after or "")
  end
  for i, piece in ipairs(context.matches_by_text and predicate or {}) do
    if piece.as == "parameter" then piece.use = piece.use or i .. table.concat(parts, "\0") .. "\0" end
  end
end

---@param context moonshard.Context
---@param item moonshard.Item
---@param predicate moonshard.Piece[]
function restriction.add(context, item, predicate)
  local query = item.query
  if item == query.target then
    if query.kind == "merge" then errors.refuse("MERGE cannot write to the restricted table %s", item.node.relname) end
    local conflict = query.node.onConflictClause
    if query.kind == "insert" and not (conflict and conflict.targetList) then return end
  end
  require_own_name(item)
  if query.parent then bind_alike(context, item, predicate) end
  local holder = restriction.fits_where(item) and query or item
  local open = context.restrictions[holder]
  local added = { open and " AND (" or "(", unpack(predicate) }
  added[#added + 1] = ")"
  open = open or (holder == query and open_where or open_subquery)(context, item)
  context.restrictions[holder] = open
  for _, piece in ipairs(added) do
    table.insert(open.pieces, #open.pieces + 1 - open.tail, piece)
  end
end

return restriction
