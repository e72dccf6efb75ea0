-- Lets a spec go on while one of its sessions waits for a lock.
local assert = require "luassert"
local column = require("spec.support.sessions").column
local host = require "moonshard.standalone.host"

local contention = {}

local WAITERS = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"

local function has_waiter(w)
  for _, source in ipairs(w.engine.rules.source_names) do
    if w:on(source, WAITERS).rows[1][1] ~= "0" then return true end
  end
  return false
end

-- Starts a statement, and returns once it waits for a lock. The function returned waits for its first column.
function contention.blocked(w, session, sql)
  local task = host.spawn(column, session, sql)
  while not has_waiter(w) do
    assert(not task.results, "it did not wait: " .. sql)
    host.sleep(0.005)
  end
  return function() return select(2, assert(host.wait(task))) end
end

return contention
