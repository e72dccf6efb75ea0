-- One round of the history checker: starts the workers, inflicts one kind of fault, and collects their history.
local cjson = require "cjson"
local history = require "spec.stress.history.history"
local host = require "moonshard.standalone.host"
local lfs = require "lfs"
local process = require "spec.support.process"

local Round = {}
Round.__index = Round

local POLL_SECONDS = 0.05

local function exists(path)
  return os.rename(path, path)
end

function Round:start_worker()
  local options, number = self.options, #self.histories + 1
  local path = ("%s/%d.jsonl"):format(self.folder, number)
  self.histories[number] = path
  local job = cjson.encode {
    number = number, seed = self.random(1e9), rules = self.cluster.rules, history = path, running = self.running,
    workloads = options.workloads, clients = options.clients, duty = options.duty, least = options.least,
  }
  local pipe = assert(io.popen(("echo $$; exec build/moonshard lua spec/stress/history/worker.lua '%s' > '%s.log' 2>&1")
    :format(job, path)))
  return { number = number, pid = pipe:read("*l"), pipe = pipe, history = path }
end

-- The pid is still ours if the worker has exited, because closing the pipe is what reaps it.
local function kill(worker)
  process.run { "sh", "-c", "kill -KILL " .. worker.pid }
  worker.pipe:close()
end

function Round:replace_worker(index)
  local old = self.workers[index]
  self.workers[index] = self:start_worker()
  kill(old)
end

function Round:await_history(worker)
  local deadline = host.now() + self.options.stall
  while #history.read { worker.history } == 0 and host.now() < deadline do host.sleep(POLL_SECONDS) end
end

function Round:disturb(fault)
  for _, worker in ipairs(self.workers) do self:await_history(worker) end
  local deadline = host.now() + self.options.round_seconds
  if not fault.inflict then return host.sleep(self.options.round_seconds) end
  repeat
    -- Strike while the workers are at work, in the next burst.
    host.sleep(1 - host.now() % 1 + self.options.duty * self.random(100) / 100)
    local started = host.now()
    fault.inflict(self, self.random)
    table.insert(self.outages, { started = started, ended = host.now() })
  until fault.is_once or host.now() > deadline
end

-- A worker is stuck if it neither finishes nor records anything for as long as a stall.
function Round:await_end(worker)
  local size, deadline
  while not exists(worker.history .. ".done") do
    local now = lfs.attributes(worker.history, "size")
    if now ~= size or not deadline then size, deadline = now, host.now() + self.options.stall end
    if host.now() > deadline then
      return ("worker %d did not finish\n%s%s"):format(
        worker.number, process.read_file(worker.history .. ".log"):sub(-2000), self.cluster:activity())
    end
    host.sleep(POLL_SECONDS)
  end
end

function Round:play(fault)
  for i = 1, self.options.workers do self.workers[i] = self:start_worker() end
  self:disturb(fault)
  os.remove(self.running)
  for _, worker in ipairs(self.workers) do self.stuck = self.stuck or self:await_end(worker) end
end

-- Returns the round, with its `ops`, its `outages`, and `stuck` if a worker never finished.
function Round.run(cluster, fault, random, options)
  local folder = process.make_folder()
  local self = setmetatable({
    cluster = cluster, random = random, options = options, folder = folder, workers = {}, histories = {}, outages = {},
    running = process.write_file(folder .. "/running", ""),
  }, Round)
  local ok, failure = pcall(self.play, self, fault)
  for _, worker in ipairs(self.workers) do kill(worker) end
  self.ops = history.read(self.histories)
  process.remove_folder(folder)
  assert(ok, failure)
  return self
end

return Round
