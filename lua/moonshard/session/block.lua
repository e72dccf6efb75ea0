-- A transaction block that the user opened, with its savepoints. BEGIN, SAVEPOINT and RELEASE are only logged, and go
-- to a source with its next statement. COMMIT and ROLLBACK are sent at once.
local errors = require "moonshard.util.errors"
local portals = require "moonshard.session.portals"
local record_statements = require "moonshard.exec.record.statements"
local replay_log = require "moonshard.txn.replay_log"
local settings = require "moonshard.pg.settings"

local block = {}

---@class moonshard.Savepoint
---@field name? string nil for the engine's own
---@field position integer in the transaction's replay log
---@field settings moonshard.Settings
---@field lasting moonshard.Settings

---@class moonshard.Block
---@field implicit? boolean opened by the engine, as for a string of several statements, and not by BEGIN
---@field initial moonshard.Settings the settings after ROLLBACK
---@field lasting moonshard.Settings the settings after COMMIT: those of SET, without SET LOCAL
---@field savepoints moonshard.Savepoint[]
---@field schema_cache? moonshard.SchemaCache its own, once it has run DDL
---@field dropped? table<moonshard.Table, true> the tables that it has dropped
---@field created? moonshard.DdlItem[] the tables that it has made
---@field writable_at? integer a savepoint whose release undoes the change to READ ONLY
---@field used table<string, true> the names of the tables that its queries and writes have used
---@field verified table<moonshard.Relation, table<string, integer>> the parts of each table checked, by source
---@field ran table<string, table<string, moonshard.Settings>> by source, the texts whose tables are still locked
---@field spare? integer|false the position of the engine's latest savepoint, if only a plain read ran under it
---@field first_runs integer how many texts have had a savepoint so that they could run as prepared statements

-- A finalizer keeps all that it refers to for one more collection, so a session that is closed hands its own on.
local spare_sentinels, MOST_SPARE_SENTINELS = {}, 256

local function sever(sentinel)
  local dispatcher = getmetatable(sentinel).dispatcher
  if dispatcher then dispatcher:sever() end
end

-- Only the session refers to this, so it is collected with a session that was never closed.
local function new_sentinel(dispatcher)
  local sentinel = table.remove(spare_sentinels) or newproxy(true)
  local fields = getmetatable(sentinel)
  fields.__gc, fields.dispatcher = sever, dispatcher
  return sentinel
end

---Has the session's connections closed if it is collected while it holds any.
---@param session moonshard.Session
function block.watch(session)
  session.sentinel = session.sentinel or new_sentinel(session.dispatcher)
end

---Call when the session has been closed, and never from a finalizer: its own may be waiting to run.
---@param session moonshard.Session
function block.unwatch(session)
  local sentinel = session.sentinel
  if not sentinel then return end
  session.sentinel, getmetatable(sentinel).dispatcher = nil, nil
  if #spare_sentinels < MOST_SPARE_SENTINELS then spare_sentinels[#spare_sentinels + 1] = sentinel end
end

local function merged(older, newer)
  if not (older or newer) then return nil end
  local modes = {}
  for _, mode in ipairs(settings.MODES) do modes[mode] = newer and newer[mode] or older and older[mode] end
  return modes
end

---@param session moonshard.Session
---@param modes moonshard.Modes?
---@return moonshard.Block
function block.open(session, modes)
  local dispatcher = session.dispatcher
  block.watch(session)
  local transaction = dispatcher:begin(merged(dispatcher.settings.modes, modes))
  transaction.is_users, transaction.thread = true, session.thread
  session.block = {
    initial = dispatcher.settings, lasting = dispatcher.settings, savepoints = {}, verified = {}, used = {},
    ran = {}, first_runs = 0, spare = false,
  }
  return session.block
end

local function commit(dispatcher, open, session)
  if next(session.portals) then portals.before_commit(session) end
  local branches = dispatcher.transaction.branches
  if open.writable_at and branches[2] then
    local units = {}
    for i, branch in ipairs(branches) do
      units[i] = { source = branch.source, sql = "RELEASE moonshard_" .. open.writable_at }
    end
    dispatcher:run(units)
  end
  dispatcher:commit()
end

---Ends the block. One that has failed is rolled back, whatever is asked.
---@param session moonshard.Session
---@param commits boolean
---@return boolean committed
function block.close(session, commits)
  local dispatcher, open = session.dispatcher, assert(session.block)
  commits = commits and not dispatcher.transaction.failed
  session.block = nil
  local ok, failure = pcall(commits and commit or dispatcher.rollback, dispatcher, open, session)
  if not ok then dispatcher:rollback() end
  if next(session.portals) then portals.after_block(session, ok and commits) end
  dispatcher.settings = ok and commits and open.lasting or open.initial
  if open.schema_cache and commits then session.generation.schema_cache:forget() end
  if not ok then error(failure, 0) end
  if open.schema_cache and commits then record_statements.after_ddl(session, open.created) end
  return commits
end

---Calls `fn` in the open block, or else in an implicit one, which commits when `fn` returns.
---@param session moonshard.Session
---@param fn function
---@param ... any
---@return any answer the first value that `fn` returns
function block.atomically(session, fn, ...)
  if session.block then return (fn(...)) end
  block.open(session).implicit = true
  local ok, answer = pcall(fn, ...)
  block.close(session, ok)
  if not ok then error(answer, 0) end
  return answer
