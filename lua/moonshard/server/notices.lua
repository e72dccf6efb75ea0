-- Sends the servers' notices to a client, and makes those about its own BEGIN, COMMIT and SET.
local errors = require "moonshard.util.errors"
local replies = require "moonshard.server.replies"
local server_notices = require "moonshard.exec.server_notices"

local notices = {}

local IN_TRANSACTION, NO_TRANSACTION = errors.sqlstate.active_transaction, errors.sqlstate.no_transaction

---@param session moonshard.Session
---@return moonshard.NoticeInbox
function notices.listen(session)
  local inbox = server_notices.inbox()
  session.dispatcher.deadline.notices = inbox
  return inbox
end

---Writes the waiting notices.
---@param conversation moonshard.Conversation
function notices.send(conversation)
  for _, each in ipairs(conversation.notices:take(conversation.session.generation.rules, conversation.text)) do
    replies.report(conversation.output, each.severity, each.notice)
  end
end

local OPENS, ENDS = { BEGIN = true, ["START TRANSACTION"] = true }, { COMMIT = true, ROLLBACK = true }

---Warns of a BEGIN inside a transaction block, and of a COMMIT or ROLLBACK outside one.
---@param output string.buffer
---@param tag string?
---@param was_in_block boolean before the statement
function notices.warn_of_transaction(output, tag, was_in_block)
  if was_in_block and OPENS[tag] then
    replies.report(output, "WARNING", errors.new(IN_TRANSACTION, "there is already a transaction in progress"))
  elseif not was_in_block and ENDS[tag] then
    replies.report(output, "WARNING", errors.new(NO_TRANSACTION, "there is no transaction in progress"))
  end
end

local NEEDS_BLOCK = { LOCAL = true, TRANSACTION = true, CONSTRAINTS = true }

---Warns of a SET that has no effect, since no transaction block is open.
---@param output string.buffer
---@param text string
function notices.warn_of_set(output, text)
  local word = text:upper():match "^%s*SET%s+(%a+)%s"
  if not NEEDS_BLOCK[word] then return end
  local message = ("SET %s can only be used in transaction blocks"):format(word)
  replies.report(output, "WARNING", errors.new(NO_TRANSACTION, message))
end

return notices
