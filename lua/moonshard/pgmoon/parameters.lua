-- Gives each parameter the type that pgmoon would declare, since SQL such as `SELECT $1 + $1` depends on it.
local null = require "moonshard.util.null"
local numbers = require "moonshard.pgmoon.numbers"
local value = require "moonshard.util.value"

local parameters = {}

local INFERRED, BOOL, INT8, TEXT, NUMERIC = 0, 16, 20, 25, 1700

---The default of `pg.type_serializers`: by Lua type, functions that give an OID and a text, or nil and a message.
---@type table<string, fun(client: moonshard.pgmoon.Client, item: any): integer?, string?>
parameters.SERIALIZERS = {
  boolean = function(_, item) return BOOL, item and "t" or "f" end,
  cdata = function(_, item) return INT8, value.text(item) end,
  number = function(_, item) return numbers.is_long(item) and INFERRED or NUMERIC, value.text(item) end,
  string = function(_, item) return numbers.is_long(item) and INFERRED or TEXT, item end,
  table = function(client, item)
    local serialize = (getmetatable(item) or item).pgmoon_serialize
    if serialize then return serialize(item, client) end
    return nil, "table does not implement pgmoon_serialize, can't serialize"
  end,
}

---@param client moonshard.pgmoon.Client
---@param sql string
---@param ... any
---@return any[]? texts with `moonshard.null` for NULL
---@return table<integer, integer>|string|nil types of those that have one; or, with no texts, a message
function parameters.serialize(client, sql, ...)
  local given, count, texts, types = { ... }, select("#", ...), {}, {}
  -- PostgreSQL ignores declared parameters that the statement does not use. The engine would reject them.
  while count > 0 and not sql:find("%$0*" .. count .. "%f[%D]") do count = count - 1 end
  for i = 1, count do
    local item = given[i]
    if type(item) == "nil" or rawequal(item, client.NULL) or rawequal(item, null) then
      texts[i] = null
    else
      local serializer, oid, text = client.type_serializers[type(item)], nil, nil
      if serializer then oid, text = serializer(client, item) end
      if not (oid and type(text) == "string") then
        return nil, ("pgmoon: param %d: %s"):format(i, text or ("a %s cannot be a parameter"):format(type(item)))
      end
      texts[i], types[i] = text, oid ~= INFERRED and oid or nil
    end
  end
  return texts, next(types) and types or nil
end

return parameters
