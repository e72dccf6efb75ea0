-- The counterpart of `pgmoon.hstore`.
local NULL = require "moonshard.pgmoon.null"
local escape = require "moonshard.pgmoon.escape"
local null = require "moonshard.util.null"
local value = require "moonshard.util.value"

local hstore = {}

local Hstore = {}

hstore.PostgresHstore = setmetatable({ __base = Hstore }, {
  __call = function(_, fields) return setmetatable(fields, Hstore) end,
})

local function element(item)
  if item == NULL or item == null then return "NULL" end
  return escape.element(assert(value.text(item)))
end

---@param fields table
---@param escape_literal? fun(text: string): string
---@return string sql
function hstore.encode_hstore(fields, escape_literal)
  local entries = {}
  for key, item in pairs(fields) do entries[#entries + 1] = element(key) .. "=>" .. element(item) end
  return (escape_literal or escape.literal)(table.concat(entries, ", "))
end

local function malformed(at)
  error(("malformed hstore at byte %d"):format(at), 0)
end

local function after(text, at, expected)
  if text:sub(at, at + #expected - 1) ~= expected then malformed(at) end
  return at + #expected
end

---@return string content of the quoted string that starts at `at`
---@return integer next position
local function read_quoted(text, at)
  local first = after(text, at, '"')
  local stop = text:find('["\\]', first)
  while stop and text:sub(stop, stop) == "\\" do stop = text:find('["\\]', stop + 2) end
  if not stop then malformed(at) end
  return text:sub(first, stop - 1):gsub("\\(.)", "%1"), stop + 1
end

---@param text string as a server prints an hstore
---@param _? any pgmoon ignores this too
---@param client? { NULL: any }
---@return table
function hstore.decode_hstore(text, _, client)
  local fields, at = {}, 1
  while at <= #text do
    local key
    key, at = read_quoted(text, at == 1 and 1 or after(text, at, ", "))
    at = after(text, at, "=>")
    if text:sub(at, at + 3) == "NULL" then
      fields[key], at = client and client.NULL or NULL, at + 4
    else
      fields[key], at = read_quoted(text, at)
    end
  end
  return setmetatable(fields, Hstore)
end

return hstore
