-- Accounts on three data sources, on two servers that can be crashed. Each account lists the transfers that it saw.
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local servers = require "spec.stress.servers"

local bank = {}

local ACCOUNTS, OPENING_BALANCE = 6, 1000

-- Account n is on ds_(n % 3), and ds_1 has the second server to itself, so that each server gets to decide.
-- A transaction block of points commits in fewer steps, whose order depends on which source writes first.
bank.ROUTES = { { 0, 1 }, { 1, 2 }, { 0, 1, 2 }, { 0, 1, as_points = true }, { 1, 0, as_points = true } }
bank.BYSTANDERS = { 3, 4 }

local RULES = [[
dataSources:
  ds_0: {url: "%s"}
  ds_1: {url: "%s"}
  ds_2: {url: "%s"}
transaction: {recoveryIntervalMilliseconds: %d}
rules:
- !SHARDING
  tables:
    account:
      actualDataNodes: ds_${0..2}.account
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: INLINE, props: {algorithm-expression: "ds_${id %% 3}"}}
]]

-- The first account pays each of the others.
function bank.transfer(id, accounts, amount)
  return ("UPDATE account SET seen = seen || (%d), balance = balance + CASE id WHEN %d THEN %d ELSE %d END "
    .. "WHERE id IN (%s)"):format(id, accounts[1], -amount * (#accounts - 1), amount, table.concat(accounts, ", "))
end

-- The arguments of coordinator.lua that say what it is to run.
function bank.order(id, accounts, amount)
  if accounts.as_points then return ("%d %d %d %d"):format(id, amount, accounts[1], accounts[2]) end
  return "'" .. bank.transfer(id, accounts, amount) .. "'"
end

local Bank = {}
Bank.__index = Bank

function bank.open()
  local self = setmetatable({ folder = process.make_folder() }, Bank)
  -- A crash then loses whatever the engine did not insist on flushing.
  self.servers, self.urls = servers.start { synchronous_commit = "off", wal_writer_delay = "10s" }
  self.rules = self:write_rules("rules.yaml", 0)
  self.engine = assert(moonshard.load(self.rules))
  assert(self.engine:query("CREATE TABLE account (id int PRIMARY KEY, balance int NOT NULL, seen int[] NOT NULL)"))
  local rows = {}
  for id = 0, ACCOUNTS - 1 do rows[#rows + 1] = ("(%d, %d, '{}')"):format(id, OPENING_BALANCE) end
  assert(self.engine:query("INSERT INTO account (id, balance, seen) VALUES " .. table.concat(rows, ", ")))
  return self
end

function Bank:write_rules(name, recovery_interval)
  return process.write_file(self.folder .. "/" .. name,
    RULES:format(self.urls[1], self.urls[2], self.urls[3], recovery_interval))
end

local function control(server, arguments)
  local outcome = postgres.control(server, arguments)()
  assert(outcome.status == 0, outcome.stderr)
end

function Bank:crash(server)
  control(self.servers[server], "-m immediate stop")
end

function Bank:restart(server)
  control(self.servers[server], "-l log start")
end

-- Returns what is wrong. A transfer is { id, accounts, outcome }: "ok", a SQLSTATE, or nil if it never answered.
function Bank:audit(transfers)
  local faults, total, seen = {}, 0, {}
  for _, row in ipairs(assert(self.engine:query("SELECT balance, seen::text FROM account"))) do
    total = total + row.balance
    for id in row.seen:gmatch "%-?%d+" do seen[tonumber(id)] = (seen[tonumber(id)] or 0) + 1 end
  end
  if total ~= ACCOUNTS * OPENING_BALANCE then faults[1] = "the total is " .. total end
  for _, transfer in ipairs(transfers) do
    local count, whole, outcome = seen[transfer.id] or 0, #transfer.accounts, transfer.outcome
    local is_open = outcome == nil or outcome == "08007"
    if not (count == whole and (is_open or outcome == "ok") or count == 0 and outcome ~= "ok") then
      faults[#faults + 1] = ("transfer %d (%s) answered %s, and reached %d of %d accounts"):format(
        transfer.id, transfer.story or "a bystander's", tostring(outcome), count, whole)
    end
  end
  return faults
end

function Bank:close()
  self.engine:close()
  for _, server in ipairs(self.servers) do server:stop() end
  process.remove_folder(self.folder)
end

return bank
