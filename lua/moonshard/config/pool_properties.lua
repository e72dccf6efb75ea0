-- The keys beside a data source's URL that belong to a Java pool or driver. Most are ignored, but never one that asks
-- for TLS or chooses a host or schema: that is either honoured like the URL's parameter, or stops the load.
local any = require("moonshard.util.collections").any
local form = require "moonshard.config.form"
local quote = require "moonshard.sql.quote"

local pool_properties = {}

-- By key, in lower case and without punctuation, the URL parameter that it stands for.
local PARAMETER_FOR = {
  ssl = "ssl", sslmode = "sslmode", sslrootcert = "sslrootcert", usessl = "useSSL", requiressl = "useSSL",
  currentschema = "currentSchema", schema = "currentSchema", defaultschema = "currentSchema", options = "options",
  sslcert = "sslcert", sslkey = "sslkey", sslpassword = "sslpassword", targetservertype = "targetServerType",
  targetsessionattrs = "target_session_attrs", loadbalancehosts = "loadBalanceHosts",
}
-- These give one schema's exact name, where currentSchema is a search_path.
local IS_NAME = { schema = true, defaultschema = true }
-- "ssl" must start a word: "accessLog" and "classLoader" have nothing to do with it.
local WEIGHTY = {
  "%f[%a][Ss]sl", "SSL", "%lSsl", "%f[%a][Tt]ls", "TLS", "%lTls", "[Ss]chema", "[Ss]earch.?[Pp]ath", "[Cc]ertificate",
  "[Tt]rust.?[Ss]tore", "[Cc]hannel.?[Bb]inding", "[Gg]ss.?[Ee]nc", "[Ii]nit.?[Ss]ql", "[Cc]onnect%a*.?[Pp]roperties",
}

-- `dataSource.ssl-mode` is `sslmode`.
local function plain(key)
  return (key:lower():gsub("^datasource%.", ""):gsub("[-_]", ""))
end

local function is_weighty(key)
  return any(WEIGHTY, function(pattern) return key:find(pattern) end)
end

local function take(found, entry, report, path)
  local key = plain(entry.key)
  local value = form.string.read(entry.value, report, path, entry.line)
  if not value then return end
  value = IS_NAME[key] and quote.name(value) or value
  found[#found + 1] = { name = PARAMETER_FOR[key], value = value, key = entry.key, line = entry.line }
end

-- A pool's keys may be nested, as in `hikari: {data-source-properties: {sslmode: require}}`.
local function collect(found, node, report, path, is_known)
  for _, entry in ipairs(node.entries or {}) do
    local below = path .. "." .. entry.key
    if PARAMETER_FOR[plain(entry.key)] then
      take(found, entry, report, below)
    elseif is_weighty(entry.key) and not (is_known and is_known[entry.key]) then
      report:problem(entry.line, "%s is not supported, and is not safe to ignore; the settings for TLS and schemas "
        .. "are sslmode, sslrootcert, sslcert, sslkey, sslpassword and currentSchema", below)
    else
      collect(found, entry.value, report, below, entry.key == "customPoolProps" and is_known)
    end
  end
  return found
end

---Whether `read` deals with this key, so that it is neither unknown nor ignored.
---@param key string
---@return boolean
function pool_properties.covers(key)
  return PARAMETER_FOR[plain(key)] ~= nil or is_weighty(key)
end

---@param node moonshard.YamlNode a data source
---@param report moonshard.Report
---@param path string
---@param is_known table<string, any> the keys that the caller reads itself
---@return { name: string, value: string, key: string, line: integer }[] parameters as the URL would name them
function pool_properties.read(node, report, path, is_known)
  return collect({}, node, report, path, is_known)
end

return pool_properties
