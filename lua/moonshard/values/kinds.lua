-- The metatables that say what a Lua table stands for, which its contents cannot: `{}` may be `[]` or `{}` in JSON.

local kinds = {
  ARRAY = {}, -- an SQL array, or a result's rows
  BYTEA_ARRAY = {}, -- an SQL array whose strings are bytes
  JSON_ARRAY = {},
  JSON_OBJECT = {},
  NUMBER = {}, -- `{ text = "..." }`: a JSON number of which a Lua number would lose digits
}

function kinds.NUMBER.__tostring(number)
  return number.text
end

function kinds.NUMBER.__concat(left, right)
  return tostring(left) .. tostring(right)
end

function kinds.NUMBER.__eq(left, right)
  return left.text == right.text
end

---@param is_bytea table<string, boolean> by column name
---@return table kind of a row in which those columns hold bytes
function kinds.row(is_bytea)
  return { is_bytea = is_bytea }
end

return kinds
