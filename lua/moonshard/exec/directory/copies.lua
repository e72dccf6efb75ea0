-- Reads a directory's entries for a session, from two of its copies. One is not enough: after
-- `UPDATE tenant SET source = 'ds_0'` with psql on ds_0 alone, ds_0 would both give that entry and confirm it.
local directory_sql = require "moonshard.exec.directory.sql"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local reader = require "moonshard.exec.directory.reader"

local copies = {}

copies.DIFFER = "could not serialize access: the directory keeps changing, or its copies differ; run the transaction "
  .. "again, and `moonshard verify` if this lasts"

-- The copies also differ while a commit is on its way from one to the next. The pause doubles each time.
local TRIES, FIRST_PAUSE_SECONDS = 7, 0.004

-- Those that the transaction already uses come first. Under REPEATABLE READ, only those with a snapshot can serve.
local function candidates(session, first)
  local rules, transaction, list = session.generation.rules, session.dispatcher.transaction, {}
  local is_listed, reserved = {}, transaction and transaction.reserved
  local function add(source)
    list[#list + 1], is_listed[source] = not is_listed[source] and source or nil, true
  end
  if first then add(first) end
  for _, branch in ipairs(transaction and transaction.branches or {}) do add(branch.source) end
  for _, source in ipairs { rules.default_source, unpack(rules.source_names) } do
    if not reserved or reserved[source] then add(source) end
  end
  return list
end

local function read(query, from, keys, waits)
  if waits then query(directory_sql.of(from).share_many, { keys }) end
  return reader.fetch(query, from, keys)
end

---@return string[]? values nil if the source is down, and the session can do without it
---@return any failure
local function read_on(dispatcher, source, from, keys, waits)
  local transaction = dispatcher.transaction
  local is_new_branch = transaction and not (transaction.branch_on[source] or transaction.reserved)
  local ok, values = pcall(read, reader.on(dispatcher, source), from, keys, waits)
  if not ok and not (health.is_down(values) and (is_new_branch or not transaction)) then error(values, 0) end
  -- The transaction may never need this source, so it gives the connection back.
  if transaction and is_new_branch then transaction:undo_branch(source) end
  if ok then return values end
  return nil, values
end

---@return string[]? values nil if two copies differ
local function agreed(session, first, from, keys, waits)
  local found, failure
  for _, source in ipairs(candidates(session, first)) do
    local values, why = read_on(session.dispatcher, source, from, keys, waits)
    if values and found then return table.concat(values, "\0") == table.concat(found, "\0") and found or nil end
    found, failure = found or values, failure or why
  end
  return found or error(failure, 0)
end

---@param session moonshard.Session
---@param first? string the data source to ask first
---@param from moonshard.Directory
---@param keys string[]
---@return string[] values in the order of the keys
function copies.fetch(session, first, from, keys)
  local transaction = session.dispatcher.transaction
  if transaction then transaction:check_usable() end
  for try = 1, TRIES do
    -- A later try waits for a move to end.
    local values = agreed(session, first, from, keys, try > 1)
    if values then return values end
    if try < TRIES then session.dispatcher.pools.host.sleep(FIRST_PAUSE_SECONDS * 2 ^ (try - 1)) end
  end
  error(errors.new(errors.sqlstate.serialization_failure, copies.DIFFER), 0)
end

return copies
