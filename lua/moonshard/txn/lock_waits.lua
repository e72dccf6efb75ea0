-- Reads one data source's lock waits, and tells other hosts which of its backends belong to which waiting session.
--
-- That is told by marks. A mark is a shared advisory lock on (backend's pid, session's tag), which the detector's own
-- connection holds. Any role can read it in pg_locks, it goes when its host dies, and the marked transaction sends
-- nothing for it. Hosts of different releases read each other's marks, so a new format needs a new APPLICATION_NAME.
local decisions = require "moonshard.txn.decisions"

local lock_waits = {}

local APPLICATION_NAME = "moonshard deadlock detector v1"
-- A prepared transaction has no pid. It is marked under a number from here up.
local FIRST_PREPARED = 2 ^ 30
-- As with PostgreSQL's deadlock_timeout, a younger wait may still end by itself. The engine's own attempts, such as
-- those of ALTER TABLE, give their locks back after at most 800 ms.
local LONG_WAIT = "900 ms"

local UNMARK = ("SELECT set_config('application_name', '%s', false), pg_advisory_unlock_all()"):format(APPLICATION_NAME)
local MARK = "SELECT pg_try_advisory_lock_shared(pid, tag) FROM unnest($1::int4[], $2::int4[]) AS mark (pid, tag)"

-- Another role's backend shows NULL for its state and times. A mark that is older than its backend's transaction was
-- meant for the connection's previous user. pg_blocking_pids gives 0 for any prepared transaction.
local READ = ([[
  WITH locks AS (SELECT *, (locktype, database, relation, page, tuple, virtualxid, transactionid, classid, objid,
      objsubid)::text AS object FROM pg_locks),
    backends AS (SELECT * FROM pg_stat_activity WHERE datname = current_database()),
    waits AS (SELECT pid, virtualtransaction, object, unnest(pg_blocking_pids(pid)) AS holder,
        now() - waitstart > '%s' AS is_long
      FROM locks JOIN backends USING (pid) WHERE NOT granted)
  SELECT 'mark', mark.classid::text, mark.objid::text, NULL, NULL
  FROM locks mark JOIN backends detector USING (pid) LEFT JOIN backends marked ON marked.pid::oid = mark.classid
  WHERE detector.application_name = '%s' AND mark.locktype = 'advisory'
    AND (marked.xact_start > detector.query_start) IS NOT TRUE
  UNION ALL
  SELECT CASE WHEN holding.state IS NULL OR holding.wait_event_type = 'Client' THEN 'idle' ELSE 'active' END,
    waits.pid::text, holder::text, virtualtransaction, is_long
  FROM waits LEFT JOIN backends holding ON holding.pid = holder WHERE holder <> 0
  UNION ALL
  SELECT 'prepared', waits.pid::text, gid, waits.virtualtransaction, is_long
  FROM waits JOIN locks held ON held.object = waits.object AND held.pid IS NULL
    JOIN locks own ON own.virtualtransaction = held.virtualtransaction AND own.pid IS NULL
    JOIN pg_prepared_xacts ON transaction = own.transactionid
  WHERE holder = 0]]):format(LONG_WAIT, APPLICATION_NAME)

---@param id string a two-phase commit's UUID
---@return integer pid what stands for the pid of its prepared branches
function lock_waits.prepared_pid(id)
  return FIRST_PREPARED + tonumber(id:sub(-7), 16)
end

---@param source string
---@param pid integer|string
---@return string backend its name in the wait graph
function lock_waits.backend(source, pid)
  return ('process %s of data source "%s"'):format(pid, source)
end

---Replaces this host's marks on the source, and reads the waits there.
---@param control moonshard.ControlConnection
---@param marks table<integer, integer> tags by pid
---@return moonshard.LockWait[]
function lock_waits.exchange(control, marks)
  local source, pids, tags = control.source.name, {}, {}
  for pid, tag in pairs(marks) do pids[#pids + 1], tags[#tags + 1] = pid, tag end
  local arrays = { "{" .. table.concat(pids, ",") .. "}", "{" .. table.concat(tags, ",") .. "}" }
  local rows = control:batch({ { UNMARK }, { MARK, arrays }, { READ } }, "READ ONLY").rows
  local tag_of, waits = {}, {}
  for _, row in ipairs(rows) do
    if row[1] == "mark" then tag_of[tonumber(row[2])] = tonumber(row[3]) end
  end
  for _, row in ipairs(rows) do
    local kind, waiter, holder, transaction = row[1], row[2], row[3], row[4]
    if kind ~= "mark" then
      local id = kind == "prepared" and decisions.read_gid(holder)
      local holder_pid = id and lock_waits.prepared_pid(id) or kind == "idle" and tonumber(holder)
      local wait = {
        waiter = lock_waits.backend(source, waiter), holder = lock_waits.backend(source, holder),
        waiter_session = tag_of[tonumber(waiter)], holder_session = tag_of[holder_pid], is_long = row[5] == "t",
      }
      wait.id = table.concat({ wait.waiter, transaction, wait.waiter_session or "", holder, wait.holder_session or "" },
        " ")
      waits[#waits + 1] = wait
    end
  end
  return waits
end

return lock_waits
