-- Transactions insert batches of rows on several nodes, while others mark, lock and delete whatever rows they find.
-- Each of those must get a batch whole or not at all.
local SIZE, GROUPS = 3, 4

local function insert(client, op)
  local first = 12 * op.id + client.random(6) - 1
  -- Neighbouring ids are on different data sources, and every second one is on the same.
  local step = client.random { 1, 2 }
  client:query("INSERT INTO parcel (id, batch, lot) VALUES ($1, $4, $5), ($2, $4, $5), ($3, $4, $5)",
    first, first + step, first + 2 * step, op.id, op.id % GROUPS)
end

-- With index scans, every statement meets its rows in the order of their ids. One server then has no deadlock, so any
-- 40P01 is the engine's fault. Other scans follow the rows' positions, which each UPDATE changes.
local function finder(sql)
  return function(client, op)
    -- A disabled scan makes plans look so costly that the server would compile them.
    client:query "SET jit = off; SET enable_seqscan = off; SET enable_bitmapscan = off"
    client:transaction(client.random { false, "READ COMMITTED" }, function()
      local found = {}
      for _, row in ipairs(client:query(sql, client.random(GROUPS) - 1)) do
        found[row.batch] = (found[row.batch] or 0) + 1
      end
      for batch, count in pairs(found) do
        if count ~= SIZE then op.part = ("%d rows of batch %d"):format(count, batch) end
      end
    end)
    client:query "RESET enable_seqscan; RESET enable_bitmapscan; RESET jit"
  end
end

local function check(ops, cluster, report)
  for _, op in ipairs(ops) do
    if op.part then report("torn write", op, "it found %s", op.part) end
  end
  local torn = "SELECT batch FROM parcel GROUP BY batch HAVING count(*) <> %d OR min(marks) <> max(marks)"
  for _, row in ipairs(cluster:query(torn:format(SIZE))) do
    report("torn write", nil, "the rows of batch %d differ", row.batch)
  end
end

return {
  sharded = { "parcel" },
  setup = {
    "CREATE TABLE parcel (id bigint PRIMARY KEY, batch int, lot int, marks int NOT NULL DEFAULT 0)",
    "CREATE INDEX ON parcel (lot, id)",
  },
  operations = {
    { name = "insert batch", weight = 16, run = insert },
    { name = "mark", weight = 8,
      run = finder "UPDATE parcel SET marks = marks + 1 WHERE lot = $1 RETURNING batch" },
    { name = "lock", weight = 3,
      run = finder "SELECT batch FROM parcel WHERE lot = $1 FOR UPDATE" },
    { name = "delete", weight = 3,
      run = finder "DELETE FROM parcel WHERE lot = $1 RETURNING batch" },
  },
  check = check,
}
