-- Turns a type as written into what pg_catalog would record for it.
local quote = require "moonshard.sql.quote"
local tree = require "moonshard.sql.tree"

local types = {}

local SERIALS = {
  smallserial = "int2", serial2 = "int2", serial = "int4", serial4 = "int4", bigserial = "int8", serial8 = "int8",
}

-- The modifier goes at %s.
local SPELLINGS = {
  bit = "bit%s", bool = "boolean", bpchar = "character%s", float4 = "real", float8 = "double precision",
  int2 = "smallint", int4 = "integer", int8 = "bigint", interval = "interval", numeric = "numeric%s",
  time = "time%s without time zone", timestamp = "timestamp%s without time zone",
  timestamptz = "timestamp%s with time zone", timetz = "time%s with time zone", varbit = "bit varying%s",
  varchar = "character varying%s",
}

local HEADER = 4

local function modifiers_of(statement, type_name)
  local numbers = {}
  for i, node in ipairs(type_name.typmods or {}) do
    -- The parser's output omits zero and negative integers.
    local digits = node.location and statement.text:match("^%-%s*(%d+)", node.location + 1)
    numbers[i] = node.ival and node.ival.ival or (digits and -tonumber(digits)) or 0
  end
  return numbers
end

local function typmod_of(name, numbers)
  if not numbers[1] or not SPELLINGS[name] then return -1 end
  if name == "numeric" then return numbers[1] * 65536 + (numbers[2] or 0) % 2048 + HEADER end
  if name == "interval" then return numbers[1] * 65536 + (numbers[2] or 65535) end
  return numbers[1] + ((name == "varchar" or name == "bpchar") and HEADER or 0)
end

---@param parts moonshard.Node[] a possibly qualified name
---@return string sql without a schema that is on the default search path
function types.visible_name(parts)
  local path = tree.names(parts)
  local name, schema = quote.name(path[#path]), path[#path - 1]
  return (schema and schema ~= "public" and schema ~= "pg_catalog") and quote.name(schema) .. "." .. name or name
end

-- Only its text tells which fields an interval has, or what an extension's modifier means.
local function written_modifier(statement, type_name)
  local first, last = statement.tokens.stop[statement.token_at[type_name.location]], statement:span(type_name).last
  local written = statement.text:sub(first + 1, statement.tokens.stop[last])
  return (written:lower():gsub("^%s*%.[^(]*", ""):gsub("%s*%[.*", ""))
end

---@param statement moonshard.Statement
---@param type_name moonshard.Node
---@return { type: string, type_sql: string, typmod: integer }
---@return boolean is_serial
function types.read(statement, type_name)
  local builtin = tree.builtin_name(type_name.names)
  local name = SERIALS[builtin] or type_name.names[#type_name.names].sval
  local numbers, spelling = modifiers_of(statement, type_name), builtin and SPELLINGS[name]
  if name == "numeric" and numbers[1] then numbers[2] = numbers[2] or 0 end
  local sql = spelling and spelling:format(numbers[1] and "(" .. table.concat(numbers, ",") .. ")" or "")
  sql = sql or types.visible_name(type_name.names)
  if name == "bpchar" and not numbers[1] then sql = "bpchar" end
  if numbers[1] and (name == "interval" or not spelling) then sql = sql .. written_modifier(statement, type_name) end
  local typmod = typmod_of(name, numbers)
  if type_name.arrayBounds then name, sql = "_" .. name, sql .. "[]" end
  return { type = name, type_sql = sql, typmod = typmod }, SERIALS[builtin] ~= nil
end

return types
