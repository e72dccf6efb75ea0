-- Finds where an expression begins and ends. The parser gives only one location for each node.
local spans = {}

local function set(words)
  local members = {}
  for word in words:gmatch("%S+") do
    members[word] = true
  end
  return members
end

local TYPE_WORDS = set "precision varying character char array"
local INTERVAL_WORDS = set "year month day hour minute second to"
local TEST_WORDS = set "is not nfc nfd nfkc nfkd"
local BRACKETS = set "( ["

-- Widens a range until no bracket in it lacks its other half.
local function balance(view, first, last)
  while view.enclosing[first] ~= view.enclosing[last] do
    if view.depth[first] > view.depth[last] then
      first = view.enclosing[first]
    else
      last = view.partner[view.enclosing[last]]
    end
  end
  return first, last
end

local function past_dots(view, i)
  while view.tokens.kind[i + 1] == "." do
    i = i + 2
  end
  return i
end

local function past_arguments(view, i)
  return view.tokens.kind[i + 1] == "(" and view.partner[i + 1] or i
end

local function past_interval_fields(view, i)
  while INTERVAL_WORDS[view:word(i + 1)] do
    i = past_arguments(view, i + 1)
  end
  return i
end

local function past_test(view, i)
  while TEST_WORDS[view:word(i)] do
    i = i + 1
  end
  return i
end

local function call_end(view, _, own)
  if view:word(own) == "is" then return past_test(view, own) end
  return past_arguments(view, past_dots(view, own))
end

local function test_end(view, _, own)
  return past_test(view, own)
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
  ColumnRef = function(view, _, own)
    return past_dots(view, own)
  end,
  CollateClause = function(view, _, own)
    return past_dots(view, own + 1)
  end,
  A_ArrayExpr = function(view, _, own)
    return view.tokens.kind[own] == "[" and own or own + 1
  end,
  A_Const = function(view, _, own)
    while view.tokens.kind[own] == "operator" or view.tokens.kind[own] == "(" do
      own = own + 1
    end
    return view:word(own + 1) == "uescape" and own + 2 or own
  end,
  SubLink = function(view, _, own)
    while view.tokens.kind[own] ~= "(" do
      own = own + 1
    end
    return own
  end,
  TypeName = function(view, node, own)
    local i = past_dots(view, own)
    while true do
      local word = view:word(i + 1)
      if BRACKETS[view.tokens.kind[i + 1]] then
        i = view.partner[i + 1]
      elseif TYPE_WORDS[word] or (INTERVAL_WORDS[word] and is_interval(node)) then
        i = i + 1
      elseif (word == "with" or word == "without") and view:word(i + 2) == "time" then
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
  TypeCast = function(view, node, last)
    local is_prefixed = not node.location and is_interval(node.typeName)
    return is_prefixed and past_interval_fields(view, last) or last
  end,
  A_Indirection = function(view, node)
    local i = spans.of(view, node.arg).last
    while view.tokens.kind[i + 1] == ")" do
      i = i + 1
    end
    for _ = 1, #node.indirection do
      i = view.tokens.kind[i + 1] == "[" and view.partner[i + 1] or i + 2
    end
    return i
  end,
}

---@param view moonshard.Statement
---@param node moonshard.Node an expression, or a part of one that has a location
---@return moonshard.Span span without the parentheses around it
function spans.of(view, node)
  if node.span then return node.span end
  local own = node.location and view.token_at[node.location]
  local first, last = own or math.huge, own or 0
  if own and OWN_END[node.tag] then last = OWN_END[node.tag](view, node, own) end
  if BRACKETS[view.tokens.kind[last]] then last = view.partner[last] end
  for _, child in ipairs(node) do
    if view.token_at[child.at] then
      -- A subquery lies in brackets, so its first token is enough to find its end.
      local start = view.token_at[child.at]
      local inner = child.tag == "SelectStmt" and { first = start, last = start } or spans.of(view, child)
      first, last = math.min(first, inner.first), math.max(last, inner.last)
    end
  end
  first, last = balance(view, first, last)
  if TAIL[node.tag] then first, last = balance(view, first, TAIL[node.tag](view, node, last)) end
  node.span = { first = first, last = last }
  return node.span
end

---@param view moonshard.Statement
---@param range_var moonshard.Node
---@return moonshard.Span span the name of a relation, with its schema
function spans.qualified_name(view, range_var)
  local first = view.token_at[range_var.location]
  local last = past_dots(view, first)
  return { first = first, last = view:word(last + 1) == "uescape" and last + 2 or last }
end

return spans
