-- A session: the public calls that run statements.
local errors = require "moonshard.errors"
local link = require "moonshard.exec.link"
local loops = require "moonshard.exec.loop"
local pack = require "moonshard.pack"
local result = require "moonshard.exec.result"
local statement = require "moonshard.exec.statement"

---@class moonshard.Session
---@field vars table for plugins to read
---@field engine moonshard.Engine internal
---@field link moonshard.Link internal
local Session = {}
Session.__index = Session

---Internal: use `engine:session()`.
---@param engine moonshard.Engine
---@return moonshard.Session
function Session.new(engine)
  return setmetatable({ engine = engine, link = link.new(engine.pools), vars = {} }, Session)
end

local function query(call)
  local cursor, routed = statement.run(call)
  local rows = result.keyed(cursor, call.session.engine.options)
  rows.generated_keys = routed.generated_keys and result.keys(routed.generated_keys, call.session.engine.options)
  return rows
end

local function raw(call)
  return result.raw((statement.run(call)))
end

local function attempt(session, read, sql, params)
  if type(sql) ~= "string" then error("the statement must be a string", 3) end
  local ok, answer = pcall(read, { text = sql, params = params, session = session })
  if ok then return answer end
  return errors.report(answer)
end

---@param sql string
---@param ... any the values of `$1`, `$2`, ...
---@return table? rows keyed by column name, with `affected_rows` and `generated_keys` for a write
---@return string? message
---@return string? sqlstate
function Session:query(sql, ...)
  return attempt(self, query, sql, pack(...))
end

---@param sql string
---@param params? any[]
---@return { columns: table[], rows: table[], count: integer? }? result every value as PostgreSQL's text
---@return string? message
---@return string? sqlstate
function Session:raw(sql, params)
  local count = params and (params --[[@as table]].n or table.maxn(params)) or 0
  return attempt(self, raw, sql, table.move(params or {}, 1, count, 1, { n = count }))
end

---Streams a result: `for row in session:rows(sql) do ... end`. A failure, at once or midway, is raised
---as a table with `message` and `sqlstate`.
---@param sql string
---@param ... any the values of `$1`, `$2`, ...
---@return fun(): table? next_row keyed by column name
function Session:rows(sql, ...)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  local cursor = statement.run { text = sql, params = pack(...), session = self, streams = true }
  local next_row, loop = result.iterator(cursor, self.engine.options), loops.new()
  if not self.link:tie_streams(loop) then return next_row end
  local entered = false
  local function iterator()
    if not entered then
      entered = true
      loop:enter(iterator)
    end
    return next_row()
  end
  return iterator
end

function Session:close()
  self.link:close()
end

return Session
