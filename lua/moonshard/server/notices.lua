-- Collects the servers' notices during a statement, and passes on those that one PostgreSQL would have sent.
local errors = require "moonshard.util.errors"
local logical_names = require "moonshard.exec.logical_names"
local redaction = require "moonshard.exec.redaction"
local replies = require "moonshard.server.replies"

local notices = {}

-- They wait in memory until the statement answers.
local MOST_BYTES = 16 * 2 ^ 20
-- These are about the engine's own BEGIN and COMMIT. Those about the client's are made by `warn_of_transaction`.
local IN_TRANSACTION, NO_TRANSACTION = errors.sqlstate.active_transaction, errors.sqlstate.no_transaction

---@class moonshard.Notices
---@field bytes integer of all that have arrived, kept or not
---@field [integer] string the body of a NoticeResponse

---@param session moonshard.Session
---@return moonshard.Notices
function notices.listen(session)
  local waiting = { bytes = 0 }
  function session.dispatcher.deadline.on_notice(body)
    waiting.bytes = waiting.bytes + #body
    if waiting.bytes <= MOST_BYTES then waiting[#waiting + 1] = body end
  end
  return waiting
end

local function decode(rules, body, text)
  local fields = {}
  for code, value in body:gmatch "(%Z)(%Z*)%z" do fields[code] = value end
  -- A notice has no class of its own, so it is renamed as an error about an object would be.
  local notice = errors.new(errors.sqlstate.undefined_object, fields.M or "")
  fields.M, notice.detail, notice.hint, notice.reported = notice.message, fields.D, fields.H, fields
  logical_names.apply(rules, notice, text)
  notice.sqlstate = fields.C or "00000"
  redaction.apply(rules, notice, text)
  return notice, fields
end

---Writes the waiting notices. What each node says alike about DDL is said once; every RAISE is passed on.
---@param conversation moonshard.Conversation
function notices.send(conversation)
  local waiting, output, text, seen = conversation.notices, conversation.output, conversation.text, {}
  for i = 1, #waiting do
    local notice, fields = decode(conversation.session.generation.rules, waiting[i], text)
    local is_ours = notice.sqlstate == IN_TRANSACTION or notice.sqlstate == NO_TRANSACTION
      or notice.message:find "moonshard" and not text:find "moonshard"
    if fields.R == "exec_stmt_raise" or not (is_ours or seen[notice.message]) then
      replies.report(output, fields.V or "NOTICE", notice)
    end
    seen[notice.message], waiting[i] = true, nil
  end
  if waiting.bytes > MOST_BYTES then
    replies.report(output, "WARNING", errors.new("01000", "the statement's notices beyond 16 MB were left out"))
  end
  waiting.bytes = 0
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
