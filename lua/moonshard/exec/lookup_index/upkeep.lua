-- Keeps lookup indexes up to date: after a write, and in its transaction, it collects the changes that the nodes'
-- triggers have listed, and writes the entries.
local entries = require "moonshard.exec.lookup_index.entries"
local json = require "cjson"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local triggers = require "moonshard.exec.lookup_index.triggers"

---The upkeep for one statement.
---@class moonshard.LookupUpkeep
---@field private dispatcher moonshard.Dispatcher
---@field private indexes moonshard.LookupIndex[] all that the rules have
---@field private written table<string, true> the sources that the statement has written to
local Upkeep = {}
Upkeep.__index = Upkeep

local NONE = {}
local COLLECT = ("SELECT pg_catalog.current_setting('%s', true), pg_catalog.set_config('%s', '', true), "
  .. "pg_catalog.set_config('%s', '', true)")
  :format(triggers.CHANGES_SETTING, triggers.CHANGES_SETTING, triggers.WRITER_SETTING)

---The dispatcher calls this ahead of each write.
---@param source string
---@return string sql tells the triggers there that their changes will be collected
function Upkeep:announce(source)
  local tokens = {}
  for i, rule in ipairs(self.indexes) do tokens[i] = triggers.token(rule, source) end
  self.written[source] = true
  return ("SET LOCAL %s TO %s"):format(triggers.WRITER_SETTING, quote.string(table.concat(tokens)))
end

---@private
---@param units moonshard.SourceSql[]
---@param source string
---@param change table what one firing of a trigger has listed
function Upkeep:add_units(units, source, change)
  local index, node = { id = change.id, type = change.type }, { source = source, table = change.table }
  for _, rule in ipairs(self.indexes) do
    if rule.fingerprint == change.fingerprint then index.rule = rule end
  end
  if change.truncated then entries.add_clearing_units(units, self.dispatcher, index, node) end
  entries.add_units(units, self.dispatcher, "add", index, node, change.added or NONE)
  entries.add_units(units, self.dispatcher, "remove", index, node, change.removed or NONE)
end

---Writes the entries of all that the statement has changed so far.
function Upkeep:flush()
  local dispatcher, asked, units = self.dispatcher, {}, {}
  for source in pairs(self.written) do asked[#asked + 1] = { source = source, sql = COLLECT } end
  for i, answer in ipairs(asked[1] and dispatcher:run(asked) or NONE) do
    local listed = result.first_column(answer)[1]
    -- Each change begins with a comma.
    for _, change in ipairs(type(listed) == "string" and json.decode("[" .. listed:sub(2) .. "]") or NONE) do
      self:add_units(units, asked[i].source, change)
    end
  end
  -- Writing entries fires no trigger, so it is not announced.
  local options = dispatcher.options
  options.lookup_upkeep = nil
  entries.write(dispatcher, units)
  options.lookup_upkeep = self
end

local function write_and_flush(upkeep, route, run)
  local answer = run(route)
  upkeep:flush()
  return answer
end

---Runs a statement whose plan `changes_lookup_indexes`. Call it inside `try_with`.
---@param route moonshard.Route
---@param run fun(route: moonshard.Route): moonshard.Cursor
---@return moonshard.Cursor
function Upkeep.run(route, run)
  local session = route.call.session
  local dispatcher = session.dispatcher
  local upkeep = setmetatable({ dispatcher = dispatcher, indexes = session.generation.rules.lookup_indexes,
    written = {} }, Upkeep)
  dispatcher.options.lookup_upkeep, route.call.streams = upkeep, nil
  return dispatcher:atomically(write_and_flush, upkeep, route, run)
end

return Upkeep
