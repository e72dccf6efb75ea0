-- The extended protocol: Parse, Bind, Describe, Execute and Close.
--
-- Checking a Parse costs a round trip, and most are followed at once by Bind, Describe and Execute, where running the
-- statement finds the same faults. So the replies to those three are deferred. Execute sends them once the statement
-- has started; any other message first has them settled, by asking a server for a description.
local errors = require "moonshard.util.errors"
local host = require "moonshard.standalone.host"
local multi_statement = require "moonshard.server.multi_statement"
local parse = require "moonshard.ffi.parse"
local portals = require "moonshard.server.portal"
local quote = require "moonshard.sql.quote"
local replies = require "moonshard.server.replies"
local requests = require "moonshard.server.requests"
local statements = require "moonshard.server.statement"
local transaction = require "moonshard.server.transaction"

local extended = {}

local STATEMENT = ("S"):byte()
local NO_SUCH_STATEMENT, NO_SUCH_PORTAL, DUPLICATE_STATEMENT, DUPLICATE_PORTAL = "26000", "34000", "42P05", "42P03"
local ENDS_FAILURE = { commit = true, ["end"] = true, rollback = true, abort = true }
local ENDS_TRANSACTION = { COMMIT = true, ROLLBACK = true, ["DISCARD ALL"] = true }

---@return any never it raises
local function fail(sqlstate, format, name)
  error(errors.new(sqlstate, format:format(name)), 0)
end

local function has_failed(session)
  return session.block and session.dispatcher.transaction.failed
end

local function check_usable(session, text)
  if has_failed(session) and not ENDS_FAILURE[portals.keyword(text)] then
    session.dispatcher.transaction:check_usable()
  end
end

---@return moonshard.ClientStatement
local function find_statement(self, name)
  if name == "" then
    return self.statement or fail(NO_SUCH_STATEMENT, "unnamed prepared statement does not exist", name)
  end
  return self.session.prepared[name] or fail(NO_SUCH_STATEMENT, 'prepared statement "%s" does not exist', name)
end

local function store_statement(self, name, statement)
  if name == "" then self.statement = statement else self.session.prepared[name] = statement end
  if name ~= "" and statement then statement.made_at = host.now() end
end

local function close_portal(self, name)
  local portal
  if name == "" then
    portal, self.portal = self.portal, nil
  else
    portal, self.session.portals[name], self.named_portals[name] = self.session.portals[name], nil, nil
  end
  if portal then portal:close() end
end

-- A cursor that DECLARE made is a portal too. It is read as FETCH would read it.
---@return moonshard.ClientPortal
---@return boolean? is_cursor
local function find_portal(self, name, limit)
  local portal = self.portal
  if name ~= "" then portal = self.session.portals[name] end
  if portal and name ~= "" and portal ~= self.named_portals[name] then
    local text = ("FETCH FORWARD %s FROM %s"):format(limit or "ALL", quote.name(name))
    portal = portals.new(text, {})
    portal.statement = { text = text }
    return portal, true
  end
  if portal and (not portal.block or portal.block == self.session.block) then return portal, false end
  return fail(NO_SUCH_PORTAL, 'portal "%s" does not exist', name)
end

