-- Loads nginx through reloads and a shard's restart, then in a steady state, and audits every response.
local cqueues = require "cqueues"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local shop = require "spec.support.shop"

local campaign = { KINDS = { "read", "merge", "write", "forget", "kill", "timeout" } }

local WORKERS, CONNECTIONS, POOL_SIZE, RELOADS = 2, 200, 8, 20
local TOKENS_PER_LOAD, ABORT_PAUSE = 1e9, 0.1
local HEAP_SLACK_KB, RESIDENT_SLACK_KB = 1024, 16 * 1024
local MOST_PERIODS = 4
local PROPS = "props: {statement-timeout-milliseconds: 1000}\n"

-- What a shard's restart or a loaded machine may cause.
local EXCUSED = { "08001", "08006", "08007", "57P01", "57P03", "57014" }
for _, sqlstate in ipairs(EXCUSED) do EXCUSED[sqlstate] = true end

local LOCATION = [[
  location /soak/ {
    lua_check_client_abort on; lua_socket_log_errors off;
    content_by_lua_block { require("spec.stress.soak.service").serve() }
  }
]]

local function fault(self, format, ...)
  if #self.tally.faults < 20 then table.insert(self.tally.faults, format:format(...)) end
end

local function ask(self, shard, sql, params)
  return self.shards[shard]:query(self.databases[shard], sql, params).rows
end

local OTHER_BACKENDS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() "
  .. "AND backend_type = 'client backend'"

local function backends(self, condition)
  local sql = ("SELECT count(*) %s AND %s"):format(OTHER_BACKENDS, condition)
  return math.max(tonumber(ask(self, 1, sql)[1][1]), tonumber(ask(self, 2, sql)[1][1]))
end

local function report_backends(self)
  local sql = "SELECT format('%s %s since %s: %s', count(*), state, max(now() - state_change), min(query)) "
    .. OTHER_BACKENDS .. " GROUP BY state"
  for shard = 1, 2 do
    for _, row in ipairs(ask(self, shard, sql)) do fault(self, "left on shard %d: %s", shard, row[1]) end
  end
end

-- Runs wrk, and meanwhile aborts clients and calls `step` with the share of the time that has passed.
local function load(self, seconds, step)
  self.token = self.token + TOKENS_PER_LOAD
  local finish = process.start { "wrk", "-t1", "-c" .. CONNECTIONS, "-d" .. seconds, "--timeout", "60",
    "-s", "spec/stress/soak/wrk.lua", self.server:url("/"), "--", self.responses, ("%d"):format(self.token) }
  local started = cqueues.monotime()
  repeat
    self.tally.aborted = self.tally.aborted + 1
    local client = self.server:send("/soak/abort/" .. self.tally.aborted)
    cqueues.sleep(ABORT_PAUSE)
    client:abort()
    local progress = (cqueues.monotime() - started) / seconds
    step(progress)
  until progress >= 1
  local outcome = finish()
  assert(outcome.status == 0, outcome.stderr)
end

local function disturb(self, seconds)
  local tally, restarted = self.tally, nil
  local function step(progress)
    if tally.reloads < math.min(progress / 0.9, 1) * RELOADS then
      tally.reloads = tally.reloads + 1
      self.server:reload()
    end
    if progress > 0.5 and not restarted then
      restarted = postgres.control(self.shards[2], "-m immediate -l log restart")
    end
  end
  -- On a slow machine the reloads outlast one run of wrk.
  load(self, seconds, step)
  while tally.reloads < RELOADS do load(self, 2, function() step(1) end) end
  assert(restarted().status == 0, "the shard did not restart")
end

-- Each worker's memory, once no connection is in use.
local function usage_at_rest(self)
  local workers, count = {}, 0
  nginx.eventually("every worker came to rest", function()
    local clients = {}
    for i = 1, 8 do clients[i] = self.server:send("/soak/usage/0") end
    for _, client in ipairs(clients) do
      local pid, heap, resident = (client:response() or ""):match("ok (%d+) (%d+) (%d+) 0$")
      if pid and not workers[pid] then
        workers[pid], count = { heap = tonumber(heap), resident = tonumber(resident) }, count + 1
      end
    end
    return count >= WORKERS
  end)
  return workers
end

local function growth(before, after, measure)
  local most = -math.huge
  for pid, usage in pairs(after) do
    most = math.max(most, usage[measure] - assert(before[pid], "a worker was replaced")[measure])
  end
  return most
end

-- On a slow machine one run of wrk may not get every kind of request through.
local function warm_up(self, seconds)
  for _ = 1, MOST_PERIODS do
    load(self, seconds, function() end)
    local responses, is_warm = "\n" .. process.read_file(self.responses), true
    for _, kind in ipairs(campaign.KINDS) do is_warm = is_warm and responses:find("\n" .. kind .. " %d+ ok") end
    if is_warm then return end
  end
