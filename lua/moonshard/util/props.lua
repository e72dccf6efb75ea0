-- Checks settings against a schema and converts them from text, which is how YAML delivers them.
local sorted_keys = require("moonshard.util.collections").sorted_keys
local suggest = require "moonshard.util.suggest"

local props = {}

---@class moonshard.PropSchema
---@field type "integer"|"number"|"string"|"boolean"
---@field min? number
---@field max? number
---@field default? any
---@field required? boolean
---@field one_of? any[] strings match in any case, and arrive as spelt here

local BOOLEANS = { ["true"] = true, yes = true, on = true, ["false"] = false, no = false, off = false }

local function to_number(value)
  if type(value) == "string" then value = value:find("^[-+]?[%d.][-+%d.eE]*$") and tonumber(value) end
  if type(value) == "number" and math.abs(value) < math.huge then return value end
  return nil, "must be a number"
end

local converters = { number = to_number }

function converters.integer(value)
  if type(value) == "string" then
    -- YAML 1.1 readers take 010 for eight, so one file would mean two things.
    if value:find("^[-+]?0%d+$") then return nil, "must be written without leading zeros" end
    value = value:find("^[-+]?%d+$") and tonumber(value)
  end
  if type(value) ~= "number" or value % 1 ~= 0 then return nil, "must be an integer" end
  if math.abs(value) >= 2 ^ 53 then return nil, "must be smaller than 2^53" end
  return value
end

function converters.string(value)
  if type(value) == "string" then return value end
  return nil, "must be a string"
end

function converters.boolean(value)
  if type(value) == "string" then value = BOOLEANS[value:lower()] end
  if type(value) == "boolean" then return value end
  return nil, "must be true or false"
end

local function choose(value, choices)
  for _, choice in ipairs(choices) do
    if choice == value or (type(value) == "string" and tostring(choice):lower() == value:lower()) then return choice end
  end
  return nil, "must be one of " .. table.concat(choices, ", ")
end

---@param schema moonshard.PropSchema
---@param given any
---@return any value
---@return string|nil complaint such as "must be an integer"
function props.convert(schema, given)
  local value, complaint = converters[schema.type](given)
  if complaint then return nil, complaint end
  if schema.min and value < schema.min then return nil, ("must be at least %.17g"):format(schema.min) end
  if schema.max and value > schema.max then return nil, ("must be at most %.17g"):format(schema.max) end
  if schema.one_of then return choose(value, schema.one_of) end
  return value
end

---Values are left out of the problems, since a prop may be a secret.
---@param schemas table<string, moonshard.PropSchema>
---@param given table<string, any>
---@return table<string, any> values
---@return { name: string, message: string }[] problems
function props.check(schemas, given)
  local values, problems, names = {}, {}, sorted_keys(schemas)
  local function problem(name, format, ...)
    problems[#problems + 1] = { name = name, message = format:format(name, ...) }
  end
  for _, name in ipairs(sorted_keys(given)) do
    if not schemas[name] then problem(name, 'unknown prop "%s"%s', suggest.advice(name, names)) end
  end
  for _, name in ipairs(names) do
    local schema = schemas[name]
    if given[name] ~= nil then
      local value, complaint = props.convert(schema, given[name])
      values[name] = value
      if complaint then problem(name, 'prop "%s" %s', complaint) end
    elseif schema.required then
      problem(name, 'prop "%s" is required')
    else
      values[name] = schema.default
    end
  end
  return values, problems
end

local SCHEMA_FIELDS = { type = true, min = true, max = true, default = true, required = true, one_of = true }

local function schema_fault(schema)
  if type(schema) ~= "table" or not converters[schema.type] then
    return "needs a type: integer, number, string or boolean"
  end
  for _, field in ipairs(sorted_keys(schema)) do
    if not SCHEMA_FIELDS[field] then
      return ('has an unknown field "%s"%s'):format(field, suggest.advice(tostring(field), sorted_keys(SCHEMA_FIELDS)))
    end
  end
  if (schema.min or schema.max) and schema.type ~= "integer" and schema.type ~= "number" then
    return "has a min or max but is not a number"
  end
  if schema.default == nil then return nil end
  local _, complaint = props.convert(schema, schema.default)
  return complaint and "has a default that " .. complaint
end

---Says what is wrong with the schemas themselves, if anything.
---@param schemas table<string, moonshard.PropSchema>
---@return string|nil
function props.fault(schemas)
  for _, name in ipairs(sorted_keys(schemas)) do
    local fault = schema_fault(schemas[name])
    if fault then return ('prop "%s" %s'):format(name, fault) end
  end
end

return props