local function binary_columns(portal, columns)
  return portal.formats and columns and statements.formats(portal.formats, #columns, "result columns")
end

local function put_columns(output, columns, is_binary)
  output:put(columns and replies.row_description(columns, is_binary) or replies.NO_DATA)
end

local function confirm_parse(self)
  if self.parsed then self.output:put(replies.PARSE_COMPLETE) end
  self.parsed = nil
end

local function confirm_bind(self)
  if self.bound then self.output:put(replies.BIND_COMPLETE) end
  self.bound = nil
end

local function start(self, portal)
  portal:start(self)
  local columns = portal.columns
  if columns then statements.check_columns(portal.statement, columns) end
  local is_binary = binary_columns(portal, columns)
  if is_binary then portal.convert = self.session:to_binary(columns, is_binary) end
  return is_binary
end

-- Does what Bind does in PostgreSQL: finds bad values and formats, and fixes the moment whose data a query sees.
local function settle_bind(self, portal)
  local statement = portal.statement
  statements.describe(statement, self.session)
  statements.check_values(statement, self.session, portal.params)
  local is_binary = binary_columns(portal, statement.columns)
  if statement.only_reads then
    transaction.begin_implicit(self.session)
    portal.block = self.session.block
    start(self, portal)
  end
  extended.confirm(self, statement.columns, is_binary)
end

---Sends the replies that were deferred.
---@param self moonshard.Conversation
function extended.settle(self)
  if self.parsed then
    self.text, self.is_checking = self.parsed.text, true
    statements.describe(self.parsed, self.session)
    confirm_parse(self)
  end
  self.is_checking = true
  if self.bound then settle_bind(self, self.bound) end
  self.is_checking = false
end

local FOUND_BY_PARSE = { ["42601"] = true, ["42P18"] = true, ["25P02"] = true }
-- Parse looks up the names in these statements. In the others it checks only the syntax.
local IS_ANALYSED = { select = true, insert = true, update = true, delete = true, merge = true, with = true,
  values = true, table = true, declare = true, explain = true, call = true, [""] = true }
local NO_PRIVILEGE = "42501"

local function is_of_parse(text, failure, context)
  local sqlstate = failure.sqlstate
  if FOUND_BY_PARSE[sqlstate] then return true end
  if not IS_ANALYSED[portals.keyword(text)] then return false end
  return failure.position or context == "" and sqlstate:find "^42" and sqlstate ~= NO_PRIVILEGE
end

---Before an error is reported, sends the deferred replies that PostgreSQL would have sent before it found that error.
---@param self moonshard.Conversation
---@param failure moonshard.Error
function extended.settle_failed(self, failure)
  local context = failure.reported and failure.reported.W or ""
  if self.parsed and (self.is_checking or is_of_parse(self.parsed.text, failure, context)) then
    store_statement(self, self.parsed_name, nil)
  else
    confirm_parse(self)
    local is_of_bind = self.is_checking or failure.sqlstate == errors.sqlstate.protocol_violation
      or context:find "portal.* parameter %$" or failure.sqlstate == errors.sqlstate.refused
    if not is_of_bind then confirm_bind(self) end
  end
  -- A Bind that has failed leaves no portal.
  if self.bound then close_portal(self, self.bound_name) end
  self.parsed, self.bound, self.describes, self.is_checking = nil, nil, false, false
end

---@param self moonshard.Conversation
---@param body string
function extended.parse(self, body)
  if self.parsed or self.bound then extended.settle(self) end
  local name, text, declared = requests.parse(body)
  if name == "" then self.statement = nil end
  if multi_statement.has_several(text) then
    errors.raise("syntax", "cannot insert multiple commands into a prepared statement")
  end
  -- A syntax error comes before the complaint that the block has failed.
  if has_failed(self.session) and parse.statement(text)[1] then check_usable(self.session, text) end
  if name ~= "" and self.session.prepared[name] then
    statements.describe({ text = text, declared = declared }, self.session)
    fail(DUPLICATE_STATEMENT, 'prepared statement "%s" already exists', name)
  end
  self.parsed, self.parsed_name = { text = text, declared = declared, columns = nil }, name
  store_statement(self, name, self.parsed)
end

---@param self moonshard.Conversation
---@param body string
function extended.bind(self, body)
  local name, statement_name, values, value_formats, result_formats = requests.bind(body)
  if self.bound or self.parsed and self.parsed_name ~= statement_name then extended.settle(self) end
  local session, statement = self.session, find_statement(self, statement_name)
  self.text = statement.text
  if has_failed(session) then
    confirm_parse(self)
    statements.check_count(statement, values)
    check_usable(session, statement.text)
  end
  if name ~= "" and session.portals[name] then
    extended.settle(self)
    statements.check_count(statement, values)
    fail(DUPLICATE_PORTAL, 'cursor "%s" already exists', name)
  end
  local portal = portals.new(statement.text, values)
  portal.statement, portal.types = statement, statements.bind(statement, session, values, value_formats)
  -- A list of formats that does not fit the columns must be found before the statement has any effect.
  if result_formats and result_formats[2] then
    if not statement.columns then statements.describe(statement, session) end
    if statement.columns and #statement.columns ~= #result_formats then
      statements.describe(statement, session)
      statements.check_values(statement, session, values)
      statements.formats(result_formats, #statement.columns, "result columns")
    end
  end
  if name == "" and self.portal then close_portal(self, name) end
  portal.formats, portal.block, self.bound, self.bound_name = result_formats, session.block, portal, name
  if name == "" then
    self.portal = portal
  else
    session.portals[name], self.named_portals[name], portal.savepoints = portal, portal, {}
    portal.made_at = host.now()
    for _, each in ipairs(session.block and session.block.savepoints or {}) do portal.savepoints[each] = true end
  end
end

local function describe_statement(self, name)
  extended.settle(self)
  local statement = find_statement(self, name)
  self.text = statement.text
  statements.describe(statement, self.session)
  if statement.columns then check_usable(self.session, statement.text) end
  replies.parameter_description(self.output, statement.types)
  put_columns(self.output, statement.described or statement.columns)
end

local function is_bound_last(self, name)
  return self.bound ~= nil and self.bound == (name == "" and self.portal or self.named_portals[name])
end

---@param self moonshard.Conversation
---@param body string
function extended.describe(self, body)
  local name = body:sub(2, -2)
  if body:byte() == STATEMENT then return describe_statement(self, name) end
  if is_bound_last(self, name) and not self.describes then
    self.describes = true
    return
  end
  extended.settle(self)
  local portal = find_portal(self, name)
  local statement = assert(portal.statement)
  if not portal.rows then statements.describe(statement, self.session) end
  if statement.columns then check_usable(self.session, statement.text) end
  put_columns(self.output, statement.columns, binary_columns(portal, statement.columns))
end

-- The statements before a Sync are one transaction. A lone one needs no block, which saves a round trip, unless it
-- could commit and then fail on its columns. JDBC runs a statement again if they have changed.
local function needs_block(self, portal)
  if self:peek() ~= "S" then return not transaction.stands_alone(portal.text, portals.keyword(portal.text)) end
  local statement = portal.statement
  return (statement.columns or portal.formats) and statements.writes_and_returns(statement)
end

---Sends the deferred replies of a portal that has started.
---@param self moonshard.Conversation
---@param columns? moonshard.ResultColumn[]
---@param is_binary? boolean[]
function extended.confirm(self, columns, is_binary)
  confirm_parse(self)
  confirm_bind(self)
  if self.describes then put_columns(self.output, columns, is_binary) end
  self.describes = false
end

---@param self moonshard.Conversation
---@param body string
function extended.execute(self, body)
  local name, limit = requests.execute(body)
  if not is_bound_last(self, name) then extended.settle(self) end
  local portal, is_cursor = find_portal(self, name, limit)
  if portal ~= self.bound and has_failed(self.session) and parse.statement(portal.text)[1] then
    check_usable(self.session, portal.text)
  end
  self.running = portal
  if portal.rows or portal.failed then
    self.text = portal.text
    portal:check_runnable(self.session)
  else
    if not self.session.block and needs_block(self, portal) then transaction.begin_implicit(self.session) end
    local is_binary = start(self, portal)
    extended.confirm(self, portal.columns, is_binary)
  end
  local tag = portal:send(self, limit)
  self.running = nil
  if not tag then return self.output:put(replies.SUSPENDED) end
  replies.complete(self.output, is_cursor and tag:gsub("^FETCH", "SELECT") or tag)
  if not ENDS_TRANSACTION[tag] then return end
  -- The session closes the named portals that ROLLBACK TO ends.
  if not self.session.block then
    extended.close_portals(self)
  elseif portal == self.portal then
    close_portal(self, "")
  end
end

---@param self moonshard.Conversation
---@param body string
function extended.close(self, body)
  extended.settle(self)
  local name = body:sub(2, -2)
  if body:byte() == STATEMENT then store_statement(self, name, nil) else close_portal(self, name) end
  self.output:put(replies.CLOSE_COMPLETE)
end

---After an error: stops the portal that was running, and the unnamed one, which the session does not know of.
---@param self moonshard.Conversation
function extended.stop_portals(self)
  for _, portal in pairs { self.running, self.portal } do
    portal.failed = true
    portal:close()
  end
  self.running = nil
end

---Closes the portals that Bind has made. They end with their transaction.
---@param self moonshard.Conversation
function extended.close_portals(self)
  if self.portal then close_portal(self, "") end
  if next(self.named_portals) == nil then return end
  for name, portal in pairs(self.named_portals) do
    if self.session.portals[name] == portal then close_portal(self, name) end
  end
  self.named_portals = {}
end

return extended