end

local function hold_steady(self, seconds)
  local tally, reading = self.tally, 0
  local function count_connections(progress)
    if progress < reading then return end
    reading, tally.connections = reading + 0.1, math.max(tally.connections, backends(self, "true"))
  end
  warm_up(self, seconds)
  local before = usage_at_rest(self)
  -- A leak grows in every period. A cache that was still filling, or a table that was resized, does not.
  for _ = 1, MOST_PERIODS do
    load(self, seconds, count_connections)
    local now = usage_at_rest(self)
    tally.heap_growth, tally.resident_growth = growth(before, now, "heap"), growth(before, now, "resident")
    if tally.heap_growth <= HEAP_SLACK_KB and tally.resident_growth <= RESIDENT_SLACK_KB then break end
    before = now
  end
  if tally.heap_growth > HEAP_SLACK_KB then fault(self, "a Lua heap grew by %d kB", tally.heap_growth) end
  if tally.resident_growth > RESIDENT_SLACK_KB then fault(self, "a worker grew by %d kB", tally.resident_growth) end
  -- A connection that was given up lasts until its server has acted on the cancel.
  if tally.connections > 2 * WORKERS * POOL_SIZE then fault(self, "a shard had %d connections", tally.connections) end
  local is_quiet = pcall(nginx.eventually, "only the pools' idle connections were left", function()
    return backends(self, "state <> 'idle'") == 0 and backends(self, "true") <= WORKERS * POOL_SIZE
  end)
  if not is_quiet then report_backends(self) end
end

-- The ids of each write's row on each shard, by token.
local function stored_writes(self)
  local writes, seen = {}, {}
  for shard = 1, 2 do
    nginx.eventually("recovery ended every prepared transaction", function()
      return not ask(self, shard, "SELECT 1 FROM pg_prepared_xacts WHERE database = current_database()")[1]
    end)
    for _, row in ipairs(ask(self, shard, "SELECT id, note FROM item WHERE id <> 0")) do
      local id, token = row[1], row[2]
      if id:find("^-") then fault(self, "request %s never committed, but its row is there", token) end
      if seen[id] then fault(self, "the id %s was made twice", id) end
      writes[token], seen[id] = writes[token] or {}, true
      if writes[token][shard] then fault(self, "write %s was made twice", token) end
      writes[token][shard] = id
    end
  end
  for token, ids in pairs(writes) do
    if not (ids[1] and ids[2]) then fault(self, "write %s reached only one shard", token) end
  end
  return writes
end

local function audit(self)
  local tally, writes = self.tally, stored_writes(self)
  for line in io.lines(self.responses) do
    local kind, token, outcome, rest = line:match("^(%S+) (%d+) (%S+) ?(.*)")
    local ids = kind == "write" and writes[token] or {}
    if outcome == "ok" then
      tally.served[kind] = (tally.served[kind] or 0) + 1
      local expected = kind == "write" and ("%s %s %s"):format(token, ids[1], ids[2]) or token
      if rest ~= expected then fault(self, "%s: expected %s", line, expected) end
    elseif EXCUSED[outcome] then
      tally.failed[outcome] = (tally.failed[outcome] or 0) + 1
      if ids[1] and outcome ~= "08007" then fault(self, "%s: but it was committed", line) end
    else
      fault(self, "%s", line)
    end
  end
  for line in self.server:log():gmatch("[^\n]+") do
    if line:find("%[alert%]") or line:find("runtime error") then fault(self, "nginx logged: %s", line) end
  end
end

local function run(self, options)
  local rules
  rules, self.databases = shop.new(self.shards, "maxPoolSize: " .. POOL_SIZE)
  for shard = 1, 2 do ask(self, shard, "INSERT INTO item VALUES (0, $1)", { shard - 1 }) end
  self.server = nginx.start {
    workers = WORKERS, files = { ["rules.yaml"] = PROPS .. rules }, server = LOCATION,
    init = 'require("spec.stress.soak.service").load(ngx.config.prefix() .. "rules.yaml")',
  }
  self.responses = self.server.folder .. "/responses"
  disturb(self, options.disturbed_seconds)
  hold_steady(self, options.steady_seconds)
  audit(self)
end

-- The steady state is run at least twice for `steady_seconds`: to warm up, then to measure.
function campaign.run(options)
  local self = { shards = { postgres.shared(), postgres.start() }, token = 0 }
  self.tally = {
    faults = {}, served = {}, failed = {}, aborted = 0, reloads = 0, connections = 0,
  }
  local ok, failure = xpcall(run, debug.traceback, self, options)
  if not ok and self.server then failure = tostring(failure) .. "\n" .. self.server:log():sub(-2000) end
  if self.server then self.server:stop() end
  self.shards[2]:stop()
  if not ok then error(failure, 0) end
  return self.tally
end

return campaign
