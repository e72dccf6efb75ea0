-- Transactions that lock two rows in any order. They deadlock on one PostgreSQL too, so 40P01 is a right answer.
-- A deadlock that nobody detects shows as a stall, and a victim that is not rolled back as a partial write.
local history = require "spec.stress.history.history"

local ROWS = 3

local function cross(client, op)
  local first = client.random(ROWS) - 1
  client:transaction("READ COMMITTED", function()
    for _, id in ipairs { first, (first + client.random(ROWS - 1)) % ROWS } do
      client:query("UPDATE crossing SET seen = seen || $1::int WHERE id = $2", op.id, id)
    end
  end)
end

local function check(ops, cluster, report)
  local found = {}
  for _, row in ipairs(cluster:query("SELECT unnest(seen) AS id FROM crossing")) do
    found[row.id] = (found[row.id] or 0) + 1
  end
  for _, op in ipairs(ops) do history.check_write(op, found[op.id] or 0, 2, report) end
end

return {
  sharded = { "crossing" },
  setup = {
    "CREATE TABLE crossing (id int PRIMARY KEY, seen int[])",
    ("INSERT INTO crossing SELECT g, '{}'::int[] FROM generate_series(0, %d) g"):format(ROWS - 1),
  },
  operations = { { name = "cross", weight = 8, run = cross, may_fail = { ["40P01"] = true } } },
  check = check,
}
