-- Shows a table as statements name it, when a decorator stores some of its columns under other names.
--   stored (id, card_cipher, card_lookup)  ->  logical (id, card)
local map = require("moonshard.util.collections").map

---@class moonshard.LogicalColumn
---@field name string
---@field stored { column: string }[] the columns that hold it. It takes the place and the type of the first.

---@param columns moonshard.LogicalColumn[]
---@param relation moonshard.Relation
---@return moonshard.Relation
return function(columns, relation)
  local logical_of, shown_as = {}, {}
  for _, column in ipairs(columns) do
    for _, stored in ipairs(column.stored) do
      logical_of[stored.column] = column.name
    end
    shown_as[column.stored[1].column] = column.name
  end
  local logical = setmetatable({ columns = {}, column_named = {}, indexes = {} }, { __index = relation })
  for _, definition in ipairs(relation.columns) do
    local name = shown_as[definition.name] or (not logical_of[definition.name] and definition.name)
    if name then
      logical.column_named[name] = setmetatable({ name = name }, { __index = definition })
      table.insert(logical.columns, logical.column_named[name])
    end
  end
  logical.stored_key = relation.primary_key
  logical.primary_key = relation.primary_key
    and map(relation.primary_key, function(name) return logical_of[name] or name end)
  return logical
end
