-- Under REPEATABLE READ, pg_trigger shows the snapshot's triggers, but the server fires the newest ones. So what the
-- transaction sees is compared with what another connection sees.
local ask = require "moonshard.exec.ask"
local control_pool = require "moonshard.pg.control_pool"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local stamps = require "moonshard.exec.catalog.stamps"

local hidden_triggers = {}

-- It locks no user's table, so it cannot queue behind DDL that waits for the transaction.
local TRIGGERS = "ARRAY(SELECT ROW(oid, tgfoid, tgtype, tgenabled)::pg_catalog.text FROM pg_catalog.pg_trigger "
  .. "WHERE tgrelid = %s AND " .. stamps.is_users_trigger .. " %s ORDER BY oid)"
local SEEN = "SELECT t, " .. TRIGGERS:format("t", "") .. " FROM CAST(pg_catalog.to_regclass(%s) AS pg_catalog.oid) t"
local IS_SAME = "SELECT " .. TRIGGERS:format("$1", "") .. " = $2"
-- After DDL in the transaction, the two differ anyway: the other connection lacks the triggers that the DDL has made,
-- and still sees those that it has changed or dropped, with an xmax. The transaction must see all the rest.
local IS_KNOWN = "SELECT " .. TRIGGERS:format("$1", "AND xmax = 0") .. " <@ $2"

local function agrees(control, sql, seen)
  return control:read(sql, { seen[1], seen[2] }).rows[1][1] == "t"
end

local function differs(dispatcher, source, name, has_run_ddl)
  local seen = ask.rows(dispatcher, source, SEEN:format(quote.string(name)))[1]
  local controls = control_pool.for_holder(dispatcher.pools, dispatcher.deadline)
  local sql = has_run_ddl and IS_KNOWN or IS_SAME
  return not controls:run(controls.on_source_briefly, controls, source, agrees, sql, seen)
end

---Call in a transaction block after a write's checks have passed. Their locks keep the triggers as they are.
---@param dispatcher moonshard.Dispatcher
---@param checks moonshard.Checks
---@param has_run_ddl boolean
function hidden_triggers.check(dispatcher, checks, has_run_ddl)
  if not dispatcher.transaction:keeps_snapshot() then return end
  for _, sent in pairs(checks.sent) do
    if sent.check.lock and differs(dispatcher, sent.source, sent.check.table, has_run_ddl) then
      errors.raise("serialization_failure", 'data source "%s": the triggers of %s have changed since this '
        .. "transaction began: run it again", sent.source, sent.check.table)
    end
  end
end

return hidden_triggers
