-- Moves rows to other nodes, with all that must follow them: it locks and reads them, deletes them children first,
-- and inserts them parents first. It refuses whenever that would be seen as anything but an update.
local array = require "moonshard.sql.array"
local attempt = require "moonshard.exec.locks.attempt"
local errors = require "moonshard.util.errors"
local followers = require "moonshard.exec.moves.followers"
local move_log = require "moonshard.exec.moves.log"
local row_sink = require "moonshard.exec.row_sink"
local stored_tables = require "moonshard.exec.moves.stored_tables"

local mover = {}

---Rows that go from one node to another.
---@class moonshard.MoveBatch
---@field table moonshard.Table nil if no rule has the table, whose rows then cannot go
---@field schema? string
---@field from moonshard.DataNode
---@field to moonshard.DataNode nil if they cannot go
---@field ctids? string[] given for the rows that the statement wrote; found for the others
---@field parent? moonshard.MoveBatch the rows that these follow
---@field condition? string finds them, given the ctids of those
---@field must_stay? string SQL that holds of a row which cannot go
---@field origin? moonshard.StoredTable
---@field destination? moonshard.StoredTable
---@field rows? any[][]
---@field refers? boolean they follow by a foreign key, and not as a child table's
---@field root? moonshard.DataNode of a step of taking.lua: the node of the rows that the UPDATE writes
---@field taken? any[][] the rows, if the UPDATE itself has read and deleted them
---@field followers? moonshard.MoveBatch[] those that it took with them

---@class moonshard.Move
---@field session moonshard.Session
---@field batches moonshard.MoveBatch[] those that have rows
---@field stored table<string, moonshard.StoredTable|false>
---@field bound_for table<string, moonshard.DataNode> by source, table and ctid
---@field depth table<moonshard.Table, integer> greater than that of the tables that it follows

local LOCK_WAIT_MILLISECONDS = 500

-- For each transaction and node: the nodes from which it has brought rows there, directly or not.
local origins_in = setmetatable({}, { __mode = "k" })

local function refuse(logical, reason, ...)
  errors.refuse("a row of %s would be left on the wrong node, since " .. reason, logical.name, ...)
end

