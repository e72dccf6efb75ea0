-- What the history checker does to its own workers and servers. `inflict(round, random)` returns when the fault is
-- over. `excuses` holds patterns of the SQLSTATEs that an operation may then fail with.
-- A fault may also have `prepare(cluster, random)` and `finish(round, report)`, which run while no worker does.
local host = require "moonshard.standalone.host"
local process = require "spec.support.process"
local resharding = require "spec.stress.history.resharding"

local faults = {}

faults.NAMES = { "none", "kill-worker", "crash-server", "pause-worker", "pause-server" }
-- These do not go with the `ddl` workload, since DDL is refused during a resharding.
faults.RESHARDINGS = { "reshard", "reshard-kill", "reshard-crash" }

-- A lost connection, a server that is shutting down or starting, and a snapshot that could not be kept.
local OUTAGE = { "^08", "^57P0", "^40001$" }

-- From 0.1 to 3 seconds, which is longer than the engine waits for a silent peer.
local function duration(random)
  return random(30) / 10
end

-- One shell does both, so that the processes go on even if this one is interrupted.
local function pause(pids, seconds)
  local script = 'trap \'kill -CONT "$@"\' EXIT; trap exit INT TERM HUP; kill -STOP "$@"; sleep ' .. seconds
  process.run { "sh", "-c", script, "sh", unpack(pids) }
end

faults["none"] = { excuses = {} }

faults["kill-worker"] = {
  excuses = {},
  inflict = function(round, random) round:replace_worker(random(#round.workers)) end,
}

faults["pause-worker"] = {
  excuses = OUTAGE,
  inflict = function(round, random) pause({ random(round.workers).pid }, duration(random)) end,
}

faults["crash-server"] = {
  excuses = OUTAGE,
  inflict = function(round, random)
    local server = random(round.cluster.servers)
    server:control("stop")
    host.sleep(duration(random) / 5)
    server:control("start")
  end,
}

faults["pause-server"] = {
  excuses = OUTAGE,
  inflict = function(round, random)
    local number = random(#round.cluster.servers)
    local pids = { process.read_file(round.cluster.servers[number].directory .. "/data/postmaster.pid"):match "%d+" }
    local backends = round.cluster:on_each "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
    for _, row in ipairs(backends["ds_" .. number - 1]) do pids[#pids + 1] = row[1] end
    pause(pids, duration(random))
  end,
}

faults["reshard"] = resharding.fault({}, {})
faults["reshard-kill"] = resharding.fault({ { "command" }, { "command", "worker" } }, {})
faults["reshard-crash"] = resharding.fault({ { "command", "worker", "server" }, { "server" } }, OUTAGE)

return faults
