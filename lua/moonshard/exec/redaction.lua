-- Takes stored values out of a server's error, when it concerns a table with masked or encrypted columns.
-- "Failing row contains (1, ann@x.org)" is in the DETAIL, and `WHERE email::int = 1` puts a value in the message.
local errors = require "moonshard.util.errors"
local protection = require "moonshard.topology.protection"

local redaction = {}

local HIDDEN = protection.HIDDEN

-- The classes whose messages name only objects, such as 23 (constraints) and 40 (deadlocks).
local NAMES_ONLY = {
  ["08"] = true, ["23"] = true, ["25"] = true, ["28"] = true, ["2B"] = true, ["40"] = true, ["53"] = true,
  ["57"] = true,
}
-- Deferred constraints and triggers fail in these.
local ENDS_WORK = { commit = true, ["end"] = true, set = true }

-- What follows a quoted name may be a value, as in the error of ('person" ' || mail)::int. So only the server's usual
-- words are kept there.
local SERVER_WORDS = [[a already an and are automatically be because by can cannot cast column constraint contains
  default depend does exist exists for function generated has have identity in index is it key more must no not null
  objects of on once only other policy primary relation schema sequence skipping specified table than the to trigger
  type updated values view violates]]

local function skip_server_words(message, at)
  while true do
    local word, after = message:match("^[ ,]*(%a+)()", at)
    if not (word and protection.has_word(SERVER_WORDS, word:lower())) then return message:match("^[ ,]*()", at) end
    at = after
  end
end

-- Keeps a message's opening words, and any quoted names that the statement has or that are its tables'.
local function safe_prefix(rules, message, text)
  local at = message:match "^[%a _,:()-]*()"
  while true do
    local quoted, after = message:match('^"([^"]+)"()', at)
    local is_known = quoted and (protection.has_word(text:lower(), quoted:lower())
      or quoted:find "^[%w_]+$" and protection.is_mentioned(rules, quoted))
    if not is_known then break end
    at = skip_server_words(message, after)
  end
  local kept = message:sub(1, at - 1)
  -- A value may follow a colon without quotes.
  local unquoted = kept:match '^(.-: )[^"]'
  return unquoted or kept
end

-- An error with a position arose while the statement was parsed, before any row was read. But with a context too, the
-- position is in some other text, such as the value in `mail::regtype`.
local function is_from_parser(failure)
  return failure.position and not failure.reported.W
end

local function safe_message(rules, failure, text)
  local message = failure.reported.M
  if failure.reported.R == "exec_stmt_raise" or failure.sqlstate:find "^P0" then return HIDDEN end
  if is_from_parser(failure) or NAMES_ONLY[failure.sqlstate:sub(1, 2)] then return message end
  local kept = safe_prefix(rules, message, text)
  return kept == message and message or kept .. HIDDEN
end

-- EXECUTE, FETCH and MOVE run SQL that was given earlier, so their own text does not show which tables are read.
local function runs_earlier_sql(text)
  local lower = text:lower()
  return protection.has_word(lower, "execute") or protection.has_word(lower, "fetch")
    or protection.has_word(lower, "move")
end

local function is_about_protected_table(rules, failure, text)
  local fields = failure.reported
  -- Only the message names the table in `update or delete on table "person" violates foreign key constraint`.
  local names = table.concat({ text, fields.t or "", fields.W or "", fields.n and fields.M or "" }, " ")
  return runs_earlier_sql(text) or ENDS_WORK[text:match "^%s*(%a*)":lower()] and fields.W ~= nil
    or protection.mentions_indirect(rules, names) or protection.is_mentioned(rules, names)
end

---Changes the failure in place. Its SQLSTATE stays.
---@param rules moonshard.Rules
---@param failure any
---@param text string the statement
---@param is_suspect? boolean it may concern such a table, whichever tables it and the statement name
function redaction.apply(rules, failure, text, is_suspect)
  if not (errors.is(failure) and failure.reported and protection.applies(rules)) then return end
  if not (is_suspect or is_about_protected_table(rules, failure, text)) then return end
  local first, last = failure.message:find(failure.reported.M, 1, true)
  local safe = safe_message(rules, failure, text)
  if first then failure.message = failure.message:sub(1, first - 1) .. safe .. failure.message:sub(last + 1) end
  if not is_from_parser(failure) then
    failure.detail = failure.detail and HIDDEN
    failure.hint = safe == failure.reported.M and failure.hint or nil
  end
  failure.reported = nil
end

return redaction