---Gives batches their `origin` and `destination`.
---@param session moonshard.Session
---@param batches moonshard.MoveBatch[]
---@param known? table<string, moonshard.StoredTable|false> the tables that earlier calls have described
function mover.describe(session, batches, known)
  local wanted, stored = {}, known or {}
  local function key_of(batch, node) return table.concat({ node.source, batch.schema or "", node.table }, "\0") end
  for _, batch in ipairs(batches) do
    for _, node in ipairs { batch.from, batch.to } do
      local key = key_of(batch, node)
      if stored[key] == nil then
        wanted[#wanted + 1], stored[key] = { node = node, schema = batch.schema, key = key }, false
      end
    end
  end
  for i, found in ipairs(stored_tables.describe(session.dispatcher, wanted)) do stored[wanted[i].key] = found end
  for _, batch in ipairs(batches) do
    batch.origin = stored[key_of(batch, batch.from)]
    batch.destination = batch.to and stored[key_of(batch, batch.to)] or nil
  end
end

local function require_plain(batch, stored)
  if stored.is_plain then return end
  refuse((batch.parent or batch).table, "%s has partitions, inheritance, rules or row security: delete the row and "
    .. "insert it again", batch.table and batch.table.name or batch.from.table)
end

local function require_no_trigger(batch, stored, event)
  local trigger = stored_tables.trigger_on(stored, event)
  if not trigger then return end
  refuse(batch.table, 'moving it would fire the %s trigger "%s": delete the row and insert it again', event,
    trigger.name)
end

---Refuses unless deleting a batch's rows would go unnoticed.
---@param batch moonshard.MoveBatch that has its `origin`
function mover.require_removable(batch)
  require_plain(batch, batch.origin)
  require_no_trigger(batch, batch.origin, "DELETE")
end

local function require_movable(batch)
  if not batch.destination then
    local name = batch.table and batch.table.name or batch.from.table
    if not batch.parent then refuse(batch.table, 'the table %s is missing on "%s"', batch.to.table, batch.to.source) end
    refuse(batch.parent.table, "rows of %s refer to it and cannot follow it: give their foreign key all their "
      .. "sharding columns, with ON UPDATE CASCADE", name)
  end
  require_plain(batch, batch.destination)
  mover.require_removable(batch)
  require_no_trigger(batch, batch.destination, "INSERT")
end

-- A row may be found twice, as a child and by a foreign key. It stays in the first batch that has it.
local function keep_rows(move, batch, rows)
  local width, expected = #batch.origin.columns, batch.ctids and #batch.ctids
  if expected and expected ~= #rows then
    refuse(batch.table, "a trigger or a foreign key has changed it again in the same statement")
  end
  batch.rows, batch.ctids = {}, {}
  for _, row in ipairs(rows) do
    local key = table.concat({ batch.origin.source, batch.origin.sql, row[width + 1] }, "\0")
    local taken = move.bound_for[key]
    if row[width + 2] == "t" or taken and (batch.to or taken) ~= taken then
      refuse(batch.table, "it would have parents on two data sources")
    elseif not taken then
      move.bound_for[key] = batch.to
      table.insert(batch.rows, row)
      table.insert(batch.ctids, row[width + 1])
    end
  end
  if batch.rows[1] then require_movable(batch) end
  if rows[1] then
    local above = batch.parent and batch.parent.table ~= batch.table and move.depth[batch.parent.table] or 0
    move.depth[batch.table] = math.max(move.depth[batch.table] or 0, above + 1)
  end
end

---@return moonshard.MoveBatch[] next those that follow these
local function collect(move, batches)
  mover.describe(move.session, batches, move.stored)
  local present, queries, following = {}, {}, {}
  for _, batch in ipairs(batches) do
    -- A child table that the rules name may not have been created yet.
    if batch.origin then
      require_plain(batch, batch.origin)
      present[#present + 1] = batch
      queries[#present] = not batch.taken and { table = batch.origin, columns = batch.origin.columns,
        extra = batch.must_stay, condition = batch.condition or stored_tables.LISTED,
        ctids = (batch.parent or batch).ctids } or nil
    end
  end
  local found = queries[1] and stored_tables.lock_rows(move.session.dispatcher, queries) or {}
  for i, batch in ipairs(present) do
    keep_rows(move, batch, batch.taken or found[i])
    if batch.rows[1] then
      table.insert(move.batches, batch)
      local list = batch.followers or followers.of(move.session, batch)
      table.move(list, 1, #list, #following + 1, following)
    end
  end
  return following
end

-- A writer that waits for a row on one node would miss it if this transaction took it away and brought it back.
-- The table lock makes sure that none is waiting, and has later ones start only after the commit.
local function lock_for_return(dispatcher, batch)
  local unit = { source = batch.to.source, sql = ("LOCK %s IN EXCLUSIVE MODE"):format(batch.destination.sql) }
  local ok, failure = pcall(attempt.run, dispatcher, { unit }, true, LOCK_WAIT_MILLISECONDS)
  if ok then return end
  if not attempt.is_lock_timeout(failure) then error(failure, 0) end
  move_log.raise_missed(batch.table, "may be returning to a node where another writer waits for it")
end

-- A row that has moved before in this transaction may also be waited for on the nodes that it left then.
local function log_moves(dispatcher, batches)
  local origins, moves, arrived = origins_in[dispatcher.transaction] or {}, {}, {}
  origins_in[dispatcher.transaction] = origins
  for _, batch in ipairs(batches) do
    local left = { [batch.from] = true }
    for node in pairs(origins[batch.from] or {}) do left[node] = true end
    if left[batch.to] then lock_for_return(dispatcher, batch) end
    for node in pairs(left) do
      moves[#moves + 1] = { table = batch.table, from = node.source, to = batch.to.source }
      arrived[#arrived + 1] = { node, batch.to }
    end
  end
  for _, pair in ipairs(arrived) do
    origins[pair[2]] = origins[pair[2]] or {}
    origins[pair[2]][pair[1]] = true
  end
  return move_log.record_units(dispatcher, moves)
end

local function write_units(move)
  local units, sink, ctids_of = {}, row_sink.new(), {}
  table.sort(move.batches, function(a, b) return move.depth[a.table] < move.depth[b.table] end)
  for _, batch in ipairs(move.batches) do
    local origin, destination = batch.origin, batch.destination
    -- One statement for each table, since its rows may refer to one another.
    if not (ctids_of[origin] or batch.taken) then
      ctids_of[origin] = {}
      table.insert(units, 1, { source = origin.source, ctids = ctids_of[origin],
        sql = ("DELETE FROM %s AS t WHERE %s"):format(origin.sql, stored_tables.LISTED) })
    end
    if not batch.taken then table.move(batch.ctids, 1, #batch.ctids, #ctids_of[origin] + 1, ctids_of[origin]) end
    if table.concat(origin.columns, "\0") ~= table.concat(destination.columns, "\0") then
      refuse(batch.table, "its nodes have different columns")
    end
    for _, row in ipairs(batch.rows) do sink:add(destination, row) end
  end
  for _, unit in ipairs(units) do unit.params, unit.count = { array.format(unit.ctids) }, #unit.ctids end
  for _, unit in ipairs(sink:take_units()) do units[#units + 1] = unit end
  return units
end

---Must run in the transaction that wrote the rows.
---@param session moonshard.Session
---@param batches moonshard.MoveBatch[] each with `table`, `schema`, `from`, `to` and `ctids`
---@return moonshard.MoveBatch[] moved those and their followers
function mover.move(session, batches)
  local dispatcher, logical = session.dispatcher, batches[1].table
  local move = { session = session, batches = {}, stored = {}, bound_for = {}, depth = {} } ---@type moonshard.Move
  while batches[1] do batches = collect(move, batches) end
  local units = write_units(move)
  for _, unit in ipairs(log_moves(dispatcher, move.batches)) do units[#units + 1] = unit end
  for i, answer in ipairs(dispatcher:run(units, true)) do
    if (units[i].count or answer.count) ~= answer.count then
      refuse(logical, "moving it would set off a foreign key's ON DELETE action")
    end
  end
  return move.batches
end

return mover
