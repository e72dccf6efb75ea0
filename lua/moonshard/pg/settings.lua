-- A session's settings, as a value that never changes. They reach a connection only for one transaction at a time.
local quote = require "moonshard.sql.quote"

local settings = {}

---@class moonshard.SettingEntry
---@field name string in lower case
---@field value string as SHOW gives it
---@field command string sets it until the transaction ends

---@class moonshard.Settings
---@field [integer] moonshard.SettingEntry in the order in which they were set, since a role limits what may follow
---@field value_of table<string, string>
---@field request? { sql: string, params: string[] } applies them all, inside a pipeline's own transaction
---@field scope? string differs when names may resolve differently
---@field modes? moonshard.Modes the defaults for transactions
---@field timeout? number seconds, in place of the rules' limit on a statement; 0 for none
---@field inexact? boolean floats or times are not printed exactly and in ISO style

settings.MODES = { "transaction_isolation", "transaction_read_only", "transaction_deferrable" }

local MODE_SQL = {
  transaction_read_only = { on = "READ ONLY", off = "READ WRITE" },
  transaction_deferrable = { on = "DEFERRABLE", off = "NOT DEFERRABLE" },
}

local SECONDS_IN = { [""] = 0.001, ms = 0.001, s = 1, min = 60, h = 3600, d = 86400 }

---@param shown string a time as SHOW gives it, such as "250ms"
---@return number
function settings.seconds(shown)
  local count, unit = shown:match "^(%d+)(%a*)$"
  return tonumber(count) * SECONDS_IN[unit]
end

local function describe(self)
  local value_of, calls, params = {}, {}, {}
  for i, entry in ipairs(self) do
    value_of[entry.name], params[2 * i - 1], params[2 * i] = entry.value, entry.name, entry.value
    calls[i] = ("pg_catalog.set_config($%d, $%d, true)"):format(2 * i - 1, 2 * i)
  end
  self.value_of = value_of
  self.timeout = value_of.statement_timeout and settings.seconds(value_of.statement_timeout)
  self.request = self[1] and { sql = "SELECT " .. table.concat(calls, ", "), params = params }
  if value_of.search_path or value_of.role then
    self.scope = (value_of.role or "") .. (value_of.search_path and "\0" .. value_of.search_path or "")
  end
  for _, mode in ipairs(settings.MODES) do
    if value_of["default_" .. mode] then
      self.modes = self.modes or {}
      self.modes[mode] = value_of["default_" .. mode]
    end
  end
  self.inexact = not (value_of.datestyle or "ISO"):find "^ISO" or tonumber(value_of.extra_float_digits or 1) < 1
  return self
end

---@type moonshard.Settings
settings.NONE = describe {}

---@param old moonshard.Settings
---@param name string
---@param entry? moonshard.SettingEntry nil resets it
---@return moonshard.Settings
function settings.with(old, name, entry)
  local new = {}
  for _, each in ipairs(old) do
    if each.name ~= name then new[#new + 1] = each end
  end
  new[#new + 1] = entry
  return describe(new)
end

---@param name string
---@param value? string nil for the default
---@return string sql
function settings.command(name, value)
  return ("SET LOCAL %s TO %s"):format(quote.name(name), value and quote.string(value) or "DEFAULT")
end

---@param name string
---@param value string
---@param is_local boolean
---@return string sql
function settings.call(name, value, is_local)
  return ("SELECT pg_catalog.set_config(%s, %s, %s)"):format(quote.string(name), quote.string(value), is_local)
end

---@param current moonshard.Settings
---@return string[] commands set them for as long as the connection lasts
function settings.lasting_commands(current)
  local commands = {}
  for i, entry in ipairs(current) do commands[i] = settings.call(entry.name, entry.value, false) end
  return commands
end

---@param modes moonshard.Modes?
---@return string sql to follow BEGIN or SET TRANSACTION
function settings.modes_sql(modes)
  local sql = ""
  for _, mode in ipairs(modes and settings.MODES or {}) do
    local value = modes and modes[mode]
    if value then sql = sql .. " " .. (MODE_SQL[mode] and MODE_SQL[mode][value] or "ISOLATION LEVEL " .. value) end
  end
  return sql
end

return settings
