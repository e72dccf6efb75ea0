-- A statement's cache key and literal slots. All of it describes the text scanned last. Internal.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"
local text_errors = require "moonshard.ffi.text_errors"

local ffi_string, sub = ffi.string, string.sub

local OK = core.MS_TEXT_OK
local INTEGER, DECIMAL = core.MS_SHAPE_INTEGER, core.MS_SHAPE_DECIMAL
local STRING, PARAM = core.MS_SHAPE_STRING, core.MS_SHAPE_PARAM
local LARGEST_EXACT = 9007199254740992LL

---@type any the core's ms_shape
local state = ffi.new "ms_shape"

-- The core points into `held`, which must therefore stay referenced, even after a failed scan.
local held, scanned = "", false

local shape = {
  state = state,
  INTEGER = INTEGER,
  DECIMAL = DECIMAL,
  STRING = STRING,
  PARAM = PARAM,
  NULL = core.MS_SHAPE_NULL,
  TRUE = core.MS_SHAPE_TRUE,
  FALSE = core.MS_SHAPE_FALSE,
  DEFAULT = core.MS_SHAPE_DEFAULT,
  COMMENT = core.MS_SHAPE_COMMENT,
  LIST = core.MS_SHAPE_LIST,
  HASHES = core.MS_SHAPE_HASHES,
  OPEN_LISTS = string.char(core.MS_SHAPE_OPEN_LISTS),
}

local UNTERMINATED = {
  { "^/", "/* comment" },
  { "^%$", "dollar-quoted string" },
  { '^[uU]?&?"', "quoted identifier" },
  { "^[bB]", "bit string literal" },
  { "^[xX]", "hexadecimal string literal" },
  { "", "quoted string" },
}

---@param status integer
local function fail(status)
  local offset = state.fault.start
  local near = sub(held, offset + 1, state.fault.stop)
  if status == core.MS_TEXT_BAD_ENCODING then
    text_errors.check_encoding(held)
  elseif status == core.MS_TEXT_BAD_PARAM then
    text_errors.raise_at("undefined_parameter", "there is no parameter " .. near, held, offset)
  elseif status == core.MS_TEXT_UNTERMINATED then
    for _, form in ipairs(UNTERMINATED) do
      if near:find(form[1]) then
        text_errors.raise_at("syntax", ('unterminated %s at or near "%s"'):format(form[2], near), held, offset)
      end
    end
  end
  text_errors.raise(status)
end

---@param text string
---@return integer status
local function try_scan(text)
  local status = core.ms_shape_scan(state, text, #text)
  held, scanned = text, status == OK
  return status
end

---@param text string
local function scan(text)
  local status = try_scan(text)
  if status ~= OK then fail(status) end
end

---@param text string
---@return boolean scanned false where `scan` would raise
function shape.try_scan(text)
  return (scanned and text == held) or try_scan(text) == OK
end

---@return string key of the text scanned last
function shape.key()
  return (ffi_string(state.key, state.key_length))
end

---@param key string
---@return boolean
function shape.has_key(key)
  return (core.ms_shape_has_key(state, key, #key))
end

---@param text string
---@return string key equal for texts that differ only inside their slots
function shape.scan(text)
  scan(text)
  return (ffi_string(state.key, state.key_length))
end

---Makes `text` the text scanned last. Another coroutine may have scanned during a yield.
---@param text string
function shape.ensure(text)
  if text ~= held or not scanned then scan(text) end
end

---@param index integer
---@return integer kind
---@return integer|string|nil value nil for a keyword, and for a string that PostgreSQL would reject
function shape.cell(index)
  if index < 0 or index >= state.cell_count then error("no such cell in the text scanned last", 2) end
  local cell = state.cells[index]
  local kind = cell.kind
  if kind == INTEGER or kind == PARAM then
    local value = cell.value
    if value > LARGEST_EXACT or value < -LARGEST_EXACT then return kind, value end
    return kind, tonumber(value)
  elseif kind == STRING then
    local status = core.ms_shape_string(state, index)
    if status == OK then return kind, ffi_string(state.string, state.string_length) end
    if status ~= core.MS_TEXT_BAD_ESCAPE then text_errors.raise(status) end
  elseif kind == DECIMAL then
    return kind, sub(held, cell.start + 1, cell.stop)
  end
  return kind, nil
end

---@param number integer
---@return string
function shape.slot_text(number)
  if number < 0 or number > state.slot_count then error("no such slot in the text scanned last", 2) end
  local slot = state.slots[number]
  return (sub(held, slot.start + 1, slot.stop))
end

---The top-level statements, with their comments and without the `;` or the blanks around them.
---@param text string
---@return { start: integer, stop: integer }[]
function shape.split(text)
  shape.ensure(text)
  local spans = {}
  for i = 1, state.statements do
    local span = state.statement_spans[i - 1]
    spans[i] = { start = span.start, stop = span.stop }
  end
  return spans
end

return shape
