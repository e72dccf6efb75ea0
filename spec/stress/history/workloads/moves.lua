-- Clients move rows between nodes while others write to them and count them. Each row lists the writes that it got.
local history = require "spec.stress.history.history"

local ROWS, SPAN = 12, 1000
local MAY_FAIL = { ["40001"] = true }

-- A row keeps its label, and its id stays within the label's own span, so that ids never collide.
local MOVE = ("UPDATE nomad SET id = label * %d + (id + $1) %% %d, writes = writes || $2::int WHERE label = $3")
  :format(SPAN, SPAN)
local MARK = "UPDATE nomad SET writes = writes || $1::int WHERE label = $2"

local function writing(send)
  return function(client, op)
    client:transaction(client.random { false, false, "READ COMMITTED" }, function()
      op.label = client.random(ROWS)
      op.found = #send(client, op)
    end)
  end
end

local move = writing(function(client, op)
  return client:query(MOVE .. " RETURNING id", client.random(5), op.id, op.label)
end)
local mark = writing(function(client, op) return client:query(MARK .. " RETURNING id", op.id, op.label) end)

local function count(client, op)
  local row = client:query("SELECT count(*) AS total, count(DISTINCT label) AS labels FROM nomad")[1]
  op.total, op.labels = row.total, row.labels
end

local function check(ops, cluster, report)
  local found = {}
  for _, row in ipairs(cluster:query "SELECT id, writes::text FROM nomad") do
    for _, id in ipairs(history.numbers(row.writes)) do found[id] = (found[id] or 0) + 1 end
    if not cluster:query("SELECT 1 FROM nomad WHERE id = " .. row.id)[1] then
      report("misplaced row", nil, "row %d is not on its node", row.id)
    end
  end
  for _, op in ipairs(ops) do
    if op.total and (op.total ~= ROWS or op.labels ~= ROWS) then
      report("torn move", op, "it saw %d rows with %d labels, of %d", op.total, op.labels, ROWS)
    elseif op.found and op.found ~= 1 then
      report("missed row", op, "it found %d rows with label %d", op.found, op.label)
    elseif op.label then
      history.check_write(op, found[op.id] or 0, 1, report)
    end
  end
end

return {
  sharded = { "nomad" },
  setup = {
    "CREATE TABLE nomad (id int PRIMARY KEY, label int, writes int[])",
    ("INSERT INTO nomad SELECT g * %d, g, '{}'::int[] FROM generate_series(1, %d) g"):format(SPAN, ROWS),
  },
  operations = {
    { name = "move", weight = 8, run = move, may_fail = MAY_FAIL },
    { name = "mark", weight = 8, run = mark, may_fail = MAY_FAIL },
    { name = "count", weight = 6, run = count },
  },
  check = check,
}
