-- Tells whether two expressions are the same one written twice. It may say no when they are; never yes when not.
local tree = require "moonshard.sql.tree"

local equality = {}

---@param column moonshard.Column
---@return moonshard.Column column the same one as its own FROM item has it, rather than a join
function equality.unjoined(column)
  while column.from and column.item and column.item.kind == "join" and not column.sides do
    column = column.from
  end
  return column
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

-- Lists the pairs of slots that must have the same text, or gives nil if other tokens differ.
local function align(view, a, b)
  local references, slots, i, j = references_by_token(view), {}, a.first, b.first
  while i <= a.last and j <= b.last do
    local slot, other = view.tokens.slot[i], view.tokens.slot[j]
    if references[i] or references[j] then
      if not same_reference(references[i], references[j]) then return nil end
      i, j = view:span(references[i]).last, view:span(references[j]).last
    elseif slot and other then
      slots[#slots + 1] = { slot, other }
    elseif slot or other or (view:word(i) or view:token_text(i)) ~= (view:word(j) or view:token_text(j)) then
      return nil
    end
    i, j = i + 1, j + 1
  end
  return i > a.last and j > b.last and slots or nil
end

local function is_sublink(node)
  return node.tag == "SubLink"
end

---Pins the literals that it has to compare.
---@param view moonshard.View
---@param a moonshard.Node
---@param b moonshard.Node
---@return boolean
function equality.same(view, a, b)
  if a == b then return true end
  if a.tag ~= b.tag or not view.token_at[a.at] or not view.token_at[b.at] then return false end
  local slots = align(view, view:span(a), view:span(b))
  if not slots or tree.find(a, is_sublink) then return false end
  for _, pair in ipairs(slots) do
    if view:pin(pair[1]) ~= view:pin(pair[2]) then return false end
  end
  return true
end

return equality
