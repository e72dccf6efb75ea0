-- One process of the history checker: several clients on one engine, which run operations and record them.
-- Usage: worker.lua JSON, with the fields that round.lua gives.
local Client = require "spec.stress.history.client"
local cjson = require "cjson"
local cqueues = require "cqueues"
local history = require "spec.stress.history.history"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local process = require "spec.support.process"
local seeded = require "spec.stress.random"
local workloads = require "spec.stress.history.workloads"

local IDS_PER_WORKER, PAUSE_AFTER_FAILURE = 1000000, 0.05

local job = cjson.decode(arg[1])
local engine = assert(moonshard.load(job.rules))
local record = history.writer(job.history)
local count = 0

local choices = {}
for _, workload in ipairs(workloads.load(job.workloads)) do
  for _, operation in ipairs(workload.operations) do
    operation.workload = workload.name
    for _ = 1, operation.weight do choices[#choices + 1] = operation end
  end
end

local function with_traceback(failure)
  return type(failure) == "table" and failure or { sqlstate = "raised", message = debug.traceback(failure) }
end

local function perform(client, operation)
  count = count + 1
  local op = {
    id = job.number * IDS_PER_WORKER + count, worker = job.number, workload = operation.workload,
    name = operation.name, started = host.now(),
  }
  record(op)
  local ok, failure = xpcall(operation.run, with_traceback, client, op)
  op.ended, op.outcome = host.now(), ok and "ok" or failure.sqlstate
  if not ok then
    op.message, op.sql, op.is_expected = failure.message, failure.sql, (operation.may_fail or {})[op.outcome]
    op.is_in_transaction, client.is_in_transaction = client.is_in_transaction, nil
  end
  record(op)
  if ok then return end
  client.session:close()
  client.session = engine:session()
  host.sleep(PAUSE_AFTER_FAILURE)
end

local function is_running()
  return os.rename(job.running, job.running)
end

local loop, active = cqueues.new(), job.clients
for number = 1, job.clients do
  loop:wrap(function()
    local client = Client.new(engine, seeded(job.seed + number * 7919))
    while is_running() or count < job.least do
      perform(client, client.random(choices))
      -- The clients work in the same short bursts, so that a slow pace still makes them meet.
      local phase = host.now() % 1
      if phase > job.duty then host.sleep(1 - phase) end
    end
    active = active - 1
  end)
end
while active > 0 do assert(loop:step()) end
engine:close()
process.write_file(job.history .. ".done", "")
