-- The simple protocol: a Query message holds any number of statements, and each gets its own result.
local parse = require "moonshard.ffi.parse"
local portals = require "moonshard.server.portal"
local replies = require "moonshard.server.replies"
local shape = require "moonshard.ffi.shape"
local transaction = require "moonshard.server.transaction"

local simple_query = {}

local NO_PARAMS = {}

local function run(conversation, text)
  local portal = portals.new(text, NO_PARAMS)
  conversation.portal = portal
  portal:start(conversation)
  if portal.columns then conversation.output:put(replies.row_description(portal.columns)) end
  local tag = assert(portal:send(conversation))
  conversation.portal = nil
  return tag
end

local function run_several(conversation, text)
  local spans = shape.split(text)
  -- A syntax error anywhere means that nothing runs.
  conversation.text = text
  parse.statement(text)
  for i, span in ipairs(spans) do
    transaction.begin_implicit(conversation.session)
    conversation.text_before = text:sub(1, span.start)
    local tag = run(conversation, text:sub(span.start + 1, span.stop))
    if i == #spans then return tag end
    replies.complete(conversation.output, tag)
    conversation:flush_if_full()
  end
end

---@param text string
---@return boolean
function simple_query.has_several(text)
  local first = text:find(";", 1, true)
  return first ~= nil and first < #text and shape.try_scan(text) and shape.state.statements > 1
end

---Answers up to, but without, ReadyForQuery. A failure is raised.
---@param conversation moonshard.Conversation
---@param text string
function simple_query.run(conversation, text)
  local tag = (simple_query.has_several(text) and run_several or run)(conversation, text)
  -- The commit may fail, so the last statement is complete only after it.
  transaction.commit_implicit(conversation.session)
  replies.complete(conversation.output, tag)
end

return simple_query
