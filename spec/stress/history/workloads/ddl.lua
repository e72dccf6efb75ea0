-- Adds columns and indexes to the accounts of the `transfers` workload, beside its traffic.
local history = require "spec.stress.history.history"

-- Six nodes, and the shell table.
local TABLES = 7
-- An index has a name of its own on each node, which starts with the logical one.
local ADDED = [[
  SELECT substring(attname FROM '\d+') FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
  WHERE relkind = 'r' AND attname LIKE 'added\_%'
  UNION ALL SELECT substring(indexname FROM '\d+') FROM pg_indexes WHERE indexname LIKE 'added\_%']]

local function running(sql)
  return function(client, op) client:query(sql:format(op.id)) end
end

local function check(ops, cluster, report)
  local nodes = {}
  for _, rows in pairs(cluster:on_each(ADDED)) do
    for _, row in ipairs(rows) do nodes[tonumber(row[1])] = (nodes[tonumber(row[1])] or 0) + 1 end
  end
  for _, op in ipairs(ops) do history.check_write(op, nodes[op.id] or 0, TABLES, report) end
end

return {
  setup = {},
  operations = {
    { name = "add column", weight = 2, run = running "ALTER TABLE account ADD COLUMN added_%d int" },
    { name = "create index", weight = 1, run = running "CREATE INDEX added_%d ON account (alias) WHERE alias < 0" },
  },
  check = check,
}
