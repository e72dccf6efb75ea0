-- A session: the public calls that run statements.
local binary_values = require "moonshard.session.binary_values"
local block = require "moonshard.session.block"
local copy_from = require "moonshard.session.copy_from"
local copy_to = require "moonshard.session.copy_to"
local currval = require "moonshard.exec.sequences.currval"
local describe = require "moonshard.session.describe"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local frame = require "moonshard.session.frame"
local hints = require "moonshard.route.hints"
local kinds = require "moonshard.values.kinds"
local loops = require "moonshard.exec.stream.loop"
local null = require "moonshard.util.null"
local pack = require "moonshard.util.pack"
local point_in_block = require "moonshard.session.point_in_block"
local portals = require "moonshard.session.portals"
local preview = require "moonshard.exec.preview"
local repeated_scatter = require "moonshard.session.repeated_scatter"
local result = require "moonshard.pg.result"
local server_notices = require "moonshard.exec.server_notices"
local settings = require "moonshard.pg.settings"
local statement = require "moonshard.session.statement"
local type_oids = require "moonshard.exec.type_oids"
local value_options = require "moonshard.values.options"
local value_types = require "moonshard.exec.value_types"

local check_free, raising = frame.check_free, frame.raising

---@class moonshard.Session
---@field vars table for plugins to read
---@field owner moonshard.Engine internal
---@field generation moonshard.Generation internal: the rules and pools that the running work began with
---@field dispatcher moonshard.Dispatcher internal, like the fields below
---@field options? moonshard.ValueOptions in place of the engine's
---@field time_limit? number seconds: a bound on each statement that no SET or ROLLBACK lifts
---@field hints? moonshard.Hint
---@field sequence_values? moonshard.SequenceValues
---@field block? moonshard.Block
---@field portals table<string, moonshard.SessionPortal> its cursors, and the wire protocol's portals
---@field prepared table<string, moonshard.SessionStatement> those of PREPARE, and of the wire protocol
---@field sentinel? userdata its finalizer ends the transaction of a session that was never closed
---@field failure? any what last aborted a block
---@field thread? thread the only one that can close it
---@field is_shared? boolean the user holds it, and may misuse it across requests; false in `engine:query`
---@field busy boolean|thread who is running a statement
---@field planned boolean routing has missed the plan cache
local Session = {}
Session.__index = Session

---Internal: use `engine:session()`.
---@param engine moonshard.Engine
---@return moonshard.Session
function Session.new(engine)
  local dispatcher, on_notice = dispatchers.new(engine.pools), engine.options.on_notice
  if on_notice then dispatcher.deadline.notices = server_notices.inbox(on_notice) end
  return setmetatable({
    owner = engine, generation = engine.current, dispatcher = dispatcher, vars = {}, busy = false,
    planned = false, portals = {}, prepared = {},
    -- Most sessions get these. Naming them here saves the table from growing.
    is_shared = nil, thread = nil, block = nil, sentinel = nil, hints = nil, sequence_values = nil,
  }, Session)
end

---@return moonshard.Decoding?
local function decoding_of(session, cursor, options)
  local ok, decoding = pcall(value_types.decoding, cursor.columns, options, session.generation, session)
  if ok then return decoding or nil end
  cursor:close()
  error(decoding, 0)
end

local function keyed(session, cursor, routed)
  local options = session.options or session.generation.options
  local decoding = (options.decode or options.decoders) and decoding_of(session, cursor, options) or nil
  local rows = result.keyed(cursor, options, session.generation.pools.host, decoding)
  -- The `earlier` field must not make an object of the rows in JSON.
  if routed and routed.earlier and cursor.columns[1] then setmetatable(rows, kinds.ARRAY) end
  if routed and routed.generated_keys then rows.generated_keys = result.keys(routed.generated_keys, options) end
  return rows
end

local function raw(session, cursor)
  return result.raw(cursor, session.generation.pools.host)
end

local function answer_as(session, convert, sql, params, streams, types, started)
  local inbox = session.dispatcher.deadline.notices
  local earlier_notices = inbox and #inbox or 0
  local found = not types and (point_in_block.try(session, sql, params, streams, started)
    or not (streams or session.block) and repeated_scatter.try(session, sql, params, started))
  if found then return convert and convert(session, found) or found end
  -- A short path may have run the statement before it declined.
  if inbox then inbox:drop_after(earlier_notices) end
  local epoch = session.generation.schema_cache.epoch
  local cursor, routed = statement.run(executions.new({ text = sql, params = params, vars = session.vars,
    hint = session.hints, streams = streams, types = types }, session))
  if routed.distributed then repeated_scatter.note(session, sql, routed, epoch) end
  if not convert then return cursor end
  local answer = convert(session, cursor, routed)
  if routed.earlier then
    answer.earlier = {}
    for i, each in ipairs(routed.earlier) do answer.earlier[i] = convert(session, each.cursor, each.call) end
  end
  return answer
