-- Tells whether two expressions are the same, as `a + 1` and `t.a+1` are. "No" may be wrong; "yes" never is.
local all = require("moonshard.util.collections").all

local equality = {}

-- What comparing two tokens costs, for `Statement:spend`.
local TOKEN_STEPS = 2

---@param column moonshard.Column
---@return moonshard.Column column the same one as its own FROM item has it, rather than a join
function equality.unjoined(column)
  local is_joined = column.item and column.item.kind == "join" and not column.sides
  return is_joined and column.from and equality.unjoined(column.from) or column
end

---Like `unjoined`, and a column that USING merged counts as one side's, except in a full join.
---@param column moonshard.Column
---@return moonshard.Column
function equality.under_joins(column)
  return column.from and column.item.kind == "join" and equality.under_joins(column.from) or column
end

local function references_by_token(statement)
  if not statement.reference_at then
    statement.reference_at = {}
    for _, reference in ipairs(statement.references) do
      statement.reference_at[statement.token_at[reference.location]] = reference
    end
  end
  return statement.reference_at
end

local function same_reference(a, b)
  return a and b and a.column and b.column and equality.unjoined(a.column) == equality.unjoined(b.column)
end

local function sublinks_by_token(statement)
  if not statement.sublink_at then
    statement.sublink_at = {}
    for _, query in ipairs(statement.queries) do
      if query.sublink then statement.sublink_at[statement.partner[statement:span(query.sublink).last]] = query end
    end
  end
  return statement.sublink_at
end

local function pin_alike(statement, slots)
  return all(slots, function(pair) return statement:pin(pair[1]) == statement:pin(pair[2]) end)
end

-- Adds the pair of slots at two tokens to `slots`, or compares the tokens if they are not slots.
local function tokens_match(statement, i, j, slots)
  statement:spend(TOKEN_STEPS)
  local slot, other = statement.tokens.slot[i], statement.tokens.slot[j]
  if slot and other then
    slots[#slots + 1] = { slot, other }
    return true
  end
  if slot or other then return false end
  return (statement:word(i) or statement:token_text(i)) == (statement:word(j) or statement:token_text(j))
end

-- Lists the pairs of slots that must have the same text, or gives nil if other tokens differ.
local function align(statement, a, b)
  local references, slots, i, j = references_by_token(statement), {}, a.first, b.first
  local sublinks = sublinks_by_token(statement)
  while i <= a.last and j <= b.last do
    local query, other = sublinks[i], sublinks[j]
    if references[i] or references[j] then
      if not same_reference(references[i], references[j]) then return nil end
      i, j = statement:span(references[i]).last, statement:span(references[j]).last
    elseif query or other then
      if not (query and other) or (query.repeats or query) ~= (other.repeats or other) then return nil end
      i, j = statement.partner[i], statement.partner[j]
    elseif not tokens_match(statement, i, j, slots) then
      return nil
    end
    i, j = i + 1, j + 1
  end
  return i > a.last and j > b.last and slots or nil
end

---Whether two runs of tokens are the same, spacing and the case of words aside. Pins as `same` does.
---@param statement moonshard.Statement
---@param a moonshard.Span
---@param b moonshard.Span
---@return boolean
function equality.same_text(statement, a, b)
  if a.last - a.first ~= b.last - b.first then return false end
  local slots = {}
  for offset = 0, a.last - a.first do
    if not tokens_match(statement, a.first + offset, b.first + offset, slots) then return false end
  end
  return pin_alike(statement, slots)
end

---Pins the literals that it has to compare.
---@param statement moonshard.Statement
---@param a moonshard.Node
---@param b moonshard.Node
---@return boolean
function equality.same(statement, a, b)
  if a == b then return true end
  statement:spend(1)
  if a.tag ~= b.tag or not statement.token_at[a.at] or not statement.token_at[b.at] then return false end
  local slots = align(statement, statement:span(a), statement:span(b))
  return slots ~= nil and pin_alike(statement, slots)
end

return equality
