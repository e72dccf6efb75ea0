-- The dataSources section, in the proxy's form and the JDBC form.
local addresses = require "moonshard.config.addresses"
local client_certificate = require "moonshard.config.client_certificate"
local form = require "moonshard.config.form"
local index_of = require("moonshard.util.collections").index_of
local pool_properties = require "moonshard.config.pool_properties"
local props = require "moonshard.util.props"
local suggest = require "moonshard.util.suggest"
local tls_mode = require "moonshard.config.tls_mode"
local url = require "moonshard.config.url"

local sources = {}

---@class moonshard.Source
---@field name string
---@field host string the URL's first
---@field port integer
---@field addresses? moonshard.HostAddress[] all of the URL's, if it has several or a target. The next four go with it.
---@field target? moonshard.HostTarget
---@field has_own_target? boolean the URL chose it
---@field balances_hosts? boolean
---@field is_replica? boolean
---@field certificate? moonshard.ClientCertificate
---@field database string
---@field user string
---@field password? string
---@field options table<string, string> the URL's parameters that bear on the connection, as spelt there
---@field prepared? { threshold?: integer, count?: integer, bytes?: integer }
---@field driver? string of a JDBC URL for another database system; the source then has no address
---@field group? moonshard.Group it is the primary of replicas
---@field pgbouncer? boolean its connections go through a pooler
---@field max_result_bytes? integer
---@field pool { size: integer, queue: integer?, connect_timeout: number, idle_timeout: number, lifetime: number }
---in seconds; 0 is never

local MILLISECONDS = form.scalar { type = "integer", min = 0 }

local ADDRESS_PARAMETERS = { host = "host", port = "port", dbname = "database", user = "user", password = "password" }
local CONNECTION_PARAMETERS = {
  "ApplicationName", "application_name", "currentSchema", "options", "ssl", "sslmode", "sslrootcert", "useSSL",
  "sslcert", "sslkey", "sslpassword", unpack(addresses.PARAMETERS),
}
local JAVA_PARAMETERS = form.add({}, form.ignored, [[
  allowEncodingChanges allowMultiQueries assumeMinServerVersion autoReconnect binaryTransfer binaryTransferDisable
  binaryTransferEnable cancelSignalTimeout characterEncoding charSet databaseMetadataCacheFields defaultRowFetchSize
  disableColumnSanitiser hostRecheckSeconds loggerFile loggerLevel loginTimeout logUnclosedConnections preferQueryMode
  receiveBufferSize reWriteBatchedInserts rewriteBatchedStatements sendBufferSize serverTimezone socketTimeout
  stringtype tcpKeepAlive tcpNoDelay unknownLength useUnicode zeroDateTimeBehavior
]])
local TIMEOUT_PARAMETERS = { connectTimeout = true, connect_timeout = true }
local PREPARED_PARAMETERS = {
  prepareThreshold = { field = "threshold", unit = 1, min = -1 },
  preparedStatementCacheQueries = { field = "count", unit = 1, min = 0 },
  preparedStatementCacheSizeMiB = { field = "bytes", unit = 2 ^ 20, min = 0 },
}

---A switch that is accepted only in the position in which it changes nothing.
local function only(harmless)
  local function read(node, report, path, line)
    local value = form.boolean.read(node, report, path, line)
    if value == not harmless then report:problem(line, "%s: %s is not supported", path, tostring(value)) end
    if value == harmless then report:ignore(line, path) end
  end
  return { read = read }
end

local function with_pool_fields(fields)
  form.add(fields, only(false), "readOnly defaultReadOnly")
  form.add(fields, only(true), "autoCommit defaultAutoCommit")
  form.add(fields, form.unsupported "a pool's session settings are", [[
    catalog connectionInitSql connectionInitSqls connectionProperties dataSourceProperties defaultCatalog
    defaultTransactionIsolation transactionIsolation
  ]])
  return form.add(fields, form.ignored, [[
    connectionTestQuery dataSourceClassName driverClassName initialSize keepaliveTime leakDetectionThreshold
    maintenanceIntervalMilliseconds maxIdle maxWait minIdle minimumIdle minPoolSize poolName validationQuery
    validationTimeout
  ]])
end

---The JDBC form takes whatever properties its pool class has.
local function pool_property(key, node, is_near)
  if pool_properties.covers(key) then return form.node end
  if node.tag and not is_near then return form.ignored end
  for _, entry in ipairs(node.entries) do
    if entry.key == "dataSourceClassName" and not is_near then return form.ignored end
  end
end

local FIELDS = with_pool_fields {
  customPoolProps = form.record(with_pool_fields {}, function(key)
    return pool_properties.covers(key) and form.node or form.ignored
  end),
}
form.add(FIELDS, form.boolean, "pgbouncer")
form.add(FIELDS, form.string, "url jdbcUrl username password")
form.add(FIELDS, form.scalar { type = "integer", min = 1 }, "maxPoolSize maximumPoolSize maxActive")
form.add(FIELDS, form.scalar { type = "integer", min = 0 }, "maxWaiting")
form.add(FIELDS, MILLISECONDS, [[
  connectionTimeoutMilliseconds connectionTimeout idleTimeoutMilliseconds idleTimeout
  maxLifetimeMilliseconds maxLifetime
]])

local RECORD = form.record(FIELDS, pool_property)

