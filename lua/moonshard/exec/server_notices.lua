-- Collects the servers' notices during a statement, and passes on those that one PostgreSQL would have sent.
local errors = require "moonshard.util.errors"
local logical_names = require "moonshard.exec.logical_names"
local redaction = require "moonshard.exec.redaction"

local server_notices = {}

-- They wait in memory until the statement answers.
local MOST_BYTES = 16 * 2 ^ 20
local TOO_MANY = "the statement's notices beyond 16 MB were left out"
-- These are about the engine's own BEGIN and COMMIT.
local ABOUT_BLOCKS = { [errors.sqlstate.active_transaction] = true, [errors.sqlstate.no_transaction] = true }
-- The server's routines for RAISE in PL/pgSQL, and for its like in Python, Perl and Tcl.
local RAISES = { exec_stmt_raise = true, PLy_output = true, do_util_elog = true, pltcl_elog = true }

---What a callback gets.
---@class moonshard.ServerNotice
---@field severity string such as NOTICE or WARNING
---@field sqlstate string
---@field message string
---@field detail? string
---@field hint? string
---@field source? string the data source that sent it

---@class moonshard.NoticeInbox
---@field callback? fun(notice: moonshard.ServerNotice)
---@field bytes integer of those that are kept
---@field has_overflowed? boolean
---@field [integer] { body: string, source: string } a NoticeResponse
local Inbox = {}
Inbox.__index = Inbox

---@param callback? fun(notice: moonshard.ServerNotice) for `deliver`
---@return moonshard.NoticeInbox
function server_notices.inbox(callback)
  return setmetatable({ callback = callback, bytes = 0 }, Inbox)
end

---@param body string
---@param source string
function Inbox:add(body, source)
  self.has_overflowed = self.has_overflowed or self.bytes + #body > MOST_BYTES
  if not self.has_overflowed then self[#self + 1], self.bytes = { body = body, source = source }, self.bytes + #body end
end

---Forgets the notices of work that is done again, or that each copy of a table repeats.
---@param count integer how many were there before that work
---@param except_from? string the source whose notices stay
function Inbox:drop_after(count, except_from)
  local kept = count
  for i = count + 1, #self do
    local entry = self[i]
    self[i] = nil
    if entry.source == except_from then
      self[kept + 1], kept = entry, kept + 1
    else
      self.bytes = self.bytes - #entry.body
    end
  end
end

local function decode(rules, body, text)
  local fields = {}
  for code, value in body:gmatch "(%Z)(%Z*)%z" do fields[code] = value end
  -- A notice has no class of its own, so it is renamed as an error about an object would be.
  local notice = errors.new(errors.sqlstate.undefined_object, fields.M or "")
  fields.M, notice.detail, notice.hint, notice.reported = notice.message, fields.D, fields.H, fields
  if RAISES[fields.R] then fields.R = "exec_stmt_raise" end
  logical_names.apply(rules, notice, text)
  notice.sqlstate = fields.C or "00000"
  return notice, fields
end

---Empties the inbox. What each node says alike about DDL is said once; every RAISE is passed on.
---@param rules moonshard.Rules
---@param text string the statement
---@return { severity: string, notice: moonshard.Error }[]
function Inbox:take(rules, text)
  local list, seen = {}, {}
  for i = 1, #self do
    local notice, fields = decode(rules, self[i].body, text)
    local said = notice.message
    local is_ours = ABOUT_BLOCKS[notice.sqlstate] or said:find "moonshard" and not text:find "moonshard"
    if RAISES[fields.R] or not (is_ours or seen[said]) then
      -- A cascade can fire the trigger of a masked table that neither the statement nor the notice names.
      redaction.apply(rules, notice, text, true)
      notice.source = self[i].source
      list[#list + 1] = { severity = fields.V or "NOTICE", notice = notice }
    end
    seen[said], self[i] = true, nil
  end
  if self.has_overflowed then list[#list + 1] = { severity = "WARNING", notice = errors.new("01000", TOO_MANY) } end
  self.bytes, self.has_overflowed = 0, nil
  return list
end

---Gives the notices to the callback, if there is one. Its errors are only logged, since the statement has run.
---@param generation moonshard.Generation
---@param text string the statement
function Inbox:deliver(generation, text)
  local callback = self.callback
  if not (callback and (self[1] or self.has_overflowed)) then return end
  for _, each in ipairs(self:take(generation.rules, text)) do
    local notice = each.notice
    local ok, failure = pcall(callback, { severity = each.severity, sqlstate = notice.sqlstate,
      message = notice.message, detail = notice.detail, hint = notice.hint, source = notice.source })
    if not ok then generation.pools.host.warn("moonshard: the on_notice callback failed: " .. tostring(failure)) end
  end
end

return server_notices
