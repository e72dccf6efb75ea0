-- Makes all data sources read, print and sort values as the default source does. If their time zones differed,
-- '2024-01-01 09:00' would be stored as one instant on one shard and as another on the next.
--
-- The default source's settings are read once, and hold for as long as the pools do. Each source keeps a copy of them,
-- so that a process which starts while the default source is down can still use the others.
local connections = require "moonshard.pg.connection"
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"

local common_settings = {}

local NAMES = {
  "TimeZone", "DateStyle", "IntervalStyle", "timezone_abbreviations", "lc_monetary", "lc_numeric", "lc_time",
  "default_text_search_config", "bytea_output",
}
local PASSED_BY_PGBOUNCER = { TimeZone = true, DateStyle = true }

-- The column for an ICU locale has another name in each of PostgreSQL 14, 15 and 17, hence the row as JSON.
local READ_SETTINGS = ([[
  SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name)),
    (SELECT pg_catalog.to_json(d) FROM pg_catalog.pg_database d WHERE datname = pg_catalog.current_database()),
    pg_catalog.current_setting('server_encoding'), pg_catalog.current_setting('default_transaction_isolation'),
    pg_catalog.pg_backend_pid()
  FROM pg_catalog.unnest('{%s}'::pg_catalog.text[]) name]]):format(table.concat(NAMES, ","))

---@type moonshard.MetadataTable
local COPY = {
  name = "settings_v1", columns = "name text PRIMARY KEY, value text NOT NULL", public_read = true,
  privileges = "SELECT, INSERT, UPDATE", needed_by = "starting while the default source is down",
}
local READ_COPY = "SELECT name, value FROM %s"
local WRITE_COPY = [[
  INSERT INTO %s (name, value) SELECT * FROM json_each_text($1) ORDER BY 1
  ON CONFLICT (name) DO UPDATE SET value = excluded.value]]

---Each of `NAMES`, and `collation`.
---@alias moonshard.SourceSettings table<string, string>

---@class moonshard.CommonSettings
---@field default moonshard.Source
---@field host moonshard.Host
---@field wanted? moonshard.SourceSettings
---@field is_from_default? boolean `wanted` came from the default source, not from a copy
---@field overrides table<string, table<string, string>> by source, what its connections must ask for at start-up
---@field copied table<string, true> the sources whose copy this process has already tried to update
local CommonSettings = {}
CommonSettings.__index = CommonSettings

---@param rules { sources: moonshard.Source[], default_source?: string }
---@param host moonshard.Host
---@return moonshard.CommonSettings? nil if there is only one database to connect to
function common_settings.new(rules, host)
  for _, source in ipairs(rules.sources) do
    if source.name == rules.default_source and not source.driver and (rules.sources[2] or source.group) then
      return setmetatable({ default = source, host = host, overrides = {}, copied = {} }, CommonSettings)
    end
  end
end

-- The C library takes en_US.UTF-8 and en_US.utf8 for one locale, and likewise POSIX and C.
local function libc_locale(name)
  return name == "POSIX" and "C" or (name:gsub("%.[Uu][Tt][Ff]%-?8", ".UTF-8"))
end

local function collation_of(database, encoding)
  local function field(name) return type(database[name]) == "string" and database[name] or nil end
  local locale, rules = field "datlocale" or field "daticulocale", field "daticurules"
  local provider = database.datlocprovider == "i" and "ICU " or "builtin "
  local order = locale and provider .. tostring(locale):gsub("_", "-") or "libc " .. libc_locale(database.datcollate)
  return ("%s%s (LC_CTYPE %s, encoding %s)"):format(order, rules and " " .. rules or "", libc_locale(database.datctype),
    encoding)
end

---@param control moonshard.ControlConnection
---@return moonshard.SourceSettings settings those of that connection
---@return string isolation its default level, which is not made common
function common_settings.read(control)
  local row = control:read(READ_SETTINGS).rows[1]
  local settings = json.decode(row[1])
  control.connection:note_backend(row[5] --[[@as string]])
  settings.collation = collation_of(json.decode(row[2]), row[3])
  return settings, row[4]
