-- The directory entries that one statement is routed by.
--
-- They come from the engine's cache, which may be of any age. The directory is a broadcast table, so each data source
-- can confirm them from its own copy, in the same round trip and the same transaction as the statement's units:
--     SELECT pg_advisory_xact_lock_shared(...) FROM tenant WHERE name = 'acme'   -- waits for a move, and holds it off
--     SELECT <an error> WHERE (SELECT source FROM tenant WHERE name = 'acme') <> 'ds_0'
--     SELECT * FROM invoice WHERE tenant = 'acme'
-- If that fails, exec/retries.lua has the entries read again. No clock is involved, so a paused process is safe too.
local any = require("moonshard.util.collections").any
local copies = require "moonshard.exec.directory.copies"
local copy = require("moonshard.util.collections").copy
local directory = require "moonshard.topology.directory"
local directory_sql = require "moonshard.exec.directory.sql"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local isolation = require "moonshard.txn.isolation"
local reader = require "moonshard.exec.directory.reader"
local reuse = require "moonshard.exec.reuse"

---@class moonshard.DirectoryEntries
---@field from moonshard.Directory
---@field keys string[]
---@field values table<integer, string> in the order of the keys, with a gap for each that is missing
---@field position_of table<string, integer>

---@class moonshard.Lookups: moonshard.DirectoryScope
---@field is_incomplete boolean routing has gone on with a placeholder, so nothing may be sent or committed
---@field private has_guessed boolean some value came from the cache
---@field private session moonshard.Session
---@field private used moonshard.DirectoryEntries[]
local Lookups = {}
Lookups.__index = Lookups

local NONE = {}
-- An algorithm may look a second key up by the value of the first.
local MOST_ROUNDS = 8

---@param session moonshard.Session
---@return moonshard.Lookups
function Lookups.new(session)
  return setmetatable({ session = session, used = {}, is_incomplete = false, has_guessed = false }, Lookups)
end

