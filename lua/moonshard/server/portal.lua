-- A statement with its values: runs it in the session, and relays its rows to the client, all or some at a time.
local Statement = require "moonshard.sql.statement"
local catalog = require "moonshard.catalog"
local copy = require "moonshard.server.copy"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local named_objects = require "moonshard.plan.named_objects"
local notices = require "moonshard.server.notices"
local parameters = require "moonshard.server.parameters"
local point_read = require "moonshard.exec.point_read"
local rows = require "moonshard.ffi.rows"
local script = require "moonshard.ffi.script"
local statements = require "moonshard.server.statement"

local portals = {}

local FIRST_USER_OID = catalog.FIRST_USER_OID

---@class moonshard.ClientPortal: moonshard.SessionPortal
---@field text string
---@field params any[]
---@field types? table<integer, integer> those of its parameters that the client has declared
---@field statement? moonshard.ClientStatement
---@field formats? integer[] the format codes that Bind gave for the result
---@field block? moonshard.Block the one that it was made in, and ends with
---@field rows? { next: (fun(self: any): moonshard.Batch?), close: fun(self: any) } once it has started
---@field inner moonshard.Cursor has the tag, once `rows` is drained
---@field columns? moonshard.ResultColumn[] nil for a statement that gives no rows
---@field convert? fun(batch: moonshard.Batch): moonshard.Batch makes columns binary
---@field rest? moonshard.Batch fetched and not yet sent
---@field was_executed? boolean
---@field was_in_block? boolean before it started
---@field failed? boolean its rows were cut short by an error, so it cannot go on
local Portal = {}
Portal.__index = Portal

---@param text string
---@param params any[]
---@return moonshard.ClientPortal
function portals.new(text, params)
  return setmetatable({ text = text, params = params, statement = nil, rows = nil, inner = nil, columns = nil,
    was_executed = nil }, Portal)
end

---@param text string
---@return string keyword its first word in lower case, or ""
function portals.keyword(text)
  return (text:match "^[%s;]*(%a+)" or text:match("^%a*", script.next(text, 1).first_token)):lower()
end

-- Each data source has its own OIDs for the types that users create, and the session translates them.
local function has_user_type(types)
  for _, oid in pairs(types) do
    if oid >= FIRST_USER_OID then return true end
  end
  return false
end

local function read_point(self, session)
  local dispatcher = session.dispatcher
  if session.block or session.hints or dispatcher.pin then return nil end
  if session.generation ~= session.owner.current then return nil end
  if dispatcher.pools.streams[1] and dispatcher:is_streaming() then return nil end
  if self.types and has_user_type(self.types) then return nil end
  local reply, failure = point_read.relay(session.generation,
    { text = self.text, params = self.params, types = self.types, vars = session.vars }, dispatcher.deadline,
    dispatcher.settings)
  if failure then error(failure, 0) end
  return reply and cursor.buffered(reply)
end

