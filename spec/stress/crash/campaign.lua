-- Breaks transfers at the steps of their commit, in an order drawn from a seed, and audits the bank.
local banks = require "spec.stress.crash.bank"
local host = require "moonshard.standalone.host"
local passes = require "moonshard.txn.recovery_pass"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local seeded = require "spec.stress.random"

local campaign = {}

local INTERPRETER = "build/moonshard"
local FAULTS = { "kill", "cut", "pause", "crash 1", "crash 2" }
local SETTLE_ATTEMPTS = 200

local Run = {}
Run.__index = Run

-- As `engine:recover`, but without its second of patience for a coordinator that we have stopped.
function Run:recover()
  local report = passes.new(self.bank.engine.rules.sources, host, 0.01, function() return false end):run()
  self.tally.committed = self.tally.committed + report.committed
  self.tally.rolled_back = self.tally.rolled_back + report.rolled_back
end

function Run:count(relation)
  local total = 0
  for _, source in ipairs(self.bank.engine.rules.sources) do
    local ok, cursor = pcall(postgres.run, source, "SELECT FROM " .. relation)
    assert(ok or cursor.sqlstate == "42P01", cursor)
    total = total + (ok and cursor.count or 0)
  end
  return total
end

function Run:recover_until_empty(relation)
  for _ = 1, SETTLE_ATTEMPTS do
    self:recover()
    if self:count(relation) == 0 then return end
    host.sleep(0.01)
  end
  error("recovery leaves rows in " .. relation)
end

function Run:order(word)
  self.orders:write(word, "\n")
  self.orders:flush()
end

-- Returns the server that is still down.
function Run:inflict(fault, pid)
  local server = tonumber(fault:match "^crash (%d)")
  if fault == "kill" then
    assert(process.run({ "sh", "-c", "kill -KILL " .. pid }).status == 0)
    return nil
  end
  if server then self.bank:crash(server) end
  if fault == "pause" or self.random(2) == 1 then self:recover() end
  if server and self.random(2) == 1 then
    self.bank:restart(server)
    server = nil
    self:recover()
  end
  self:order(fault == "cut" and "cut" or "go")
  return server
end

-- Runs a transfer in a process of its own. Step 0 breaks nothing, and returns the names of the steps.
function Run:transfer(accounts, step, fault, story)
  local transfer = { id = #self.transfers + 1, accounts = accounts, story = story }
  self.transfers[transfer.id] = transfer
  local child = assert(io.popen(("exec %s lua spec/stress/crash/coordinator.lua '%s' %d %s < '%s'"):format(
    INTERPRETER, self.bank.rules, step, banks.order(transfer.id, accounts, self.random(100)), self.fifo)))
  local steps, stopped, down = {}, false, nil
  for line in child:lines() do
    local word, rest = line:match "^(%S+) (.*)$"
    if word == "step" then steps[#steps + 1] = rest end
    if word == "outcome" then transfer.outcome = rest end
    if word == "stopped" then stopped, down = true, self:inflict(fault, tonumber(rest)) end
  end
  child:close()
  if down then
    self:recover()
    self.bank:restart(down)
  end
  assert(stopped or step == 0, story .. ": the step was never reached")
  assert(transfer.outcome or fault == "kill", story .. ": the engine gave no answer")
  assert(transfer.outcome == "ok" or fault and fault ~= "pause", story .. ": it failed, though nothing broke")
  self:recover_until_empty("pg_prepared_xacts")
  return steps, transfer.outcome
end

-- Every fault at every step of every route, shuffled.
function Run:trials(decisive)
  local trials = {}
  for _, accounts in ipairs(banks.ROUTES) do
    self:transfer(accounts, 0, nil, "making the decision table")
    for step, name in ipairs((self:transfer(accounts, 0, nil, "listing the steps"))) do
      for _, fault in ipairs((not decisive or name:find "PREPARE" or name:find "COMMIT") and FAULTS or {}) do
        local story = ("%s at step %d, %s, accounts %s"):format(fault, step, name, table.concat(accounts, " "))
        table.insert(trials, self.random(#trials + 1), { accounts, step, fault, story })
      end
    end
  end
  return trials
end

function Run:play(options)
  local bank, tally = self.bank, self.tally
  local trials = self:trials(options.decisive)
  local flag = process.write_file(bank.folder .. "/running", "")
  local bystander = process.start {
    INTERPRETER, "lua", "spec/stress/crash/bystander.lua", bank:write_rules("bystander.yaml", 250), flag,
  }
  local ok, failure = pcall(function()
    for round = 1, options.rounds do
      local _, outcome = self:transfer(unpack(trials[(round - 1) % #trials + 1]))
      outcome = outcome == nil and "killed" or outcome == "ok" and "acknowledged"
        or outcome == "08007" and "unknown" or "failed"
      tally[outcome] = tally[outcome] + 1
    end
  end)
  os.remove(flag)
  local ended = bystander()
  assert(ok, failure)
  assert(ended.status == 0, ended.stderr)
  for id, outcome in ended.stdout:gmatch "(%S+)\t(%S+)" do
    table.insert(self.transfers, { id = tonumber(id), accounts = banks.BYSTANDERS, outcome = outcome })
    tally.bystanders = tally.bystanders + 1
  end
  self:recover_until_empty("pg_prepared_xacts")
  self:recover_until_empty("moonshard.decision_v1")
  tally.trials, tally.faults = #trials, bank:audit(self.transfers)
  return tally
end

-- options.seed, options.rounds
-- options.decisive   keeps to the steps from the first PREPARE on
function campaign.run(options)
  local self = setmetatable({
    bank = banks.open(), transfers = {}, random = seeded(options.seed),
    tally = { acknowledged = 0, failed = 0, unknown = 0, killed = 0, bystanders = 0, committed = 0, rolled_back = 0 },
  }, Run)
  self.fifo = self.bank.folder .. "/orders"
  assert(process.run({ "mkfifo", self.fifo }).status == 0)
  self.orders = assert(io.open(self.fifo, "r+"))
  local ok, outcome = pcall(self.play, self, options)
  self.orders:close()
  self.bank:close()
  assert(ok, outcome)
  return outcome
end

return campaign
