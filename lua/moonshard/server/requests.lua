-- Decodes the bodies of Parse, Bind and Execute. The core has already checked their layout.
local null = require "moonshard.util.null"

local requests = {}

local byte, find, sub = string.byte, string.find, string.sub
local UNKNOWN = 705

local function text_at(body, at)
  if byte(body, at) == 0 then return "", at + 1 end
  local stop = find(body, "\0", at, true) --[[@as integer]]
  return sub(body, at, stop - 1), stop + 1
end

local function int16_at(body, at)
  local high, low = byte(body, at, at + 1)
  return high * 256 + low
end

local function uint32_at(body, at)
  local a, b, c, d = byte(body, at, at + 3)
  return ((a * 256 + b) * 256 + c) * 256 + d
end

---@param body string
---@return string name
---@return string text
---@return integer[]? declared the parameters' type OIDs, with 0 for one that is left open
function requests.parse(body)
  local name, at = text_at(body, 1)
  local text, after = text_at(body, at)
  local count = int16_at(body, after)
  if count == 0 then return name, text, nil end
  local declared = {}
  for i = 1, count do
    local oid = uint32_at(body, after - 2 + 4 * i)
    declared[i] = oid == UNKNOWN and 0 or oid
  end
  return name, text, declared
end

-- Gives nil for the usual ways to ask for text throughout.
local function formats_at(body, at)
  local count = int16_at(body, at)
  if count == 0 or count == 1 and int16_at(body, at + 2) == 0 then return nil, at + 2 + 2 * count end
  local codes = {}
  for i = 1, count do codes[i] = int16_at(body, at + 2 * i) end
  return codes, at + 2 + 2 * count
end

local function value_at(body, at)
  if byte(body, at) == 255 then return null, at + 4 end
  local stop = at + 4 + uint32_at(body, at)
  return sub(body, at + 4, stop - 1), stop
end

---@param body string
---@return string portal
---@return string statement
---@return (string|lightuserdata)[] values
---@return integer[]? value_formats
---@return integer[]? result_formats
function requests.bind(body)
  local portal, at = text_at(body, 1)
  local statement, formats, values
  statement, at = text_at(body, at)
  formats, at = formats_at(body, at)
  local count = int16_at(body, at)
  at, values = at + 2, { nil }
  -- A loop would end the JIT compiler's trace, so the commonest case has none.
  if count == 1 then
    values[1], at = value_at(body, at)
  else
    for i = 1, count do values[i], at = value_at(body, at) end
  end
  return portal, statement, values, formats, (formats_at(body, at))
end

---@param body string
---@return string portal
---@return integer? row_limit
function requests.execute(body)
  local portal, at = text_at(body, 1)
  local limit = uint32_at(body, at)
  return portal, limit > 0 and limit < 2 ^ 31 and limit or nil
end

return requests
