-- COPY FROM loads batches of rows on several nodes, and COPY TO must show each batch whole or not at all.
local history = require "spec.stress.history.history"

local SIZE = 6

local function must(sql, answer, message, sqlstate)
  if not answer then error({ sqlstate = sqlstate, message = message, sql = sql }, 0) end
end

-- A WHERE clause sends the rows through INSERT.
local function load(client, op)
  local sql, count = "COPY shipment FROM STDIN" .. client.random { "", "", " WHERE id > 0" }, 0
  must(sql, client.session:copy_from(sql, function()
    count = count + 1
    if count <= SIZE then return ("%d\t%d\n"):format(op.id * SIZE + count, op.id) end
  end))
end

local function export(client, op)
  local sql, sizes = "COPY shipment (batch) TO STDOUT", {}
  must(sql, client.session:copy_to(sql, function(rows)
    for batch in rows:gmatch "%d+" do sizes[batch] = (sizes[batch] or 0) + 1 end
  end))
  op.batches = 0
  for batch, size in pairs(sizes) do
    op.batches = op.batches + 1
    if size ~= SIZE then op.part = ("%d rows of batch %s"):format(size, batch) end
  end
end

local function check(ops, cluster, report)
  local found, loads = {}, {}
  for _, row in ipairs(cluster:query "SELECT batch FROM shipment") do found[row.batch] = (found[row.batch] or 0) + 1 end
  for _, op in ipairs(ops) do
    if op.name == "copy in" then
      history.check_write(op, found[op.id] or 0, SIZE, report)
      loads[#loads + 1] = op
    elseif op.part then
      report("torn read", op, "it found %s", op.part)
    elseif op.batches then
      local due = 0
      for _, write in ipairs(loads) do due = due + (history.precedes(write, op) and 1 or 0) end
      if op.batches < due then report("stale read", op, "it found %d batches of %d", op.batches, due) end
    end
  end
end

return {
  sharded = { "shipment" },
  setup = { "CREATE TABLE shipment (id bigint PRIMARY KEY, batch int)" },
  operations = { { name = "copy in", weight = 14, run = load }, { name = "copy out", weight = 6, run = export } },
  check = check,
}
