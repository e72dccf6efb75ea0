-- Finds where an expression begins and ends. The parser gives only one location for each node.
local word_set = require("moonshard.util.collections").word_set

local spans = {}

local TYPE_WORDS = word_set "precision varying character char array"
local INTERVAL_WORDS = word_set "year month day hour minute second to"
local TEST_WORDS = word_set "is not nfc nfd nfkc nfkd"
local BRACKETS = word_set "( ["

-- Widens a range until no bracket in it lacks its other half.
local function balance(statement, first, last)
  while statement.enclosing[first] ~= statement.enclosing[last] do
    if statement.depth[first] > statement.depth[last] then
      first = statement.enclosing[first]
    else
      last = statement.partner[statement.enclosing[last]]
    end
  end
  return first, last
end

local function past_dots(statement, i)
  while statement.tokens.kind[i + 1] == "." do
    i = i + 2
  end
  return i
end

local function past_arguments(statement, i)
  return statement.tokens.kind[i + 1] == "(" and statement.partner[i + 1] or i
end

local function past_interval_fields(statement, i)
  while INTERVAL_WORDS[statement:word(i + 1)] do
    i = past_arguments(statement, i + 1)
  end
  return i
end

local function past_test(statement, i)
  while TEST_WORDS[statement:word(i)] do
    i = i + 1
  end
  return i
end

local function call_end(statement, _, own)
  if statement:word(own) == "is" then return past_test(statement, own) end
  return past_arguments(statement, past_dots(statement, own))
end

local function test_end(statement, _, own)
  return past_test(statement, own)
end

local function is_interval(type_name)
  return type_name.names[#type_name.names].sval == "interval"
end

-- For each tag, the node's last token that no child accounts for.
local OWN_END = {
  FuncCall = call_end,
  XmlExpr = call_end,
  SQLValueFunction = call_end,
  RowExpr = call_end,
  NullTest = test_end,
  BooleanTest = test_end,
  ColumnRef = function(statement, _, own)
    return past_dots(statement, own)
  end,
  CollateClause = function(statement, _, own)
    return past_dots(statement, own + 1)
  end,
  A_ArrayExpr = function(statement, _, own)
    return statement.tokens.kind[own] == "[" and own or own + 1
  end,
  A_Const = function(statement, _, own)
    while statement.tokens.kind[own] == "operator" or statement.tokens.kind[own] == "(" do
      own = own + 1
    end
    return statement:word(own + 1) == "uescape" and own + 2 or own
  end,
  SubLink = function(statement, _, own)
    while statement.tokens.kind[own] ~= "(" do
      own = own + 1
    end
    return own
  end,
  TypeName = function(statement, node, own)
    local i = past_dots(statement, own)
    while true do
      local word = statement:word(i + 1)
      if BRACKETS[statement.tokens.kind[i + 1]] then
        i = statement.partner[i + 1]
      elseif TYPE_WORDS[word] or (INTERVAL_WORDS[word] and is_interval(node)) then
        i = i + 1
      elseif (word == "with" or word == "without") and statement:word(i + 2) == "time" then
        i = i + 3
      else
        return i
      end
    end
  end,
}

-- For each tag, the node's end when more follows its last child.
local TAIL = {
  CaseExpr = function(_, _, last)
    return last + 1
  end,
  TypeCast = function(statement, node, last)
    local is_prefixed = not node.location and is_interval(node.typeName)
    return is_prefixed and past_interval_fields(statement, last) or last
  end,
  A_Indirection = function(statement, node)
    local i = spans.of(statement, node.arg).last
    while statement.tokens.kind[i + 1] == ")" do
      i = i + 1
    end
    for _ = 1, #node.indirection do
      i = statement.tokens.kind[i + 1] == "[" and statement.partner[i + 1] or i + 2
    end
    return i
  end,
}

---@param statement moonshard.Statement
---@param node moonshard.Node an expression, or a part of one that has a location
---@return moonshard.Span span without the parentheses around it
function spans.of(statement, node)
  if node.span then return node.span end
  local own = node.location and statement.token_at[node.location]
  local first, last = own or math.huge, own or 0
  if own and OWN_END[node.tag] then last = OWN_END[node.tag](statement, node, own) end
  if BRACKETS[statement.tokens.kind[last]] then last = statement.partner[last] end
  for _, child in ipairs(node) do
    if statement.token_at[child.at] then
      -- A subquery lies in brackets, so its first token is enough to find its end.
      local start = statement.token_at[child.at]
      local inner = child.tag == "SelectStmt" and { first = start, last = start } or spans.of(statement, child)
      first, last = math.min(first, inner.first), math.max(last, inner.last)
    end
  end
  first, last = balance(statement, first, last)
  if TAIL[node.tag] then first, last = balance(statement, first, TAIL[node.tag](statement, node, last)) end
  node.span = { first = first, last = last }
  return node.span
end

---@param statement moonshard.Statement
---@param range_var moonshard.Node
---@return moonshard.Span span the name of a relation, with its schema
function spans.qualified_name(statement, range_var)
  local first = statement.token_at[range_var.location]
  local last = past_dots(statement, first)
  return { first = first, last = statement:word(last + 1) == "uescape" and last + 2 or last }
end

return spans
