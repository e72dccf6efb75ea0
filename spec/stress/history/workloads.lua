-- The workloads of the history checker. Each is a file in workloads/, with these fields:
--
--   sharded, broadcast   the names of its tables. Until a resharding, row `id` of a sharded table is on node id % 6.
--   lookup_column        a column of its sharded tables that gets a lookup index
--   setup                the statements that make and fill them, before each round
--   operations           a list of { name, weight, run, may_fail }. `run(client, op)` raises if a statement fails.
--                        It notes what it saw in `op`, which goes into the history; `op.id` is unique in the round.
--                        `may_fail` is the set of SQLSTATEs that one healthy PostgreSQL could give it too.
--   check(ops, cluster, report)   judges its operations once all is quiet, and calls `report(kind, op, format, ...)`
local workloads = {}

workloads.NAMES = { "transfers", "ddl", "broadcast", "queue", "deadlocks", "moves", "unique", "lookup",
  "batches", "copies" }

function workloads.load(names)
  local list = {}
  for i, name in ipairs(names) do
    list[i] = require("spec.stress.history.workloads." .. name)
    list[i].name = name
  end
  return list
end

return workloads
