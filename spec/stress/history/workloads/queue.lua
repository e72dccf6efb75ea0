-- Workers claim jobs with LIMIT 1 FOR UPDATE SKIP LOCKED. Each job lists the claims that took it.
local history = require "spec.stress.history.history"

local JOBS = 1200
-- More than all clients and interrupted commits together can have locked.
local PLENTY = 100

local NEXT = "SELECT id FROM job WHERE claims = '{}' %s LIMIT 1 FOR UPDATE SKIP LOCKED"

local function claim(client, op)
  client:transaction("READ COMMITTED", function()
    local job = client:query(NEXT:format(client.random { "ORDER BY id", "" }))[1]
    op.job = job and job.id
    if job then client:query("UPDATE job SET claims = claims || $1::int WHERE id = $2", op.id, job.id) end
  end)
end

local function check(ops, cluster, report)
  local found, taken = {}, cluster:query("SELECT id, claims::text FROM job WHERE claims <> '{}'")
  for _, job in ipairs(taken) do
    local claims = history.numbers(job.claims)
    if #claims > 1 then report("double claim", nil, "job %d went to %s", job.id, job.claims) end
    for _, id in ipairs(claims) do found[id] = (found[id] or 0) + 1 end
  end
  for _, op in ipairs(ops) do
    if op.job or op.outcome ~= "ok" then
      history.check_write(op, found[op.id] or 0, 1, report)
    elseif JOBS - #taken > PLENTY then
      report("empty claim", op, "it got no job, though %d were free", JOBS - #taken)
    end
  end
end

return {
  sharded = { "job" },
  setup = {
    "CREATE TABLE job (id int PRIMARY KEY, claims int[])",
    ("INSERT INTO job SELECT g, '{}'::int[] FROM generate_series(1, %d) g"):format(JOBS),
  },
  operations = { { name = "claim", weight = 30, run = claim } },
  check = check,
}
