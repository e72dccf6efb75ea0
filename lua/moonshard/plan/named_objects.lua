-- Plans the statements on a session's cursors and prepared statements. The session keeps these objects itself: no
-- server is sent DECLARE or PREPARE.
local errors = require "moonshard.util.errors"
local map = require("moonshard.util.collections").map
local tree = require "moonshard.sql.tree"

---Planners by the tag of the statement's node.
---@type table<string, fun(view: moonshard.Statement, node: moonshard.Node): table>
local planners = {}

-- The token after the first `word` that follows the object's name and stands outside any brackets.
local function after_word(statement, word)
  local i = statement:whole().first + 2
  while statement:word(i) ~= word do i = (statement.partner[i] or i) + 1 end
  return i + 1
end

local function rest(statement, first)
  return statement:text_of { first = first, last = statement:whole().last }
end

-- The items of the list in `PREPARE name (...)` or `EXECUTE name (...)`.
local function listed(statement)
  local open = statement:whole().first + 2
  while statement.tokens.kind[open] ~= "(" do open = open + 1 end
  return statement:split(statement:inside(open))
end

function planners.DeclareCursorStmt(statement, node)
  local query, has = after_word(statement, "for"), {}
  for i = statement:whole().first + 2, query - 2 do has[statement:word(i) or ""] = true end
  if has.binary then errors.refuse("BINARY cursors are not supported: ask for binary results when you fetch") end
  if node.query.intoClause then errors.raise("syntax", "SELECT ... INTO is not allowed here") end
  return { action = "declare", name = node.portalname, text = rest(statement, query), holds = has.with, once = true,
    scroll = has.no and "no" or has.scroll and "yes" or nil }
end

-- The count is read from the text, since the parser's tree has no room for that of ALL.
function planners.FetchStmt(statement, node)
  local whole, count = statement:whole(), tonumber(node.howMany) or 0
  for i = whole.first + 1, whole.last - 1 do
    if statement:word(i) == "all" then count = math.huge end
  end
  local direction = node.direction:sub(#"FETCH_" + 1):lower()
  if direction == "backward" then direction, count = "forward", -count end
  return { action = "fetch", name = node.portalname, direction = direction, count = count, moves = node.ismove,
    once = true }
end

function planners.ClosePortalStmt(_, node)
  return { action = "close", name = node.portalname, once = true }
end

function planners.PrepareStmt(statement, node)
  local type_names = node.argtypes and map(listed(statement), function(span) return statement:text_of(span) end)
  return { action = "prepare", name = node.name, text = rest(statement, after_word(statement, "as")),
    type_names = type_names, once = true }
end

function planners.ExecuteStmt(statement, node)
  tree.walk(node, function(part)
    if part.tag == "SubLink" then errors.refuse("cannot use subquery in EXECUTE parameter") end
  end)
  local arguments = {}
  for i, span in ipairs(node.params and listed(statement) or {}) do
    local given = node.params[i]
    local is_constant = given.tag == "A_Const"
    arguments[i] = { sql = statement:text_of(span), is_null = is_constant and given.isnull,
      string = is_constant and given.sval and (given.sval.sval or "") or nil }
  end
  return { action = "execute", name = node.name, arguments = arguments, once = true }
end

function planners.DeallocateStmt(_, node)
  return { action = "deallocate", name = node.name, once = true }
end

-- LISTEN is refused, so there is nothing to undo.
function planners.UnlistenStmt()
  return { action = "unlisten" }
end

return planners
