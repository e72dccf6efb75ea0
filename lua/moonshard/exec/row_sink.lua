-- Collects rows that are at hand as text, and writes one INSERT for each physical table. route/row_nodes.lua tells
-- where a row belongs. Values are stored as given, identity columns too, and no decorator sees them.
--   INSERT INTO sale_1 (id) OVERRIDING SYSTEM VALUE SELECT CAST(c1 AS bigint) FROM ROWS FROM (unnest($1::text[])) ...
local array = require "moonshard.sql.array"
local quote = require "moonshard.sql.quote"

local row_sink = {}

local INSERT = "INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s FROM ROWS FROM (%s) AS given (%s)"

---A physical table, and the columns that its rows come with.
---@class moonshard.SinkTable
---@field source string
---@field sql string its name
---@field columns string[]
---@field types string[] as SQL

---@class moonshard.RowSink
---@field private tables moonshard.SinkTable[] in the order of their first rows
---@field private values table<moonshard.SinkTable, any[][]> a list for each column
local Sink = {}
Sink.__index = Sink

---@return moonshard.RowSink
function row_sink.new()
  return setmetatable({ tables = {}, values = {} }, Sink)
end

---@param into moonshard.SinkTable
---@param row any[] starts with the text of each of its columns, or `moonshard.null`
function Sink:add(into, row)
  local values = self.values[into]
  if not values then
    values = {}
    for i = 1, #into.columns do values[i] = {} end
    self.values[into], self.tables[#self.tables + 1] = values, into
  end
  for i, list in ipairs(values) do list[#list + 1] = row[i] end
end

---The rows of one table as a FROM item, for SQL other than INSERT.
---@param into moonshard.SinkTable
---@return string[] expressions the typed value of each column
---@return string functions what goes in ROWS FROM (...)
---@return string aliases
---@return string[] params
function Sink:as_rows(into)
  local casts, functions, aliases, params = {}, {}, {}, {}
  for i, list in ipairs(self.values[into]) do
    aliases[i], params[i] = "c" .. i, array.format(list)
    casts[i] = ("CAST(given.c%d AS %s)"):format(i, into.types[i])
    functions[i] = ("pg_catalog.unnest($%d::pg_catalog.text[])"):format(i)
  end
  return casts, table.concat(functions, ", "), table.concat(aliases, ", "), params
end

---Empties the sink.
---@return { source: string, sql: string, params: string[], count: integer }[] units each with its number of rows
function Sink:take_units()
  local units = {}
  for n, into in ipairs(self.tables) do
    local casts, functions, aliases, params = self:as_rows(into)
    local names = {}
    for i, name in ipairs(into.columns) do names[i] = quote.name(name) end
    local sql = INSERT:format(into.sql, table.concat(names, ", "), table.concat(casts, ", "), functions, aliases)
    units[n] = { source = into.source, sql = sql, params = params, count = #self.values[into][1] }
  end
  self.tables, self.values = {}, {}
  return units
end

return row_sink