-- asyncpg skips rows with `MOVE FORWARD 10 name`, on a portal that it made with Bind. The session moves only cursors.
local function move_portal(conversation, text)
  local session, statement = conversation.session, assert(Statement.parse(text))
  local plan = named_objects.FetchStmt(statement, statement.root)
  local portal = session.portals[plan.name] --[[@as moonshard.ClientPortal?]]
  if not portal or getmetatable(portal) ~= Portal or plan.direction ~= "forward" or plan.count <= 0 then return nil end
  if session.block then session.dispatcher.transaction:check_usable() end
  portal:check_runnable(session)
  if not portal.rows then
    if portals.keyword(portal.text) == "move" then return nil end
    portal:start(conversation)
    local columns = portal.columns
    local is_binary = columns and portal.formats and statements.formats(portal.formats, #columns, "result columns")
    if columns and is_binary then portal.convert = session:to_binary(columns, is_binary) end
  end
  return ("MOVE %d"):format(portal:skip(plan.count))
end

local function run_in_session(self, conversation)
  local session, keyword = conversation.session, portals.keyword(self.text)
  local tag = keyword == "copy" and copy.run(conversation, self.text)
    or keyword == "move" and move_portal(conversation, self.text)
  if tag then
    self.inner = cursor.empty(tag)
    self.rows = self.inner
    return
  end
  local old_settings = session.dispatcher.settings
  self.was_in_block = session.block ~= nil and not session.block.implicit
  self.rows, self.inner = session:cursor(self.text, true, self.params, self.types)
  local inner = self.inner
  if keyword == "start" then inner.tag = "START TRANSACTION" end
  if session.dispatcher.settings ~= old_settings then parameters.restore(conversation.parameters, session) end
  if inner.columns[1] then
    self.columns = session:columns_of(inner)
  else
    -- `SELECT FROM t` gives rows, though they have no columns.
    self.rest = self.rows:next()
    self.columns = (self.rest or inner.tag == "SELECT 0" and not inner.defines) and inner.columns or nil
  end
end

local has_only_builtin_types = setmetatable({}, { __mode = "k" })

local function point_columns(session, found)
  local columns = found.columns
  if has_only_builtin_types[columns] then return columns end
  for _, column in ipairs(columns) do
    if column.type >= FIRST_USER_OID then return session:columns_of(found) end
  end
  has_only_builtin_types[columns] = true
  return columns
end

---Runs the statement, as far as its columns. A failure is raised.
---@param conversation moonshard.Conversation
function Portal:start(conversation)
  local session = conversation.session
  conversation.text = self.text
  if self.text:find("application_name", 1, true) then parameters.name_application(conversation.parameters, session) end
  local found = read_point(self, session)
  if not found then return run_in_session(self, conversation) end
  self.rows, self.inner, self.columns = found, found, point_columns(session, found)
end

local function split(batch, width, count)
  local bytes, stop = batch.bytes, 0
  for _ = 1, count do stop = rows.locate(bytes, stop, width) end
  return { bytes = bytes:sub(1, stop), count = count }, { bytes = bytes:sub(stop + 1), count = batch.count - count }
end

---@param limit number
---@return integer skipped rows
function Portal:skip(limit)
  local skipped = 0
  self.was_executed = true
  while skipped < limit do
    local batch = self.rest or assert(self.rows):next()
    self.rest = nil
    if not batch then break end
    if skipped + batch.count > limit then batch, self.rest = split(batch, #self.inner.columns, limit - skipped) end
    skipped = skipped + batch.count
  end
  return skipped
end

-- After a portal has been suspended, its tag counts the rows of the last Execute.
local function tag_of(self, sent, is_resumed)
  local tag = self.inner.tag or self.columns and ("SELECT %d"):format(sent) or ""
  if not is_resumed then return tag end
  if not self.columns and tag ~= "" then errors.raise("wrong_state", "the portal has already been run") end
  return (tag:gsub("%d+$", ("%d"):format(sent)))
end

---Writes rows as the servers sent them, and waits whenever the client falls behind.
---@param conversation moonshard.Conversation
---@param limit? integer
---@return string? tag nil if it stopped at the limit
function Portal:send(conversation, limit)
  local source, output, sent, is_resumed = assert(self.rows), conversation.output, 0, self.was_executed
  self.was_executed = true
  if not (self.columns or is_resumed) then
    notices.warn_of_transaction(output, self.inner.tag, self.was_in_block)
    if not conversation.session.block and (self.inner.tag or ""):find "^SET" then
      notices.warn_of_set(output, self.text)
    end
  end
  local batch = self.rest or source:next()
  self.rest = nil
  while batch do
    if limit and sent + batch.count > limit then batch, self.rest = split(batch, #self.inner.columns, limit - sent) end
    if conversation.notices[1] then notices.send(conversation) end
    output:put((self.convert and self.convert(batch) or batch).bytes)
    sent = sent + batch.count
    conversation:flush_if_full()
    if sent == limit then return nil end
    batch = source:next()
  end
  if conversation.notices[1] then notices.send(conversation) end
  self.rows = self.inner
  return tag_of(self, sent, is_resumed)
end

---After ROLLBACK TO, a portal that had failed must not pass for one that has no more rows.
---@param session moonshard.Session
function Portal:check_runnable(session)
  if not self.failed then return end
  if session.block then session.dispatcher.transaction:check_usable() end
  errors.raise("wrong_state", "the portal cannot be run: it was stopped by an error")
end

---Gives up the rows that have not been sent.
function Portal:close()
  local source = self.rows
  self.rest = nil
  if source and source ~= self.inner then
    self.rows = self.inner
    pcall(source.close, source)
  end
end

return portals
