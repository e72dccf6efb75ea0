-- The protocol messages for short statements without parameters, such as BEGIN, which recur and so are encoded once.
local buffer = require "string.buffer"
local wire = require "moonshard.ffi.wire"

local encoded = {}

local LONGEST_TEXT, MOST_TEXTS = 64, 512
local UNNAMED, NO_PARAMS = "", {}

local scratch = buffer.new()

local function cached(encode)
  local bytes_of, count = {}, 0
  ---@param text string
  ---@return string? bytes nil if the text is too long to keep
  return function(text)
    local bytes = bytes_of[text]
    if bytes or #text > LONGEST_TEXT then return bytes end
    if count == MOST_TEXTS then bytes_of, count = {}, 0 end
    encode(scratch:reset(), text)
    bytes = scratch:get()
    bytes_of[text], count = bytes, count + 1
    return bytes
  end
end

---Parse, for SQL.
encoded.analysis = cached(function(out, sql) wire.parse(out, UNNAMED, sql, nil, 0) end)

---Parse, Bind, Describe and Execute, for SQL.
encoded.statement = cached(function(out, sql)
  wire.parse(out, UNNAMED, sql, nil, 0)
  wire.bind(out, UNNAMED, UNNAMED, NO_PARAMS, 0)
  wire.describe(out, "P", UNNAMED)
  wire.execute(out, UNNAMED, 0)
end)

---Bind, for a prepared statement.
---@param name string
---@return string bytes
function encoded.bind(name)
  wire.bind(scratch:reset(), UNNAMED, name, NO_PARAMS, 0)
  return scratch:get()
end

---Bind and Execute, for a prepared statement.
---@param name string
---@return string bytes
function encoded.run(name)
  wire.bind(scratch:reset(), UNNAMED, name, NO_PARAMS, 0)
  wire.execute(scratch, UNNAMED, 0)
  return scratch:get()
end

return encoded
