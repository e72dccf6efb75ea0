-- libpg_query's own scanner, as the reference for the core's lexer.
local ffi = require "ffi"

-- `length` is an int or a size_t, depending on the build; the low half is the same on a little-endian machine.
ffi.cdef [[
typedef struct { unsigned length; char *data; char *stderr_buffer; void *error; } spec_scan_result;
spec_scan_result pg_query_scan(const char *text);
void pg_query_free_scan_result(spec_scan_result result);
]]
local library = ffi.load "pg_query"

local function varint(bytes, at)
  local value, scale = 0, 1
  repeat
    local byte = bytes:byte(at)
    value, scale, at = value + byte % 128 * scale, scale * 128, at + 1
  until byte < 128
  return value, at
end

-- A protobuf message of integers by field number, with its nested messages in `nested`.
local function decode(bytes)
  local message, at = { nested = {} }, 1
  while at <= #bytes do
    local tag, value
    tag, at = varint(bytes, at)
    value, at = varint(bytes, at)
    if tag % 8 == 2 then
      table.insert(message.nested, decode(bytes:sub(at, at + value - 1)))
      at = at + value
    else
      message[tag / 8] = value
    end
  end
  return message
end

-- The tokens, as { start, stop, code, keyword }; nil if the scanner rejects the text.
return function(text)
  local result = library.pg_query_scan(text)
  local bytes = result.error == nil and ffi.string(result.data, result.length)
  library.pg_query_free_scan_result(result)
  if not bytes then return nil end
  local tokens = {}
  for i, token in ipairs(decode(bytes).nested) do
    tokens[i] = { start = token[1] or 0, stop = token[2] or 0, code = token[4], keyword = token[5] ~= nil }
  end
  return tokens
end
