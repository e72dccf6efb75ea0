-- The simple protocol: a Query message holds any number of statements, and each gets its own result.
local multi_statement = require "moonshard.server.multi_statement"
local portals = require "moonshard.server.portal"
local replies = require "moonshard.server.replies"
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
  conversation.text = text
  for statement, text_before, is_last in multi_statement.each(conversation.session, text) do
    conversation.text_before = text_before
    local tag = run(conversation, statement)
    if is_last then return tag end
    replies.complete(conversation.output, tag)
    conversation:flush_if_full()
  end
end

---Answers up to, but without, ReadyForQuery. A failure is raised.
---@param conversation moonshard.Conversation
---@param text string
function simple_query.run(conversation, text)
  local tag = (multi_statement.has_several(text) and run_several or run)(conversation, text)
  -- The commit may fail, so the last statement is complete only after it.
  transaction.commit_implicit(conversation.session)
  replies.complete(conversation.output, tag)
end

return simple_query
