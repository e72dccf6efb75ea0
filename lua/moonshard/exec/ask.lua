-- Runs one of the engine's own queries on one data source, in the session's transaction and with its settings.
local result = require "moonshard.pg.result"

local ask = {}

---@param dispatcher moonshard.Dispatcher
---@param source string
---@param sql string
---@param params? any[]
---@return any[][] rows of text, with `null` for NULL
function ask.rows(dispatcher, source, sql, params)
  return result.raw(dispatcher:run({ { source = source, sql = sql, params = params } })[1]).rows
end

---@param dispatcher moonshard.Dispatcher
---@param source string
---@param sql string
---@param params? any[]
---@return string? text of the first row's first column; nil for NULL or no row
function ask.value(dispatcher, source, sql, params)
  local text = result.first_column(dispatcher:run({ { source = source, sql = sql, params = params } })[1])[1]
  return type(text) == "string" and text or nil
end

return ask