end

local function keep(savepoints, depth)
  for i = #savepoints, depth + 1, -1 do savepoints[i] = nil end
end

---Aborts the block. With no savepoint to go back to, its locks and connections are freed at once.
---@param session moonshard.Session
---@param is_awaited? boolean the other sources must give up their locks too, since the rest of a deadlock or a
---resharding's switch waits for them
function block.fail(session, is_awaited)
  local dispatcher, savepoints = session.dispatcher, session.block.savepoints
  local current, depth = assert(dispatcher.transaction), #savepoints
  while depth > 0 and not savepoints[depth].name do depth = depth - 1 end
  -- A server frees the locks taken since the newest savepoint. If that is one of ours, go back to the user's.
  local goes_back = depth > 0 and (is_awaited or depth < #savepoints)
  if goes_back and pcall(current.rollback_to, current, savepoints[depth].position) then
    keep(savepoints, depth)
  end
  current.failed = true
  if depth > 0 then return end
  local modes = dispatcher.transaction.modes
  dispatcher:rollback()
  dispatcher:begin(modes).failed = true
end

---Runs a command on the sources that have joined the transaction, and logs it for those that join later.
---@param session moonshard.Session
---@param command string
---@param question? string a query that one source runs afterwards
---@return moonshard.Cursor? answer
function block.command(session, command, question)
  local dispatcher = session.dispatcher
  local transaction, units = assert(dispatcher.transaction), {}
  for i, branch in ipairs(transaction.branches) do units[i] = { source = branch.source, sql = command } end
  if units[1] and question then units[#units + 1] = { source = units[1].source, sql = question } end
  local answers = units[1] and dispatcher:run(units)
  transaction:record(command)
  return answers and answers[#answers]
end

---@param session moonshard.Session
---@param modes moonshard.Modes
function block.note_modes(session, modes)
  -- What is set under a savepoint ends with it.
  if session.block.savepoints[1] then return end
  local transaction = assert(session.dispatcher.transaction)
  transaction.modes = merged(transaction.modes, modes)
  if not transaction.branches[1] then transaction.commands[1] = replay_log.new(settings.NONE, transaction.modes)[1] end
end

---Call before a change to READ ONLY. A commit on several sources must still write its decision, and only the end of
---a savepoint makes a transaction writable again.
---@param session moonshard.Session
---@param modes moonshard.Modes
function block.allow_commit(session, modes)
  local open = assert(session.block)
  -- The other modes cannot change under a savepoint, nor after a write.
  if open.savepoints[1] or not (modes.transaction_isolation or modes.transaction_deferrable) then
    open.writable_at = open.writable_at or open.savepoints[1] and open.savepoints[1].position
      or session.dispatcher.transaction:savepoint()
  end
end

---@param session moonshard.Session
---@param name string?
---@return integer depth
function block.savepoint(session, name)
  local open, dispatcher = assert(session.block), session.dispatcher
  -- Undoing a plain read changes nothing, so its savepoint can serve the next statement too.
  local position = not name and open.spare and dispatcher.transaction:reopen(open.spare) and open.spare
    or dispatcher.transaction:savepoint()
  open.spare = false
  table.insert(open.savepoints, { name = name, position = position, settings = dispatcher.settings,
    lasting = open.lasting })
  return #open.savepoints
end

---@param session moonshard.Session
---@param name string
---@return integer depth of the newest savepoint of that name
function block.find(session, name)
  local savepoints = session.block.savepoints
  local depth = #savepoints
  while depth > 0 and savepoints[depth].name ~= name do depth = depth - 1 end
  if depth == 0 then errors.raise("no_savepoint", 'savepoint "%s" does not exist', name) end
  return depth
end

---@param session moonshard.Session
---@param depth integer
---@param has_only_read? boolean nothing but a read that locks no row has run under the savepoint
function block.release(session, depth, has_only_read)
  local savepoints = session.block.savepoints
  local position = savepoints[depth].position
  session.dispatcher.transaction:release(position)
  if session.block.writable_at == position then session.block.writable_at = nil end
  session.block.spare = has_only_read and position or false
  keep(savepoints, depth - 1)
end

---@param session moonshard.Session
---@param depth integer
---@param ran_no_ddl? boolean since the savepoint, so the block's schema cache still holds
function block.rollback_to(session, depth, ran_no_ddl)
  local open, dispatcher = assert(session.block), session.dispatcher
  local savepoint = open.savepoints[depth]
  if next(session.portals) then portals.roll_back(session, savepoint) end
  dispatcher.transaction:rollback_to(savepoint.position)
  keep(open.savepoints, depth)
  open.spare = false
  dispatcher.settings, open.lasting, open.verified, open.ran = savepoint.settings, savepoint.lasting, {}, {}
  if open.schema_cache and not ran_no_ddl then open.schema_cache:forget() end
end

---Takes back a statement that has failed. That is possible if it ran under a savepoint, or was its source's first.
---@param session moonshard.Session
---@param depth? integer of that savepoint
---@param new_source? string that source
---@return boolean undone
function block.undo_statement(session, depth, new_source)
  if new_source then
    session.dispatcher.transaction:undo_branch(new_source)
    return true
  end
  if not (depth and pcall(block.rollback_to, session, depth, true)) then return false end
  block.release(session, depth)
  return true
end

return block
