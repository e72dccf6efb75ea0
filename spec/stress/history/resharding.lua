-- The faults in which `moonshard reshard` moves every table to another layout while the workers run.
-- Things are killed during its first runs, and it is run again until it has finished.
local history = require "spec.stress.history.history"
local host = require "moonshard.standalone.host"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local result = require "moonshard.pg.result"

local resharding = {}

-- As `Cluster:write_rules` takes them. Nodes of the same name hold other rows in each layout.
local LAYOUTS = { { 3, 2 }, { 2, 3 }, { 3, 1, 2 }, { 2, 1, 1 }, { 1, 2 } }
local POLL_SECONDS, OPERATIONS_AFTERWARDS = 0.02, 20
local IS_SWITCHING = [[SELECT count(*) FROM pg_locks
  WHERE relation = to_regclass('moonshard.reshard_fence_v1') AND mode = 'AccessExclusiveLock' AND granted]]
local IS_COMMITTING = IS_SWITCHING .. " AND pid IS NULL"
local IS_COPYING = "SELECT count(*) FROM pg_namespace WHERE nspname ~ '^moonshard_new_'"

local function start(round)
  local log = round.folder .. "/reshard.log"
  local pipe = assert(io.popen(("echo $$; exec build/moonshard reshard '%s' > '%s' 2>&1")
    :format(round.cluster.rules, log)))
  return { pid = pipe:read("*l"), pipe = pipe, log = log }
end

-- A process that has exited is a zombie until its pipe is closed.
local function is_running(command)
  return not process.read_file(("/proc/%s/stat"):format(command.pid)):find "%) Z "
end

-- Waits until the command has reached a random step, or has ended.
local function await_moment(round, command, random)
  local moment = random { { IS_COPYING, 2 }, { IS_SWITCHING, 0.2 }, { IS_COMMITTING, 0 } }
  local source = round.cluster.engine.rules.sources[1]
  while is_running(command) and result.raw(postgres.run(source, moment[1])).rows[1][1] == "0" do
    host.sleep(POLL_SECONDS)
  end
  host.sleep(moment[2] * random(100) / 100)
end

local STRIKES = {
  command = function(_, command) process.run { "sh", "-c", "kill -KILL " .. command.pid } end,
  worker = function(round, _, random) round:replace_worker(random(#round.workers)) end,
  server = function(round, _, random)
    local server = random(round.cluster.servers)
    server:control("stop")
    server:control("start")
  end,
}

-- Returns what the command printed.
local function run_once(round, random, victims)
  local command = start(round)
  if victims[1] then await_moment(round, command, random) end
  for _, victim in ipairs(victims) do STRIKES[victim](round, command, random) end
  command.pipe:close()
  return process.read_file(command.log)
end

local function await_more_work(round)
  local wanted = #history.read(round.histories) + OPERATIONS_AFTERWARDS
  local deadline = host.now() + round.options.stall
  while #history.read(round.histories) < wanted and host.now() < deadline do host.sleep(5 * POLL_SECONDS) end
end

local function deploy(cluster, random)
  local layout
  repeat layout = random(LAYOUTS) until layout[1] ~= cluster.layout[1] or layout[2] ~= cluster.layout[2]
  cluster:write_rules(layout, cluster.rules)
end

local function finish(round, report)
  local cluster = round.cluster
  if not round.printed:find "\ndone: " then report("failed resharding", nil, "%s", round.printed) end
  for _, command in ipairs { { "reshard", cluster.rules, "--drop-old" }, { "verify", cluster.rules } } do
    local outcome = process.run { "build/moonshard", unpack(command) }
    if outcome.status ~= 0 then report("failed " .. command[1], nil, "%s%s", outcome.stdout, outcome.stderr) end
  end
  cluster:write_rules(cluster.layout)
  cluster:connect()
end

-- Each item of `runs` lists what is killed at one moment of one run. A last run is left in peace.
function resharding.fault(runs, excuses)
  local function inflict(round, random)
    for _, victims in ipairs(runs) do run_once(round, random, victims) end
    round.printed = run_once(round, random, {})
    await_more_work(round)
  end
  return {
    excuses = excuses, excuses_in_transactions = { ["40001"] = true }, is_once = true,
    prepare = deploy, inflict = inflict, finish = finish,
  }
end

return resharding
