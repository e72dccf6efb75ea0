-- Takes a JDBC or postgresql:// URL apart. No message repeats the URL, which may hold a password.
local url = {}

---@class moonshard.Url
---@field host? string several are separated by commas
---@field port? string likewise
---@field database? string
---@field user? string
---@field password? string
---@field parameters { name: string, value: string, may_be_secret: boolean }[]

local EXPECTED = "must look like postgresql://host:port/database or jdbc:postgresql://host:port/database"

local function decode(text)
  if not text or text == "" then return nil end
  return (text:gsub("%%(%x%x)", function(hex) return string.char(tonumber(hex, 16)) end))
end

local function split_authority(authority, parts)
  local credentials, address = authority:match "^(.*)@(.*)$"
  if credentials then
    local user, password = credentials:match "^([^:]*):?(.*)$"
    parts.user, parts.password = decode(user), decode(password)
  end
  local hosts, ports = {}, {}
  for item in ((address or authority) .. ","):gmatch "([^,]*)," do
    local host, rest = item:match "^%[([^%]]+)%](.*)$"
    if not host then host, rest = item:match "^([^:%[%]%s]*)(.*)$" end
    if rest ~= "" and not rest:find "^:" then return EXPECTED end
    hosts[#hosts + 1], ports[#ports + 1] = host, rest:sub(2)
  end
  parts.host, parts.port = decode(table.concat(hosts, ",")), decode(table.concat(ports, ","))
end

---@param text string
---@return moonshard.Url|nil
---@return string|nil complaint
function url.parse(text)
  local jdbc = text:match "^jdbc:postgresql:(.*)$"
  local rest = jdbc or text:match "^postgresql:(//.*)$" or text:match "^postgres:(//.*)$"
  if not rest then return nil, EXPECTED end
  if rest:gsub("%%%x%x", ""):find("%", 1, true) or rest:find("%00", 1, true) then
    return nil, "has a bad % escape; write a percent sign as %25"
  end
  -- The JDBC driver reads a plus sign as a space; libpq does not.
  if jdbc then rest = rest:gsub("%+", " ") end
  local location, query = rest:match "^([^?]*)%??(.*)$"
  -- Otherwise the rest of a password with a raw / or ? would be read as a database or parameter, and shown in errors.
  if location:gsub("^//[^/]*", ""):find "@" or ("&" .. query):find "&[^=&]*@" then
    return nil, "has a stray @; percent-encode any @, / or ? in a name or password"
  end
  if rest:gsub("^//[^/?]*@", ""):lower():find "[^?&%a]password=" then
    return nil, "has a password in the wrong place; parameters follow a ? and are separated by &"
  end
  local may_be_secret = query:find "@" ~= nil
  local parts = { parameters = {} }
  local authority, database = location:match "^//([^/]*)/?(.*)$"
  local complaint = authority and split_authority(authority, parts)
  if complaint then return nil, complaint end
  parts.database = decode(database or location:gsub("^/$", ""))
  for pair in query:gmatch "[^&]+" do
    local name, value = pair:match "^([^=]*)=?(.*)$"
    name = decode(name) or ""
    table.insert(parts.parameters, { name = name, value = decode(value) or "", may_be_secret = may_be_secret })
    may_be_secret = may_be_secret or name == "password" or name == "sslpassword"
  end
  return parts
end

return url
