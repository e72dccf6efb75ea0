-- Everything after log-in: reads a client's messages one by one, and has each answered.
local error_position = require "moonshard.server.error_position"
local errors = require "moonshard.util.errors"
local extended = require "moonshard.server.extended_query"
local notices = require "moonshard.server.notices"
local parameters = require "moonshard.server.parameters"
local replies = require "moonshard.server.replies"
local simple_query = require "moonshard.server.simple_query"
local transaction = require "moonshard.server.transaction"

local conversation = {}

local FLUSH_BYTES = 64 * 1024
local INTERNAL_ERROR, NO_SUCH_PARAMETER = "XX000", "42P02"

---@class moonshard.Conversation
---@field client moonshard.Client
---@field session moonshard.Session
---@field output string.buffer
---@field parameters moonshard.ClientParameters
---@field notices moonshard.NoticeInbox
---@field text string the statement at hand
---@field text_before string what precedes it in its Query message
---@field statement? moonshard.ClientStatement the unnamed one
---@field portal? moonshard.ClientPortal the unnamed one
---@field running? moonshard.ClientPortal the one that an Execute is at work on
---@field named_portals table<string, moonshard.ClientPortal> those in `session.portals` that Bind has made
---@field parsed? moonshard.ClientStatement its ParseComplete is deferred
---@field parsed_name string
---@field is_checking boolean a server is checking `parsed` or `bound`
---@field bound? moonshard.ClientPortal its BindComplete is deferred
---@field bound_name string
---@field describes boolean so is the answer to its Describe
---@field skips boolean after an error in the extended protocol, messages are ignored until Sync
---@field is_gone boolean the client has left
---@field next_type? string of a message that `peek` has read
---@field next_body string
local Conversation = {}
Conversation.__index = Conversation

---@return string? type nil once the client has left
---@return string body
function Conversation:read()
  local type, body = self.next_type, self.next_body
  if type then
    self.next_type, self.next_body = nil, ""
  elseif not self.is_gone then
    type, body = self.client:read()
    self.is_gone = not type
  end
  return type, body or ""
end

---@return string? type that of the next message
function Conversation:peek()
  self.next_type, self.next_body = self:read()
  return self.next_type
end

---Waits until the client has taken the output. If it has left, this raises, which stops the statement.
function Conversation:flush()
  if self.client:flush() then return end
  self.is_gone = true
  errors.raise("connection_lost", "the client has left")
end

---Call between batches of rows. The session is idle then, so it would not notice a request to cancel.
function Conversation:flush_if_full()
  if #self.output < FLUSH_BYTES then return end
  self:flush()
  if self.client.is_cancelled then errors.raise("timeout", "canceling statement due to user request") end
end

---Before COPY starts, sends what the extended protocol has deferred.
Conversation.confirm = extended.confirm

local function send_ready(self)
  local session = self.session
  if self.notices[1] then notices.send(self) end
  if not session.block then extended.close_portals(self) end
  local current = transaction.settings(session)
  if current ~= self.parameters.settings then parameters.report(self.parameters, current, self.output) end
  self.output:put(transaction.status(session))
  self.text = ""
  self:flush()
end

local HANDLERS = {
  P = extended.parse, B = extended.bind, D = extended.describe, E = extended.execute, C = extended.close,
}

function HANDLERS.Q(self, body)
  if self.parsed or self.bound then extended.settle(self) end
  if self.portal then self.portal:close() end
  self.statement, self.portal = nil, nil
  simple_query.run(self, body:sub(1, -2))
  self.text_before = ""
  send_ready(self)
end

function HANDLERS.S(self)
  if self.parsed or self.bound then extended.settle(self) end
  if self.session.block and self.session.block.implicit then
    extended.close_portals(self)
    transaction.commit_implicit(self.session)
  end
  self.skips = false
  send_ready(self)
end

function HANDLERS.H(self)
  extended.settle(self)
  self:flush()
end

function HANDLERS.F(self)
  extended.settle(self)
  errors.refuse("the function call message, which large objects use, is not supported: call the function with SELECT")
end

local function as_error(caught)
  if errors.is(caught) then return caught end
  if caught == "not enough memory" then return errors.new(errors.sqlstate.out_of_memory, "out of memory") end
  return errors.new(INTERNAL_ERROR, tostring(caught))
end

-- A query may run inside a function of the engine's, which is no part of the context that the client knows.
---@param fields table<string, string?>
local function drop_own_context(fields)
  local context = fields.W or ""
  local at = context:find("PL/pgSQL function moonshard.", 1, true)
  if not at then return end
  fields.W = at > 1 and context:sub(1, at - 2) or nil
  if not fields.W then fields.p, fields.q = nil, nil end
end

local function answer_failure(self, type, failure)
  if failure.reported then drop_own_context(failure.reported) end
  -- The fault is that of an earlier Parse or Bind, so this message is among those to skip.
  if self.is_checking and type ~= "S" then type = "P" end
  -- The session complains of the number of values, but a Query has no way to give any.
  if type == "Q" and failure.message:find "^wrong number of parameters: %d+ needed" then
    failure = errors.new(NO_SUCH_PARAMETER, "there is no parameter $" .. failure.message:match "%d+")
  end
  extended.settle_failed(self, failure)
  extended.stop_portals(self)
  transaction.abort(self.session)
  if self.notices[1] then notices.send(self) end
  replies.report(self.output, "ERROR", failure, error_position(failure, self.text, self.text_before))
  self.text_before, self.skips = "", type ~= "Q" and type ~= "S" and type ~= "F"
  if self.skips then self:flush() else send_ready(self) end
end

local function converse(self)
  send_ready(self)
  while true do
    local type, body = self:read()
    if not type then return end
    -- There is no handler for the CopyData that a client still sends after its COPY has failed.
    local handler = (type == "S" or not self.skips) and HANDLERS[type]
    if handler then
      self.client.is_cancelled = false
      local ok, caught = pcall(handler, self, body)
      if self.is_gone then return end
      if not ok then answer_failure(self, type, as_error(caught)) end
      -- A pipeline may be of any length, and its replies must not pile up.
      if #self.output >= FLUSH_BYTES then self:flush() end
    end
  end
end

---Serves a client until it leaves. The caller then closes its session.
---@param client moonshard.Client
function conversation.run(client)
  local ok, started = errors.try(parameters.start, client)
  if not ok then
    client:fatal(started.sqlstate, started.message)
    return
  end
  local self = setmetatable({
    client = client, session = client.session, output = client.output, parameters = started, text = "",
    text_before = "", notices = notices.listen(client.session), named_portals = {}, parsed_name = "",
    bound_name = "", is_checking = false, describes = false, skips = false, is_gone = false, next_body = "",
  }, Conversation)
  local ended, failure = pcall(converse, self)
  if not (ended or self.is_gone) then error(failure, 0) end
end

return conversation