end

local function read_copy(control)
  local location, copy = metadata.find(control, COPY), {}
  for _, row in ipairs(metadata.read(control, COPY, location, READ_COPY)) do copy[row[1]] = row[2] end
  return copy
end

local function write_copy(control, wanted)
  local copy = read_copy(control)
  for name, value in pairs(wanted) do
    if copy[name] ~= value then
      return control:query(WRITE_COPY:format(metadata.create(control, COPY).table), { json.encode(wanted) })
    end
  end
end

---@return moonshard.SourceSettings wanted
---@return boolean is_from_default
local function read_wanted(self, control)
  -- A source that has just failed is not waited for again, unless there is no other way.
  local copy = health.is_avoided(self.default, self.host.now()) and read_copy(control)
  if copy and copy.collation then return copy, false end
  local reached, outcome = errors.try(control_connection.run, self.default, self.host, common_settings.read)
  if reached then return outcome, true end
  copy = copy or read_copy(control)
  if copy.collation then return copy, false end
  outcome.message = ('%s; data source "%s" must take its time zone and other settings from there, and has no copy yet')
    :format(outcome.message, control.source.name)
  error(outcome, 0)
end

---@param source moonshard.Source
---@param own moonshard.SourceSettings
---@param default string the default source's name
---@param wanted moonshard.SourceSettings
---@param asked table<string, string> what the connection has asked for already
---@return string? why the source cannot be made to behave as the default source does
function common_settings.conflict(source, own, default, wanted, asked)
  if own.collation ~= wanted.collation then
    return ('the collation is %s on "%s", but %s on "%s", so they would compare and sort text differently; restore '
      .. "it into a database with the same locale"):format(own.collation, source.name, wanted.collation, default)
  end
  for _, name in ipairs(NAMES) do
    if own[name] ~= wanted[name] and (asked[name] or source.pgbouncer and not PASSED_BY_PGBOUNCER[name]) then
      return ('%s is %s on "%s", but %s on "%s", and a pooler does not pass it on; set it on the role or the database')
        :format(name, own[name], source.name, wanted[name], default)
    end
  end
end

---@return table<string, string>? overrides for another connection, if this one's settings are not the wanted ones
local function inspect(control, self, asked)
  local source, own, isolation = control.source, common_settings.read(control)
  control.connection.default_isolation = isolation
  if not self.wanted then
    local wanted, is_from_default = own, true
    if source ~= self.default then wanted, is_from_default = read_wanted(self, control) end
    -- Another coroutine may have been quicker.
    if not self.wanted then self.wanted, self.is_from_default = wanted, is_from_default end
  end
  local conflict = common_settings.conflict(source, own, self.default.name, self.wanted, asked)
  if conflict then control.connection.channel:fail("refused", "%s", conflict) end
  local overrides, differs = {}, false
  for _, name in ipairs(NAMES) do
    differs = differs or own[name] ~= self.wanted[name]
    overrides[name] = (asked[name] or own[name] ~= self.wanted[name]) and self.wanted[name] or nil
  end
  if differs then return overrides end
  if self.is_from_default and not self.copied[source.name] then
    self.copied[source.name] = true
    -- A replica or a read-only role cannot write the copy, and does not need it while the default source is up.
    local written, failure = pcall(write_copy, control, self.wanted)
    if not written and control.connection:is_closed() then error(failure, 0) end
  end
end

---Opens a connection that has the common settings. They are given at start-up, and not with SET, since RESET and
---DISCARD ALL go back to those.
---@param source moonshard.Source
---@param lease moonshard.Lease
---@return moonshard.Connection
function CommonSettings:connect(source, lease)
  local asked = self.overrides[source.name] or {}
  local connection = connections.open(source, self.host, lease, asked)
  local ok, outcome = pcall(control_connection.borrow, connection, lease.deadline, inspect, self, asked)
  if ok and not outcome then return connection end
  connection:close()
  if not ok then error(outcome, 0) end
  self.overrides[source.name] = outcome
  return self:connect(source, lease)
end

return common_settings