sources.form = form.map {
  read = function(node, report, path, line)
    local record = RECORD.read(node, report, path, line)
    if record then record.properties = pool_properties.read(node, report, path, FIELDS) end
    return record
  end,
}

---The value given under any of a setting's names, and its line.
local function synonym(record, report, ...)
  local found
  for _, name in ipairs { ... } do
    if found and record[name] and record[name] ~= record[found] then
      report:problem(record.lines[name], "%s and %s are one setting, but differ", found, name)
    end
    found = found or (record[name] and name)
  end
  return record[found], record.lines[found]
end

local function seconds(milliseconds, default)
  return milliseconds and milliseconds / 1000 or default
end

-- Two values for one setting are an error. If one won silently, the loser might be the one that asks for TLS.
local function set_option(options, name, value, complain)
  if options[name] and options[name] ~= value then complain(("gives two different values for %s"):format(name)) end
  options[name] = value
end

local function apply_parameter(parameter, parts, source, complain)
  local name, value = parameter.name, parameter.value
  if ADDRESS_PARAMETERS[name] then
    parts[ADDRESS_PARAMETERS[name]] = value
  elseif TIMEOUT_PARAMETERS[name] then
    local limit, complaint = props.convert({ type = "integer", min = 0 }, value)
    if complaint then return complain(("has a %s that %s"):format(name, complaint)) end
    source.pool.connect_timeout = limit
  elseif PREPARED_PARAMETERS[name] then
    local setting = PREPARED_PARAMETERS[name]
    local limit, complaint = props.convert({ type = "integer", min = setting.min }, value)
    if complaint then return complain(("has a %s that %s"):format(name, complaint)) end
    source.prepared = source.prepared or {}
    source.prepared[setting.field] = limit * setting.unit
  elseif index_of(CONNECTION_PARAMETERS, name) then
    set_option(source.options, name, value, complain)
  elseif parameter.may_be_secret then
    complain "has a parameter that is not supported; percent-encode any &, ? or @ in a password"
  else
    complain(('has the parameter "%s", which is not supported%s'):format(name,
      suggest.advice(name, CONNECTION_PARAMETERS)))
  end
end

local function apply_url(source, record, report)
  local text, line = synonym(record, report, "url", "jdbcUrl")
  if not text then
    if not record.faulty then report:problem(record.line, 'data source "%s" needs a url', source.name) end
    return
  end
  local function complain(complaint)
    report:problem(line, 'the url of data source "%s" %s', source.name, complaint)
  end
  local driver = text:match "^jdbc:(%w+):"
  if driver and driver ~= "postgresql" then
    source.driver = driver
    return report:warn(line, 'data source "%s" is for %s, so it serves only for planning', source.name, driver)
  end
  local parts, complaint = url.parse(text)
  if not parts then return complain(complaint) end
  for _, parameter in ipairs(parts.parameters) do
    if JAVA_PARAMETERS[parameter.name] then
      report:ignore(line, ("dataSources.%s.url?%s"):format(source.name, parameter.name))
    else
      apply_parameter(parameter, parts, source, complain)
    end
  end
  for _, property in ipairs(record.properties) do
    set_option(source.options, property.name, property.value, function(conflict)
      report:problem(property.line, 'data source "%s" %s; remove "%s"', source.name, conflict, property.key)
    end)
  end
  local subject = ('data source "%s"'):format(source.name)
  local certificate, request = client_certificate.settle(source.options, report, line, subject)
  source.certificate = certificate
  tls_mode.settle(source.options, report, line, subject, request)
  if source.pgbouncer and (source.options.options or source.options.currentSchema) then
    complain "has options or currentSchema, which PgBouncer does not pass on; set them on the role or the database"
  end
  addresses.apply(source, parts, complain)
  -- As in the JDBC driver, the URL wins over the keys beside it.
  source.user, source.password = parts.user or record.username or "postgres", parts.password or record.password
  source.database = parts.database or source.user
end

local function build(name, record, report)
  local source = { name = name, options = {} }
  if not record then return source end
  source.pool = {
    size = synonym(record, report, "maxPoolSize", "maximumPoolSize", "maxActive") or 50,
    queue = record.maxWaiting,
    connect_timeout = seconds(synonym(record, report, "connectionTimeoutMilliseconds", "connectionTimeout"), 30),
    idle_timeout = seconds(synonym(record, report, "idleTimeoutMilliseconds", "idleTimeout"), 60),
    lifetime = seconds(synonym(record, report, "maxLifetimeMilliseconds", "maxLifetime"), 2100),
  }
  source.pgbouncer = record.pgbouncer or nil
  apply_url(source, record, report)
  -- Zero means no limit. A day is that in practice, and any timer takes it.
  if source.pool.connect_timeout == 0 then source.pool.connect_timeout = 24 * 60 * 60 end
  return source
end

---@param entries moonshard.Entry[]
---@param rules moonshard.Builder
---@param report moonshard.Report
function sources.apply(entries, rules, report)
  local owner_of = {}
  for _, entry in ipairs(entries) do
    local source = build(entry.name, entry.value, report)
    rules:add_source(source)
    if source.port then
      local place = table.concat({
        addresses.text(source), source.target or "", source.database, source.user, source.options.currentSchema or "",
      }, "\0")
      if owner_of[place] then
        report:warn(entry.line, 'data sources "%s" and "%s" are the same database', owner_of[place], source.name)
      end
      owner_of[place] = source.name
    end
  end
end

return sources
