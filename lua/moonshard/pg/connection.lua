-- One PostgreSQL session on the extended protocol: queue statements, flush them, read their replies.
local FIRST_USER_OID = require("moonshard.catalog").FIRST_USER_OID
local encoded = require "moonshard.pg.encoded"
local errors = require "moonshard.util.errors"
local prepared = require "moonshard.pg.prepared"
local startup = require "moonshard.pg.startup"
local value = require "moonshard.util.value"
local wire = require "moonshard.ffi.wire"

local connection = {}

local NO_PARAMS, NO_COLUMNS = {}, {}
local UNNAMED = ""
local TRANSACTION_STATUS = { I = "idle", T = "open", E = "failed" }
local EXECUTE_ALL = "E\0\0\0\9\0\0\0\0\0"
local NO_SUCH_STATEMENT = "26000"
local CANCEL_PAUSE = 0.001
-- A wait that was cut short, or a lack of resources: no fault of a prepared statement's age.
local NOT_STALE = { ["40"] = true, ["53"] = true, ["55"] = true, ["57"] = true }

-- Keeps the parameters' texts alive while C copies them.
local texts = {}
-- A statement's replies describe the same columns every time, so they share one read-only list.
local columns_described_by = setmetatable({}, { __mode = "v" })

---@class moonshard.Batch
---@field bytes string consecutive DataRow messages
---@field count integer

---@class moonshard.Reply
---@field columns moonshard.ResultColumn[] shared: do not change
---@field tag? string
---@field count? integer
---@field param_types? integer[] only for a description
---@field exact_text? boolean as for a cursor
---@field transcoded? boolean as for a cursor
---@field unfinished? boolean more rows follow
---@field [integer] moonshard.Batch

---@class moonshard.Connection
---@field channel moonshard.Channel
---@field status "idle"|"open"|"failed"|"busy" of the transaction; busy until ReadyForQuery
---@field source moonshard.Source
---@field host moonshard.Host
---@field cancel_key? string
---@field cancelling_until? number a request to cancel is on its way
---@field may_be_cancelled? boolean one was sent and not confirmed, so it could still strike
---@field round? integer|false the deadline's, when it was last listed there
---@field portals? integer how many have been named
---@field reader? moonshard.Feed must take its replies before anything else is sent
---@field completed integer how many statements have succeeded
---@field inexact? boolean its user's settings spoil text in ways that the server has not reported
---@field default_isolation? string the server's when it was opened; read with the common settings, if there are any
---@field needs_reset? boolean it ran code that may have left something on it
---@field prepared? moonshard.PreparedCache
---@field due table<integer, moonshard.Prepared?> by their place in the pipeline
---@field validated table<integer, moonshard.Prepared?> by the place of the request that follows them
---@field unread? table<integer, true?> the places of the requests whose replies `read` skips
---@field asked integer requests in the pipeline
---@field answered integer
---@field opened_at number
---@field parked_at number
---@field lease moonshard.Lease its latest, if it is a pool's
local Connection = {}
Connection.__index = Connection

---@param source moonshard.Source
---@param host moonshard.Host
---@param lease? moonshard.Lease
---@param settings? table<string, string> more for the session to start with
---@return moonshard.Connection
function connection.open(source, host, lease, settings)
  if source.driver then
    errors.refuse('data source "%s" is for %s; only PostgreSQL is supported', source.name, source.driver)
  end
  local channel, cancel_key = startup.connect(source, host, lease, settings)
  local now = host.now()
  return setmetatable({
    channel = channel, status = "idle", cancel_key = cancel_key, opened_at = now, parked_at = now, completed = 0,
    prepared = prepared.new(source), due = {}, validated = {}, asked = 0, answered = 0, source = source,
    host = host,
  }, Connection)
end

local function check_param_count(count)
  if count <= wire.MAX_PARAMS then return count end
  errors.raise("limit_exceeded", "a statement has %d parameters; PostgreSQL takes at most 65535 (pass an array)", count)
end