end

local function run_call(session, convert, sql, params, streams, types)
  frame.follow_reload(session)
  local started = session.generation.pools.host.now()
  return frame.statement(session, sql, started, answer_as, session, convert, sql, params, streams, types, started)
end

local function attempt(session, convert, sql, params)
  if type(sql) ~= "string" then error("the statement must be a string", 3) end
  check_free(session, 3)
  local ok, answer = run_call(session, convert, sql, params)
  if ok then return answer end
  return errors.report(answer)
end

-- A fetch uses the session's connections, so it needs the same guards as a statement.
local function guarded_cursor(session, sql, cursor)
  return {
    columns = cursor.columns,
    next = function() return raising(session, sql, cursor.next, cursor) end,
    close = function() raising(session, sql, cursor.close, cursor) end,
  }
end

---@param sql string
---@param ... any the values of `$1`, `$2`, ...
---@return table? rows keyed by column name, with `affected_rows` and `generated_keys` for a write
---@return string? message
---@return string? sqlstate
function Session:query(sql, ...)
  return attempt(self, keyed, sql, pack(...))
end

---@param sql string
---@param params? any[]
---@return { columns: table[], rows: table[], count: integer? }? result every value as PostgreSQL's text
---@return string? message
---@return string? sqlstate
function Session:raw(sql, params)
  params = params or {}
  local count = params --[[@as table]].n or table.maxn(params)
  local list = {}
  for i = 1, count do
    list[i] = type(params[i]) == "nil" and null or params[i]
  end
  return attempt(self, raw, sql, list)
end

---Streams a result: `for row in session:rows(sql) do ... end`. A failure, at once or midway, is raised
---as a table with `message` and `sqlstate`.
---@param sql string
---@param ... any the values of `$1`, `$2`, ...
---@return fun(): table? next_row keyed by column name
function Session:rows(sql, ...)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  check_free(self, 2)
  local ok, cursor = run_call(self, nil, sql, pack(...), true)
  if not ok then error(cursor, 0) end
  local options, decoding = self.options or self.generation.options, nil
  if options.decode or options.decoders then
    decoding = raising(self, sql, function() return decoding_of(self, cursor, options) end)
  end
  local next_row, loop = result.iterator(guarded_cursor(self, sql, cursor), options, decoding), loops.new()
  if not self.dispatcher:tie_streams(loop) then return next_row end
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

local function run_copy_from(session, sql, source, on_start)
  if type(sql) ~= "string" then error("the statement must be a string", 3) end
  if type(source) ~= "function" and io.type(source) ~= "file" then
    error("the source must be an open file or a function", 3)
  end
  check_free(session, 3)
  frame.follow_reload(session)
  local call = executions.new({ text = sql, params = {}, vars = session.vars, hint = session.hints, has_input = true },
    session)
  return frame.statement(session, sql, session.generation.pools.host.now(), copy_from.run, call, source, on_start)
end

---Loads rows, all or none.
---@param sql string `COPY ... FROM STDIN`
---@param source moonshard.CopySource
---@param on_start? fun(format: { binary: boolean, columns: integer }) is called once, before the source is read
---@return { affected_rows: integer }? result
---@return string? message
---@return string? sqlstate
function Session:copy_from(sql, source, on_start)
  local ok, answer = run_copy_from(self, sql, source, on_start)
  if ok then return answer end
  return errors.report(answer)
end

---Internal: as `copy_from`, but it gives whether it succeeded, and then the result or the whole error object.
Session.try_copy_from = run_copy_from

---Internal: for the command line and the server, which want rows as they come and the whole error object. It raises.
---@param sql string
---@param streams boolean
---@param params? any[] with `moonshard.null` for NULL
---@param types? table<integer, integer> the type OIDs of those that have one
---@return { columns: moonshard.ResultColumn[], next: (fun(): moonshard.Batch?), close: fun() } cursor
---@return moonshard.Cursor inner has the command tag, once drained
function Session:cursor(sql, streams, params, types)
  check_free(self, 2)
  local ok, cursor = run_call(self, nil, sql, params or {}, streams or nil, types)
  if not ok then error(cursor, 0) end
  return guarded_cursor(self, sql, cursor), cursor
end

---Internal: what a statement gives and takes, without running it. Types have the default source's OIDs. It raises.
---@param sql string
---@param types? table<integer, integer> those that the user declared
---@return moonshard.ResultColumn[]? columns nil if it gives no rows
---@return integer[] types of all its parameters
---@return moonshard.Plan? plan of a query or a write
function Session:describe(sql, types)
  frame.follow_reload(self)
  local found = raising(self, sql, function() return describe.statement(self, sql, types) end)
  return found.columns, found.types, found.plan
