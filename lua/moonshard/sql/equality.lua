-- Tells whether two expressions are the same one written twice. It may say no when they are; never yes when not.
local equality = {}

-- What comparing two tokens costs, for `View:spend`.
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

local function references_by_token(view)
  if not view.reference_at then
    view.reference_at = {}
    for _, reference in ipairs(view.references) do
      view.reference_at[view.token_at[reference.location]] = reference
    end
  end
  return view.reference_at
end

local function same_reference(a, b)
  return a and b and a.column and b.column and equality.unjoined(a.column) == equality.unjoined(b.column)
end

local function sublinks_by_token(view)
  if not view.sublink_at then
    view.sublink_at = {}
    for _, query in ipairs(view.queries) do
      if query.sublink then view.sublink_at[view.partner[view:span(query.sublink).last]] = query end
    end
  end
  return view.sublink_at
end

local function pin_alike(view, slots)
  for _, pair in ipairs(slots) do
    if view:pin(pair[1]) ~= view:pin(pair[2]) then return false end
  end
  return true
end

-- Adds the pair of slots at two tokens to `slots`, or compares the tokens if they are not slots.
local function tokens_match(view, i, j, slots)
  view:spend(TOKEN_STEPS)
  local slot, other = view.tokens.slot[i], view.tokens.slot[j]
  if slot and other then
    slots[#slots + 1] = { slot, other }
    return true
  end
  return not (slot or other) and (view:word(i) or view:token_text(i)) == (view:word(j) or view:token_text(j))
end

-- Lists the pairs of slots that must have the same text, or gives nil if other tokens differ.
local function align(view, a, b)
  local references, slots, i, j = references_by_token(view), {}, a.first, b.first
  local sublinks = sublinks_by_token(view)
  while i <= a.last and j <= b.last do
    local query, other = sublinks[i], sublinks[j]
    if references[i] or references[j] then
      if not same_reference(references[i], references[j]) then return nil end
      i, j = view:span(references[i]).last, view:span(references[j]).last
    elseif query or other then
      if not (query and other) or (query.repeats or query) ~= (other.repeats or other) then return nil end
      i, j = view.partner[i], view.partner[j]
    elseif not tokens_match(view, i, j, slots) then
      return nil
    end
    i, j = i + 1, j + 1
  end
  return i > a.last and j > b.last and slots or nil
end

---Whether two runs of tokens are the same, spacing and the case of words aside. Pins as `same` does.
---@param view moonshard.Statement
---@param a moonshard.Span
---@param b moonshard.Span
---@return boolean
function equality.same_text(view, a, b)
  if a.last - a.first ~= b.last - b.first then return false end
  local slots = {}
  for offset = 0, a.last - a.first do
    if not tokens_match(view, a.first + offset, b.first + offset, slots) then return false end
  end
  return pin_alike(view, slots)
end

---Pins the literals that it has to compare.
---@param view moonshard.Statement
---@param a moonshard.Node
---@param b moonshard.Node
---@return boolean
function equality.same(view, a, b)
  if a == b then return true end
  view:spend(1)
  if a.tag ~= b.tag or not view.token_at[a.at] or not view.token_at[b.at] then return false end
  local slots = align(view, view:span(a), view:span(b))
  return slots ~= nil and pin_alike(view, slots)
end

return equality