local function queue_parse(output, name, sql, types)
  wire.parse(output, name, sql, types, types and check_param_count(table.maxn(types)) or 0)
end

local function queue_bind(output, portal, name, params)
  local count = check_param_count(params.n or #params)
  local only = count == 1 and portal == UNNAMED and value.text(params[1])
  if only then return wire.bind_one(output, name, only) end
  for i = 1, count do texts[i] = value.text(params[i]) end
  wire.bind(output, portal, name, texts, count)
  for i = 1, count do texts[i] = nil end
end

---Adds a statement to the pipeline. If this raises, call `discard`.
---@param sql string
---@param params? table values, with their count in `n` if any is nil; or with `is_binary`, as `wire.bind_binary` takes
---@param types? table<integer, integer>
---@param row_limit? integer stops after these, in a portal that lasts as long as the transaction
---@return string? portal its name
function Connection:queue(sql, params, types, row_limit)
  local output, portal = self.channel.output, UNNAMED
  if row_limit then
    self.portals = (self.portals or 0) + 1
    portal = "moonshard_" .. self.portals
  end
  self.asked = self.asked + 1
  local bytes = not (params or types or row_limit) and encoded.statement(sql)
  if bytes then
    output:put(bytes)
    return nil
  end
  queue_parse(output, UNNAMED, sql, types)
  if params and params.is_binary then
    wire.bind_binary(output, portal, params)
  else
    queue_bind(output, portal, UNNAMED, params or NO_PARAMS)
  end
  wire.describe(output, "P", portal)
  wire.execute(output, portal, row_limit or 0)
  return row_limit and portal
end

---Like `queue`, for an entry of `prepared`. If it fails before it runs, the failure is marked `can_retry`.
---@param entry moonshard.Prepared
---@param sql string
---@param params? table
---@param types? table<integer, integer> for a new entry
---@param guard_sql? string for a new entry: it is stale once this query's columns change
function Connection:queue_prepared(entry, sql, params, types, guard_sql)
  local output, is_new = self.channel.output, not entry.columns
  self.asked = self.asked + 1
  self.due[self.asked] = entry
  if guard_sql then
    entry.guard = entry.name .. "_guard"
    queue_parse(output, entry.guard, guard_sql)
  end
  if entry.guard then wire.describe(output, "S", entry.guard) end
  if is_new then
    queue_parse(output, entry.name, sql, types)
  elseif not params or (params.n or #params) == 0 then
    entry.run = entry.run or encoded.run(entry.name)
    output:put(entry.run)
    return
  end
  queue_bind(output, UNNAMED, entry.name, params or NO_PARAMS)
  -- The server refuses a statement whose columns have changed, so they are asked for only once.
  if is_new then wire.describe(output, "P", UNNAMED) end
  output:put(EXECUTE_ALL)
end

---Like `queue`, but there is no reply to read: its failure is that of the next request.
---@param sql string
---@param params? table
function Connection:queue_unread(sql, params)
  self:queue(sql, params)
  self.unread = self.unread or {}
  self.unread[self.asked] = true
end

---Like `queue`, for the rows of a cursor that is open on the server.
---@param portal string its name
---@param row_limit? integer
---@param like? { sql: string, params: table?, types: table? } is not run, but gives the columns their names
function Connection:queue_cursor(portal, row_limit, like)
  local output = self.channel.output
  self.asked = self.asked + 1
  if like then
    queue_parse(output, UNNAMED, like.sql, like.types)
    queue_bind(output, UNNAMED, UNNAMED, like.params or NO_PARAMS)
  end
  wire.describe(output, "P", like and UNNAMED or portal)
  wire.execute(output, portal, row_limit or 0)
end

---Adds a request for more of a portal's rows.
---@param portal string
---@param row_limit integer
function Connection:queue_fetch(portal, row_limit)
  wire.execute(self.channel.output, portal, row_limit)
end

---Has a portal closed ahead of the next request. There is no reply to read.
---@param portal string
function Connection:queue_close(portal)
  wire.frame(self.channel.output, "C", "P" .. portal .. "\0")
end

---Has the server parse a statement, and so lock its tables, without running it. There is no reply to read:
---its failure is that of the next request.
---@param sql string
function Connection:queue_analysis(sql)
  local bytes = encoded.analysis(sql)
  if bytes then self.channel.output:put(bytes) else queue_parse(self.channel.output, UNNAMED, sql) end
end

---Like `queue_analysis`, for an entry of `prepared`. It is bound and not run, so the server parses it again only if
---its tables have changed. A request that is not prepared must follow.
---@param entry moonshard.Prepared
---@param sql string with no parameters
function Connection:queue_validation(entry, sql)
  local output = self.channel.output
  if not entry.columns then queue_parse(output, entry.name, sql) end
  wire.bind(output, UNNAMED, entry.name, texts, 0)
  self.validated[self.asked + 1] = entry
end

---Adds a request for a statement's columns and parameter types, without running it.
---@param sql string
---@param types? table<integer, integer>
function Connection:queue_description(sql, types)
  self.asked = self.asked + 1
  queue_parse(self.channel.output, UNNAMED, sql, types)
  wire.describe(self.channel.output, "S", UNNAMED)
end

---@return integer bytes
function Connection:queued_size()
  return #self.channel.output
end

local function end_pipeline(self)
  if self.answered < self.asked then self.due, self.validated, self.unread = {}, {}, nil end
  self.asked, self.answered = 0, 0
  if self.prepared then self.prepared:settle() end
end

---Forgets what is queued and not yet sent.
function Connection:discard()
  self.channel.output:reset()
  if self.asked > 0 then end_pipeline(self) end
end

-- These go first, where no failure can make the server skip them.
local function close_unwanted(output, cache)
  local rest = output:get()
  for _, name in ipairs(cache.unwanted) do wire.frame(output, "C", "S" .. name .. "\0") end
  output:put(rest)
  cache.unwanted = {}
end

local function enlist(self, deadline)
  self.round, self.channel.patience = deadline.round, false
  if deadline.round then deadline[#deadline + 1] = self end
end

local function heed_deadline(self, deadline, shielded)
  while self.cancelling_until and self.channel.deadlock ~= false and self.host.now() < self.cancelling_until do
    self.host.sleep(CANCEL_PAUSE)
  end
  self.channel.deadlock = nil
  local failure = not shielded and deadline:failure()
  if failure then
    self:discard()
    error(failure, 0)
  end
  if self.round ~= deadline.round then enlist(self, deadline) end
  self.channel.patience = shielded and deadline:patience()
end

---Sends the pipeline, in one write if it fits. The server skips whatever follows a statement that fails.
---If its user's time is up, this raises and sends nothing.
---@param shielded? boolean the pipeline is sent even so, and is never cancelled
---@param ending? string in place of the Sync message
function Connection:flush(shielded, ending)
  if self.channel.user_deadline then heed_deadline(self, self.channel.user_deadline, shielded) end
  self.status, self.channel.unanswered, self.channel.shielded = "busy", self.completed > 0, shielded
  if self.prepared and self.prepared.unwanted[1] then close_unwanted(self.channel.output, self.prepared) end
  self.channel.output:put(ending or wire.SYNC)
  self.channel:flush()
end

local function note_ready(self, type, body)
  local status = type == "Z" and TRANSACTION_STATUS[body]
  if not status then self.channel:unexpected(type) end
  self.status = status
end

-- The OID of a user's type means something else on each source, so such columns say where they are from.
local function read_columns(self, body)
  local columns = columns_described_by[body]
  if columns then return columns end
  local source = self.source.name
  local own_key = source .. "\0" .. body
  columns = columns_described_by[own_key] or wire.columns(body) or self.channel:unexpected("T")
  for _, column in ipairs(columns) do
    if column.type >= FIRST_USER_OID then column.source, body = source, own_key end
  end
  columns_described_by[body] = columns
  return columns
end

local function new_reply(self, columns)
  local channel = self.channel
  return {
    nil, columns = columns, tag = "", count = nil, exact_text = channel.exact_text == true and not self.inexact,
    transcoded = channel.transcoded,
  }
end

---Reads as far as BindComplete. Up to there, a prepared statement has done nothing.
---@return moonshard.Error? failure
local function read_binding(self, entry)
  local channel = self.channel
  local type, body
  repeat type, body = channel:receive(-1) until type ~= "t" and type ~= "T" and type ~= "1" and type ~= "3"
  if type == "2" then return nil end
  if type ~= "E" then channel:unexpected(type) end
  local failure = channel:server_error(body)
  if not NOT_STALE[failure.sqlstate:sub(1, 2)] then
    failure.can_retry = true
    if failure.sqlstate == NO_SUCH_STATEMENT then self.prepared:note_loss(entry) end
  end
  if failure.can_retry or entry.must_succeed then self.prepared:drop(entry) end
  return failure
end

-- The commonest reply, without a loop or a message's worth of garbage.
local function read_at_once(self, columns)
  local tag, bytes, count = self.channel:receive_reply(#columns)
  if not tag then return nil end
  local reply = new_reply(self, columns)
  reply[1] = count > 0 and { bytes = bytes, count = count } or nil
  reply.tag, reply.count, self.completed = tag, wire.tag_count(tag), self.completed + 1
  return reply
end

---@return moonshard.Error? failure
local function skip_unread(self)
  local unread = self.unread
  self.unread = nil
  while unread[self.answered + 1] do
    unread[self.answered + 1] = nil
    local reply, failure = self:read()
    if not reply then return failure end
  end
  self.unread = next(unread) and unread
end

---Reads the reply to the next queued request. A failure ends the pipeline; `finish` is still due.
---Raises only if the connection is lost.
---@param known_columns? moonshard.ResultColumn[] to go on with an unfinished reply
---@param byte_limit? integer|false returns an unfinished reply once it holds this much
---@return moonshard.Reply? reply
---@return moonshard.Error? failure
function Connection:read(known_columns, byte_limit)
  local channel = self.channel
  local reply, width, param_types, entry = nil, -1, nil, nil
  if channel.user_deadline and self.round ~= channel.user_deadline.round then enlist(self, channel.user_deadline) end
  if known_columns then
    reply, width = { columns = known_columns }, #known_columns
  else
    local earlier_failure = self.unread and skip_unread(self)
    if earlier_failure then return nil, earlier_failure end
    self.answered = self.answered + 1
    entry, self.due[self.answered] = self.due[self.answered], nil
    local validated = not entry and self.validated[self.answered]
    if validated then
      self.validated[self.answered] = nil
      local failure = read_binding(self, validated)
      if failure then return nil, failure end
      validated.columns = NO_COLUMNS
    end
  end
  if entry then
    local whole = entry.columns and read_at_once(self, entry.columns)
    if whole then return whole end
    local failure = read_binding(self, entry)
    if failure then return nil, failure end
    if entry.columns then reply, width = new_reply(self, entry.columns), #entry.columns end
  end
  while true do
    local type, body, rows = channel:receive(width)
    if type == "D" and reply then
      reply[#reply + 1] = { bytes = body, count = rows }
      byte_limit = byte_limit and byte_limit - #body
      if byte_limit and byte_limit <= 0 then break end
    elseif type == "s" and reply then
      break
    elseif (type == "T" or type == "n") and not reply then
      local columns = NO_COLUMNS
      if type == "T" then
        columns = read_columns(self, body)
        width = #columns
      end
      if param_types then return { columns = columns, param_types = param_types } end
      if entry then entry.columns = columns end
      reply = new_reply(self, columns)
    elseif type == "C" and reply and body:byte(-1) == 0 then
      reply.tag = body:sub(1, -2)
      reply.count, self.completed = wire.tag_count(reply.tag), self.completed + 1
      return reply
    elseif type == "I" and reply then
      return reply
    elseif type == "E" then
      if entry and entry.must_succeed then self.prepared:drop(entry) end
      return nil, channel:server_error(body)
    elseif type == "t" and not reply then
      param_types = wire.param_types(body) or channel:unexpected(type)
    elseif type == "G" or type == "H" or type == "W" then
      channel:fail("refused", "COPY to or from the client is not supported")
    elseif type ~= "3" and (reply or (type ~= "1" and type ~= "2")) then
      channel:unexpected(type)
    end
  end
  reply.unfinished, channel.received = true, 0
  return reply
end

---Drops the replies to the next requests in one step. If any needs a closer look, it drops none, and `read` is due.
---@param count integer
---@return boolean dropped
function Connection:skip(count)
  local channel, due, first, last = self.channel, self.due, self.answered + 1, self.answered + count
  if self.unread then return false end
  for i = first, last do
    if self.validated[i] or due[i] and not due[i].columns then return false end
  end
  if channel.user_deadline and self.round ~= channel.user_deadline.round then enlist(self, channel.user_deadline) end
  if not channel:skip_replies(count) then return false end
  for i = first, last do due[i] = nil end
  self.answered, self.completed = last, self.completed + count
  return true
end

local function read_ending(self)
  local channel, first_failure = self.channel, nil
  local type, body = channel:receive(-1)
  while type == "E" do
    local failure = channel:server_error(body)
    first_failure = first_failure or failure
    type, body = channel:receive(-1)
  end
  note_ready(self, type, body)
  return first_failure
end

---Reads the end of the pipeline. Outside a transaction block the commit happens here, and may fail.
---@return moonshard.Error? failure
function Connection:finish()
  local status, ended, failure = self.channel:take_ready(), true, nil
  if status then self.status = status else ended, failure = pcall(read_ending, self) end
  if not ended then
    -- Even a FATAL error may have come after the commit.
    if errors.is(failure) then (failure --[[@as moonshard.Error]]).abandoned = true end
    error(failure, 0)
  end
  end_pipeline(self)
  return failure
end

---@return integer? pid of the server's process; PgBouncer makes one up
function Connection:pid()
  local a, b, c, d = (self.cancel_key or ""):byte(1, 4)
  return d and ((a * 256 + b) * 256 + c) * 256 + d
end

---@return boolean
function Connection:is_closed()
  return self.channel.closed
end

local function reset(self)
  self:queue("DISCARD ALL")
  self:flush(true)
  local reply = self:read()
  if not self:finish() and reply then self.needs_reset = nil end
  if self.prepared then self.prepared:clear() end
end

---Readies the connection for a pool. False unless the next user would find it as if new.
---@param seconds number after which the host may close it
---@return boolean
function Connection:park(seconds)
  local channel = self.channel
  if self.status ~= "idle" or channel.closed or #channel.output > 0 then return false end
  if self.cancelling_until or self.may_be_cancelled then return false end
  if self.needs_reset then pcall(reset, self) end
  self.inexact, channel.user_deadline, channel.patience = nil, nil, false
  return not self.needs_reset and #channel.input == 0 and channel:has_first_settings()
    and channel.socket:park(seconds)
end

---@return boolean alive
function Connection:resume()
  return self.channel.socket:resume()
end

---Hangs up, and asks the server to stop work, since it notices a hang-up only when it next writes.
function Connection:cancel()
  self.channel:close()
  if self.cancel_key then startup.cancel(self.source, self.host, self.cancel_key, self.channel.secured) end
end

---Asks the server to stop work, and keeps the connection. The caller has set `cancelling_until`.
function Connection:interrupt()
  local key, channel = self.cancel_key, self.channel
  if key and not startup.cancel(self.source, self.host, key, channel.secured, self.cancelling_until) then
    self.may_be_cancelled = true
  end
  self.cancelling_until = nil
end

function Connection:close()
  local channel = self.channel
  -- Saying goodbye keeps the server's log quiet. The deadline has passed, so this never waits.
  if not channel.closed and self.status ~= "busy" then channel.socket:send(wire.TERMINATE, 0) end
  channel:close()
end

return connection
