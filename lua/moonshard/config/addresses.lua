-- A data source's hosts and ports, and the URL parameters that choose among them.
local collections = require "moonshard.util.collections"
local props = require "moonshard.util.props"

local addresses = {}

local PORT = { type = "integer", min = 1, max = 65535 }

-- By parameter, the setting that it gives and what each value means. The JDBC driver calls a server primary if a new
-- session may write, which is libpq's read-write.
local PARAMETERS = {
  target_session_attrs = { setting = "target", meanings = {
    any = "any", ["read-write"] = "read-write", ["read-only"] = "read-only", primary = "primary", standby = "standby",
    ["prefer-standby"] = "prefer-standby",
  } },
  targetServerType = { setting = "target", meanings = {
    any = "any", primary = "read-write", master = "read-write", secondary = "read-only", slave = "read-only",
    preferPrimary = "prefer-primary", preferSecondary = "prefer-standby", preferSlave = "prefer-standby",
  } },
  load_balance_hosts = { setting = "balances_hosts", meanings = { random = true, disable = false } },
  loadBalanceHosts = { setting = "balances_hosts", meanings = { ["true"] = true, ["false"] = false } },
}

addresses.PARAMETERS = collections.sorted_keys(PARAMETERS)

local function take_settings(options, complain)
  local settings = {}
  for _, name in ipairs(addresses.PARAMETERS) do
    local parameter, value = PARAMETERS[name], options[name]
    local meaning, earlier = parameter.meanings[value], settings[parameter.setting]
    if value and meaning == nil then
      complain(("has a %s that must be one of %s"):format(name,
        table.concat(collections.sorted_keys(parameter.meanings), ", ")))
    elseif value and earlier ~= nil and earlier ~= meaning then
      complain(("has a %s that contradicts its other spelling; remove one"):format(name))
    elseif value then
      settings[parameter.setting] = meaning
    end
    options[name] = nil
  end
  return settings
end

local function split(list)
  local items = {}
  for item in ((list or "") .. ","):gmatch "([^,]*)," do items[#items + 1] = item end
  return items
end

---Sets the source's address. As in libpq, one port serves all hosts, and an empty item is the default.
---@param source moonshard.Source
---@param parts moonshard.Url
---@param complain fun(complaint: string)
function addresses.apply(source, parts, complain)
  local hosts, ports, list = split(parts.host), split(parts.port), {}
  if ports[2] and #ports ~= #hosts then
    complain(("has %d ports for %d hosts; give one port for all, or one for each"):format(#ports, #hosts))
  end
  for i, host in ipairs(hosts) do
    local written = ports[i] or ports[1]
    local port, complaint = props.convert(PORT, written ~= "" and written or 5432)
    if complaint then complain("has a port that " .. complaint) end
    list[i] = { host = host ~= "" and host or "localhost", port = port }
  end
  source.host, source.port = list[1].host, list[1].port
  local settings = take_settings(source.options, complain)
  local has_own_target = (settings.target or "any") ~= "any"
  if not (list[2] or has_own_target) then return end
  -- libpq's default takes the first host that answers. A standby would then serve old rows, with no sign of it.
  source.target = settings.target == "any" and "prefer-primary" or settings.target or "primary"
  source.addresses, source.balances_hosts, source.has_own_target = list, settings.balances_hosts, has_own_target
end

---Call for a source that serves as a replica, which wants a standby unless its URL says otherwise.
---@param source moonshard.Source
function addresses.make_replica(source)
  if not source.addresses then return end
  source.is_replica, source.target = true, source.has_own_target and source.target or "prefer-standby"
end

---@param source moonshard.Source
---@return string hosts with their ports, as a URL lists them
function addresses.text(source)
  return table.concat(collections.map(source.addresses or { source }, function(address)
    return ("%s:%s"):format(address.host, address.port)
  end), ",")
end

---@param a moonshard.Source
---@param b moonshard.Source
---@return boolean is_same_database they have a host and port in common, and one database name
function addresses.overlap(a, b)
  return a.database == b.database and collections.any(a.addresses or { a }, function(one)
    return collections.any(b.addresses or { b }, function(other)
      return one.host == other.host and one.port == other.port
    end)
  end)
end

return addresses