end

---Internal: a result's columns with the default source's type OIDs. It raises.
---@param cursor { columns: moonshard.ResultColumn[] }
---@return moonshard.ResultColumn[]
function Session:columns_of(cursor)
  for _, column in ipairs(cursor.columns) do
    if column.source then return raising(self, "", function() return type_oids.columns(self, cursor.columns) end) end
  end
  return cursor.columns
end

---Internal: the texts of binary parameters. It raises.
---@param values table<integer, string> by the parameters' numbers
---@param types table<integer, integer>
---@return table<integer, string> texts
function Session:from_binary(values, types)
  local texts, is_complete = binary_values.read_known(values, types)
  if not is_complete then raising(self, "", function() binary_values.read_rest(self, values, types, texts) end) end
  return texts
end

---Internal: gives a function that puts some columns of a batch in binary. Both raise.
---@param columns moonshard.ResultColumn[] with the default source's OIDs
---@param is_binary boolean[] by column
---@return fun(batch: moonshard.Batch): moonshard.Batch
function Session:to_binary(columns, is_binary)
  local writer = raising(self, "", function() return binary_values.writer(self, columns, is_binary) end)
  return function(batch)
    batch = writer:convert_in_core(batch)
    return writer.on_server[1] and raising(self, "", function() return writer:convert_on_server(batch) end) or batch
  end
end

---Runs `COPY ... TO STDOUT`.
---@param sql string
---@param sink file*|fun(chunk: string): any, any gets whole rows; it returns nil and a message to fail
---@param on_start? fun(format: { binary: boolean, columns: integer }) called once, before any data
---@return { affected_rows: integer }? outcome
---@return string? message
---@return string? sqlstate
function Session:copy_to(sql, sink, on_start)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  if type(sink) ~= "function" and io.type(sink) ~= "file" then
    error("the sink must be a function or an open file", 2)
  end
  check_free(self, 2)
  return copy_to.run(self, sql, sink, on_start)
end

---Internal: takes up reloaded rules without waiting for the next statement.
Session.follow_reload = frame.follow_reload

---Internal: what a call of currval or lastval gives.
Session.sequence_value = currval.value

---Internal: from another coroutine, makes the running call fail with 57014, unless it is already committing.
---@return boolean found false if nothing was running
function Session:cancel()
  return self.dispatcher.deadline:cancel()
end

---As `engine:set_decoder`, for this session alone.
---@param type_name string
---@param decoder? fun(text: string): any
function Session:set_decoder(type_name, decoder)
  self.options = self.options or value_options.of_session(self.generation.options, {})
  value_options.add_decoders(self.options, { [type_name or false] = decoder or false }, 2)
end

---Sets the hints of the statements that follow, in place of any earlier ones.
---@param given? { database: any, table: any, tables: table?, source: string?, primary: boolean? } nil for none
function Session:hint(given)
  if given == nil then
    self.hints = nil
    return
  end
  local ok, hint = pcall(hints.of, given, self.owner.current.rules)
  if not ok then error(hint, 2) end
  self.hints = hint
end

---Has a function take this session's notices, in place of the engine's `on_notice`.
---@param callback? fun(notice: moonshard.ServerNotice) nil goes back to the engine's
function Session:on_notice(callback)
  if callback ~= nil and type(callback) ~= "function" then error("the callback must be a function", 2) end
  callback = callback or self.owner.options.on_notice
  self.dispatcher.deadline.notices = callback and server_notices.inbox(callback)
end

---As `engine:plan`, with this session's variables and hints. It opens no connection, and leaves a transaction as it is.
---@param sql string
---@param ... any the values of `$1`, `$2`, ...
---@return moonshard.Route? plan
---@return string? message
---@return string? sqlstate
function Session:plan(sql, ...)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  local generation = self.dispatcher.transaction and self.generation or self.owner.current
  local call = executions.new { text = sql, params = pack(...), vars = self.vars, hint = self.hints }
  local ok, route = pcall(preview.route, call, generation.schema_cache.previews, generation.offline)
  if ok then return route end
  return errors.report(route)
end

---Rolls back an open transaction, closes cursors, frees advisory locks, and forgets settings, prepared statements and
---hints. Another request's session is left to end with that.
function Session:close()
  if frame.is_foreign(self) then return end
  if frame.was_interrupted(self) then
    self.busy = false
    self.dispatcher.deadline:end_call()
    self.dispatcher:revoke()
  end
  check_free(self, 2)
  if self.block then block.close(self, false) end
  if next(self.portals) then portals.close_all(self) end
  if next(self.prepared) then self.prepared = {} end
  self.dispatcher.settings, self.hints, self.sequence_values = settings.NONE, nil, nil
  self.dispatcher:close()
end

return Session
