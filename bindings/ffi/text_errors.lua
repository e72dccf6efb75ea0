-- Turns the failures of the core's text modules into the engine's errors. Internal.
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"

local text_errors = {}

---Raises an error that points at a place in the statement.
---@param name string a key of `errors.sqlstate`
---@param message string
---@param text string
---@param offset integer in bytes; negative if unknown
function text_errors.raise_at(name, message, text, offset)
  local failure = errors.new(errors.sqlstate[name], message)
  if offset >= 0 then failure.position = select(2, text:sub(1, offset):gsub("[^\128-\191]", "")) + 1 end
  error(failure, 0)
end

---Raises unless PostgreSQL accepts the bytes as text.
---@param text string
function text_errors.check_encoding(text)
  local valid = tonumber(core.ms_lex_valid_prefix(text, #text))
  if valid == #text then return end
  errors.raise("bad_encoding", 'invalid byte sequence for encoding "UTF8": 0x%02x', text:byte(valid + 1))
end

---Raises for a status that needs no more context.
---@param status integer
function text_errors.raise(status)
  if status == core.MS_TEXT_NO_MEMORY then
    errors.raise("out_of_memory", "out of memory")
  elseif status == core.MS_TEXT_TOO_LONG then
    errors.raise("limit_exceeded", "statement is too long")
  elseif status == core.MS_TEXT_TOO_MANY_TOKENS then
    errors.raise("too_complex", "statement has more than %d tokens outside lists of literals", core.MS_PARSE_MAX_TOKENS)
  elseif status == core.MS_TEXT_OPERATOR_RUN then
    errors.raise("too_complex", "more than %d operator characters in a row", core.MS_PARSE_MAX_OPERATOR_RUN)
  end
  error("no such span, item or parameter in the text scanned last", 3)
end

return text_errors
