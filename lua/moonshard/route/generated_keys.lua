-- Makes the keys of an INSERT's rows, and reports those that were stored.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local text_of = require("moonshard.util.value").text
local worker_ids = require "moonshard.util.worker_ids"

local generated_keys = {}

local OUT_OF_RANGE = "22003"
-- The largest integer that each type holds exactly. A float would round a larger key, and so repeat it.
local LARGEST = { int2 = 2 ^ 15 - 1, int4 = 2 ^ 31 - 1, float4 = 2 ^ 24, float8 = 2 ^ 53 }

local function check_fits(key, insert)
  local definition, logical = insert.generated.definition, insert.target.table
  local largest = definition and LARGEST[definition.type]
  if not (definition and largest) or type(key) == "string" or key <= largest then return end
  local message = ('the key generator "%s" made %s, which is out of range for %s.%s of type %s: make the column a '
    .. "bigint, as SNOWFLAKE needs"):format(logical.key.generator_name, text_of(key), logical.name, definition.name,
    definition.type_sql)
  error(errors.new(OUT_OF_RANGE, message), 0)
end

local function make_all(call, insert, row_numbers)
  local made, listed = {}, call.generated_keys or {}
  for _, i in ipairs(row_numbers) do
    made[i] = insert.generated.generator.next()
    check_fits(made[i], insert)
    listed[#listed + 1] = made[i]
  end
  call.generated_keys = listed
  return made
end

---Also lists them in `call.generated_keys`. It may wait for a worker id, except in a preview.
---@param call moonshard.Execution
---@param insert moonshard.Insert
---@param row_numbers integer[] from 0
---@return table<integer, any> keys by row
function generated_keys.make(call, insert, row_numbers)
  if not row_numbers[1] then return {} end
  local provider = call.worker_ids or worker_ids.EXAMPLES
  return worker_ids.with(provider, make_all, call, insert, row_numbers)
end

---Leaves in `call.generated_keys` only the keys that came back in RETURNING.
---@param call moonshard.Execution
---@param insert moonshard.Insert
---@param returned any[][][] the rows of each node, whose last column is the key as text
function generated_keys.keep_stored(call, insert, returned)
  if not call.generated_keys then return end
  local definition, is_stored, kept = insert.generated.definition, {}, {}
  local read = canonical.reader(definition and definition.type or "text").text
  -- A column may print a key in another way: a uuid gains dashes, and a char(n) blanks.
  local function normal(text) return text_of(read(text) or text) or text end
  for _, rows in ipairs(returned) do
    for _, row in ipairs(rows) do
      if type(row[#row]) == "string" then is_stored[normal(row[#row])] = true end
    end
  end
  for _, key in ipairs(call.generated_keys) do
    if is_stored[normal(text_of(key))] then kept[#kept + 1] = key end
  end
  call.generated_keys = kept
end

return generated_keys
