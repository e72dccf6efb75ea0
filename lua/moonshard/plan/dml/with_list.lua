-- Finds which of a statement's own WITH queries read which, and writes out some of them.
local clauses = require "moonshard.sql.clauses"

local with_list = {}

---Which of the statement's own WITH queries holds a query; the main query counts as the last.
---@param statement moonshard.Statement
---@param query moonshard.Query
---@return integer position
function with_list.position_of(statement, query)
  local parent = query.parent
  if parent and parent ~= statement.query then return with_list.position_of(statement, parent) end
  for i, cte in ipairs(statement.query.ctes) do
    if cte.body == query then return i end
  end
  return #statement.query.ctes + 1
end

---The WITH queries before a position that some others read, directly or through one another.
---@param statement moonshard.Statement
---@param position integer
---@param is_reader fun(position: integer): boolean?
---@return table<integer, true> positions
function with_list.read_by(statement, position, is_reader)
  local read = {}
  for i = position - 1, 1, -1 do
    for _, reader in ipairs(statement.query.ctes[i].readers) do
      local at = with_list.position_of(statement, reader.query)
      read[i] = read[i] or read[at] or is_reader(at) or nil
    end
  end
  return read
end

---@param statement moonshard.Statement
---@param position integer
---@return moonshard.Span span from its name to its closing parenthesis
function with_list.span(statement, position)
  local node = statement.query.ctes[position].node
  return { first = statement.token_at[node.location], last = clauses.cte_body(statement, node).last + 1 }
end

---@param statement moonshard.Statement
---@param position integer
---@return moonshard.Piece[] clause a WITH clause of all that this one reads; empty if that is nothing
function with_list.ahead_of(statement, position)
  local pieces, read = {}, with_list.read_by(statement, position, function(at) return at == position end)
  for i = 1, position - 1 do
    local entry = read[i] and { pieces[1] and ", " or "WITH ", with_list.span(statement, i), " " } or {}
    table.move(entry, 1, #entry, #pieces + 1, pieces)
  end
  return pieces
end

return with_list
