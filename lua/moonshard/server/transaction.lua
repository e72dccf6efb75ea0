-- The transaction as the protocol has it: its status, and the implicit one that several statements share.
local block = require "moonshard.session.block"
local parse = require "moonshard.ffi.parse"
local replies = require "moonshard.server.replies"

local transaction = {}

---@param session moonshard.Session
---@return string ready_for_query
function transaction.status(session)
  if not session.block then return replies.IDLE end
  return session.dispatcher.transaction.failed and replies.FAILED or replies.IN_TRANSACTION
end

---PostgreSQL takes back the settings of a block as soon as it fails, as far as the last savepoint.
---@param session moonshard.Session
---@return moonshard.Settings
function transaction.settings(session)
  local open = session.block
  if not (open and session.dispatcher.transaction.failed) then return session.dispatcher.settings end
  local savepoint = open.savepoints[#open.savepoints]
  return savepoint and savepoint.name and savepoint.settings or open.initial
end

---Has the statements that follow commit or fail together, unless a block is already open.
---@param session moonshard.Session
function transaction.begin_implicit(session)
  if session.block then return end
  session:follow_reload()
  block.open(session).implicit = true
end

---Commits an implicit transaction, if one is open. A failure is raised.
---@param session moonshard.Session
function transaction.commit_implicit(session)
  if session.block and session.block.implicit then session:cursor("COMMIT", false) end
end

---After any error: ends an implicit transaction, and aborts one that BEGIN opened.
---@param session moonshard.Session
function transaction.abort(session)
  if not session.block then return end
  if session.block.implicit then
    pcall(session.cursor, session, "ROLLBACK", false)
  else
    block.fail(session)
  end
end

local MAY_STAND_ALONE = { vacuum = true, discard = true, reindex = true, cluster = true, create = true, drop = true }

---As the first of a pipeline, such a statement runs and commits by itself.
---@param text string
---@param keyword string its first
---@return boolean stands_alone it is empty, or cannot run in a transaction block
function transaction.stands_alone(text, keyword)
  if keyword == "" then return parse.statement(text)[1] == nil end
  if not MAY_STAND_ALONE[keyword] then return false end
  if keyword ~= "create" and keyword ~= "drop" then return true end
  local _, node = next(parse.statement(text)[1].stmt)
  return assert(node).concurrent == true
end

return transaction
