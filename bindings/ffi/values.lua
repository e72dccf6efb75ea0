-- Builds Lua tables from JSON and from the text of arrays, and quotes JSON strings. The core reads every byte.
local clear_table = require "table.clear"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"
local kinds = require "moonshard.values.kinds"
local new_table = require "table.new"
local null = require "moonshard.util.null"

local values = {}

local STRING, NUMBER, NULL, TRUE = core.MS_VALUE_STRING, core.MS_VALUE_NUMBER, core.MS_VALUE_NULL, core.MS_VALUE_TRUE
local ARRAY, OBJECT, LONG_NUMBER = core.MS_VALUE_ARRAY, core.MS_VALUE_OBJECT, core.MS_VALUE_LONG_NUMBER
local JSON_OBJECT, JSON_ARRAY, EXACT_NUMBER = kinds.JSON_OBJECT, kinds.JSON_ARRAY, kinds.NUMBER
local KEPT_INPUT_SIZE = 64 * 1024

-- Shared by all calls: nothing yields, and no user's code runs, between filling and reading them.
local parsed = ffi.new("ms_values") --[[@as any]]
local holder, open = {}, {}

local function build(size, array_kind)
  local nodes, text = parsed.nodes, parsed.text
  open[1] = holder
  for i = 0, parsed.count - 1 do
    local node = nodes[i]
    local kind, depth = node.kind, node.depth
    local value
    if kind == STRING then
      value = ffi.string(text + node.start, node.size)
    elseif kind == NUMBER then
      value = node.number
    elseif kind == OBJECT then
      value = setmetatable(new_table(0, node.size), JSON_OBJECT)
      open[depth + 1] = value
    elseif kind == ARRAY then
      value = setmetatable(new_table(node.size, 0), array_kind)
      open[depth + 1] = value
    elseif kind == NULL then
      value = null
    elseif kind == LONG_NUMBER then
      value = setmetatable({ text = ffi.string(text + node.start, node.size) }, EXACT_NUMBER)
    else
      value = kind == TRUE
    end
    if node.position > 0 then
      open[depth][node.position] = value
    else
      open[depth][ffi.string(text + node.key, node.key_size)] = value
    end
  end
  local whole = holder[1]
  holder[1] = false
  clear_table(open)
  if size > KEPT_INPUT_SIZE then core.ms_values_free(parsed) end
  return whole
end

local function fail(what)
  local offset = parsed.failed_at
  core.ms_values_free(parsed)
  if offset < 0 then errors.raise("out_of_memory", "there is not enough memory to decode the %s", what) end
  error(errors.new("22P02", ("malformed %s at byte %d"):format(what, offset + 1)), 0)
end

---Raises if the text is not JSON.
---@param text string|ffi.cdata*
---@param size? integer of a text that is a pointer
---@return any
function values.json(text, size)
  size = size or #text
  if not core.ms_values_read_json(parsed, text, size) then fail("JSON") end
  return (build(size, JSON_ARRAY))
end

---@param text string|ffi.cdata* as PostgreSQL prints an array
---@param delimiter integer the byte between its elements
---@param has_integers boolean make numbers of elements that are integers of at most 14 digits
---@param kind table the metatable of the lists
---@param size? integer of a text that is a pointer
---@return table list of texts and NULLs, or of more lists
function values.array(text, delimiter, has_integers, kind, size)
  size = size or #text
  if not core.ms_values_read_array(parsed, text, size, delimiter, has_integers) then fail("array") end
  return (build(size, kind))
end

---@param output string.buffer
---@param text string
---@return boolean written false if it is not UTF-8
function values.put_json_string(output, text)
  local size = tonumber(core.ms_values_quote_json(text, #text, nil)) --[[@as integer]]
  if size == 0 then return false end
  output:commit(tonumber(core.ms_values_quote_json(text, #text, (output:reserve(size)))) --[[@as integer]])
  return true
end

return values
