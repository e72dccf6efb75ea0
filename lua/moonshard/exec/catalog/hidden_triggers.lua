-- Under REPEATABLE READ, pg_trigger shows the snapshot's triggers, but the server fires the newest ones. So what the
-- transaction sees is compared with what another connection sees.
local control_pool = require "moonshard.pg.control_pool"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local stamps = require "moonshard.exec.catalog.stamps"

local hidden_triggers = {}

-- It locks no user's table, so it cannot queue behind DDL that waits for the transaction.
local TRIGGERS = [[
SELECT ARRAY(SELECT ROW(oid, tgfoid, tgtype, tgenabled) FROM pg_catalog.pg_trigger
  WHERE tgrelid = pg_catalog.to_regclass(%s) AND ]] .. stamps.is_users_trigger .. [[ ORDER BY oid)::pg_catalog.text]]

local function read(control, sql)
  return control:read(sql).rows[1][1]
end

local function differs(dispatcher, source, name)
  local sql, pool = TRIGGERS:format(quote.string(name)), dispatcher.pools.named[source]
  local seen = result.first_column(dispatcher:run({ { source = source, sql = sql } })[1])[1]
  -- Waiting for a full pool while holding one of its connections could be a deadlock.
  local is_full = pool.in_use >= pool.source.pool.size or pool.slots:waiting() > 0
  local controls = control_pool.new(dispatcher.pools, dispatcher.deadline, is_full and {} or nil)
  return seen ~= controls:run(controls.on_source_briefly, controls, source, read, sql)
end

---Call in a transaction block after a write's checks have passed. Their locks keep the triggers as they are.
---@param dispatcher moonshard.Dispatcher
---@param checks moonshard.Checks
function hidden_triggers.check(dispatcher, checks)
  local modes = dispatcher.transaction.modes
  local isolation = modes and modes.transaction_isolation
  if not isolation or isolation:lower():find "committed" then return end
  for _, sent in pairs(checks.sent) do
    if sent.check.lock and differs(dispatcher, sent.source, sent.check.table) then
      errors.raise("serialization_failure", 'data source "%s": the triggers of %s have changed since this '
        .. "transaction began: run it again", sent.source, sent.check.table)
    end
  end
end

return hidden_triggers