---@private
---@return moonshard.DirectoryEntries
function Lookups:entries_of(from)
  for _, entries in ipairs(self.used) do
    if entries.from == from then return entries end
  end
  self.used[#self.used + 1] = { from = from, keys = {}, values = {}, position_of = {} }
  return self.used[#self.used]
end

---@param from moonshard.Directory
---@param key string
---@return string?
function Lookups:get(from, key)
  local entries = self:entries_of(from)
  local position = entries.position_of[key]
  if not position then
    position = #entries.keys + 1
    local cached = from.cache:get(key)
    entries.keys[position], entries.position_of[key], entries.values[position] = key, position, cached and cached.value
    self.has_guessed = self.has_guessed or entries.values[position] ~= nil
  end
  self.is_incomplete = self.is_incomplete or not entries.values[position]
  return entries.values[position]
end

---@return boolean differs some value that the statement had is wrong
local function fetch(session, source, entries, all)
  local keys, differs = {}, false
  for i, key in ipairs(entries.keys) do keys[#keys + 1] = (all or not entries.values[i]) and key or nil end
  for i, value in ipairs(keys[1] and copies.fetch(session, source, entries.from, keys) or NONE) do
    local key, cache = keys[i], entries.from.cache
    local position, cached = entries.position_of[key], cache:get(key)
    differs = differs or (entries.values[position] or value) ~= value
    entries.values[position] = value
    -- An unknown key is not cached: a new tenant must appear at once, and made-up keys must not push real ones out.
    local known = value ~= directory.NO_ENTRY and value or nil
    if cached then
      cached.value = known
    elseif known then
      cache:put(key, { value = known, bytes = reader.ENTRY_BYTES + #value })
    end
  end
  return differs
end

---Reads the entries that are missing.
---@param all? boolean the others too
---@param source? string the data source to ask
---@return boolean differs some value that the statement had is wrong
function Lookups:fetch(all, source)
  local differs = false
  for _, entries in ipairs(self.used) do differs = fetch(self.session, source, entries, all) or differs end
  self.is_incomplete, self.has_guessed = false, self.has_guessed and not all
  return differs
end

---@return moonshard.Error
local function changed(source)
  local failure = errors.new(errors.sqlstate.serialization_failure, copies.DIFFER)
  failure.directory_changed, failure.source = true, source
  return failure
end

---Raises if a placeholder has been used. The statement then starts again.
function Lookups:check_complete()
  if self.is_incomplete then error(changed(), 0) end
end

---Turns the outcome of a try into a failure for exec/retries.lua, if an entry was missing or has been refuted.
---@param ok boolean
---@param answer any or failure
---@return boolean ok
---@return any answer or failure
function Lookups:judge(ok, answer)
  if self.is_incomplete then
    if ok then answer:close() end
    return false, changed()
  end
  local source = not ok and errors.is(answer) and answer.source
  if source and answer.message:find(directory_sql.CHANGED, 1, true) then return false, changed(source) end
  -- The table may have gone to another schema.
  for _, entries in ipairs(source and answer.sqlstate == errors.sqlstate.undefined_table and self.used or NONE) do
    directory.forget(entries.from)
  end
  return ok, answer
end

---@param failure moonshard.Error
---@return boolean may_explain a cached entry may have caused it, and no data source has seen that entry
function Lookups:may_explain(failure)
  return self.has_guessed and (not failure.source or health.is_down(failure))
    and failure.sqlstate ~= errors.sqlstate.outcome_unknown
end

---Calls `route(call, ...)`, which sends nothing, until it has had all its entries. That is cheaper than starting the
---statement again, and repeats no step before it, such as drawing from a sequence.
---@param route function
---@param call moonshard.Execution
---@param ... any
---@return any answer
function Lookups.settle(route, call, ...)
  local self = directory.current_scope() --[[@as moonshard.Lookups]]
  if getmetatable(self) ~= Lookups then return (route(call, ...)) end
  self:check_complete()
  for _ = 1, MOST_ROUNDS do
    local before = copy(call.state)
    local ok, answer = pcall(route, call, ...)
    if not self.is_incomplete then
      if not ok then error(answer, 0) end
      return answer
    end
    for key in pairs(call.state) do call.state[key] = before[key] end
    self:fetch()
  end
  errors.refuse("each try at routing this statement looks other keys up in the directory: give the key as a value")
end

---@param plan moonshard.Plan
---@return boolean
function Lookups:concerns(plan)
  return self.used[1] ~= nil or any(plan.uses or NONE, function(use) return directory.routes(use.table) end)
end

---Call with a connection in hand, just before a statement's units are queued on it.
---@param dispatcher moonshard.Dispatcher
---@param leg moonshard.Leg
---@param writes? boolean
---@return integer queued
function Lookups:queue(dispatcher, leg, writes)
  self:check_complete()
  local transaction, connection, queued = dispatcher.transaction, leg.connection, 0
  -- Under one snapshot, the rows are where that snapshot's directory says, so a read needs no lock.
  local has_snapshot = leg.opening or transaction and transaction:keeps_snapshot()
  -- A write does: it would add rows to a node that the tenant has left since.
  local modes = (transaction or dispatcher.settings).modes
  local locks_entries = writes and isolation.level(dispatcher.pools, modes) ~= "read committed"
    and not (modes and modes.transaction_read_only == "on")
  for _, entries in ipairs(self.used) do
    local texts, is_list = directory_sql.of(entries.from, locks_entries), entries.keys[2] ~= nil
    local keys, values = is_list and entries.keys or entries.keys[1], is_list and entries.values or entries.values[1]
    if not has_snapshot then
      reuse.queue_check(dispatcher, connection, is_list and texts.share_many or texts.share_one, { keys })
    end
    reuse.queue_check(dispatcher, connection, is_list and texts.confirm_many or texts.confirm_one, { keys, values })
    queued = queued + (has_snapshot and 1 or 2)
  end
  return queued
end

return Lookups
