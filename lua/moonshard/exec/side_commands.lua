-- Runs commands on a borrowed connection, apart from the session's transaction.
local cursor = require "moonshard.pg.cursor"
local fanout = require "moonshard.pg.fanout"
local settings = require "moonshard.pg.settings"
local stream = require "moonshard.exec.stream"

local side_commands = {}

local function run_each(dispatcher, connection, source, commands)
  local leg, replies = { source = source, connection = connection, places = {} }, {}
  for i, sql in ipairs(commands) do
    connection:queue(sql)
    leg.places[i] = i
  end
  local failure = fanout.exchange(dispatcher.pools.host, { leg }, replies)
  if failure then error(failure, 0) end
  return replies
end

local function borrow(dispatcher, source, fn, ...)
  local pool = dispatcher.pools:of(source)
  if pool.streaming >= pool.source.pool.size then stream.buffer(dispatcher) end
  local connection = pool:acquire(false, nil, dispatcher.deadline)
  local ok, answer = pcall(fn, dispatcher, connection, source, ...)
  connection:discard()
  if connection.status == "failed" and not connection:is_closed() then
    pcall(run_each, dispatcher, connection, source, { "ROLLBACK" })
  end
  pool:release(connection)
  if not ok then error(answer, 0) end
  return answer
end

---Runs commands, and rolls them back.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@param commands string[] the first is BEGIN
---@return moonshard.Cursor cursor of the last
function side_commands.try_out(dispatcher, source, commands)
  local all = table.move(commands, 1, #commands, 1, {})
  all[#all + 1] = "ROLLBACK"
  return cursor.buffered(borrow(dispatcher, source, run_each, all)[#commands])
end

local function set_and_run(dispatcher, connection, source, unit)
  connection.needs_reset = true
  run_each(dispatcher, connection, source, settings.lasting_commands(dispatcher.settings))
  return cursor.buffered(run_each(dispatcher, connection, source, { unit.sql })[1])
end

---Runs a unit with no transaction around it. The session's settings are made on the connection, which is then reset.
---@param dispatcher moonshard.Dispatcher
---@param unit moonshard.SourceSql
---@return moonshard.Cursor
function side_commands.run_unwrapped(dispatcher, unit)
  return borrow(dispatcher, unit.source, set_and_run, unit)
end

return side_commands
