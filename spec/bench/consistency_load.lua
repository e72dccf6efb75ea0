-- One process of consistency_bench.lua. It warms up until START on the monotonic clock, and then prints how many
-- statements it finished in SECONDS, and how many of its reads were torn.
-- Usage: consistency_load.lua RULES reads|commits ACCOUNTS START SECONDS
local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"

local CLIENTS = 4
local TRANSFER = "UPDATE account SET balance = balance + CASE id WHEN $1 THEN -1 ELSE 1 END WHERE id IN ($1, $2)"

local engine = assert(moonshard.load(arg[1]))
local accounts, start = tonumber(arg[3]), tonumber(arg[4])
local stop, done, torn = start + tonumber(arg[5]), 0, 0

local loads = {}

function loads.reads()
  local total = 0
  for _, row in ipairs(assert(engine:query("SELECT id, balance FROM account"))) do total = total + row.balance end
  if total ~= 0 then torn = torn + 1 end
end

-- Neighbours are on different data sources. Each client has pairs of its own, so that none waits for a row.
function loads.commits(client)
  local payer = 2 * (CLIENTS * math.random(0, math.floor(accounts / 2 / CLIENTS) - 1) + client)
  assert(assert(engine:query(TRANSFER, payer, payer + 1)).affected_rows == 2)
end

local loop, active = cqueues.new(), CLIENTS
for client = 0, CLIENTS - 1 do
  loop:wrap(function()
    repeat
      loads[arg[2]](client)
      local now = host.now()
      if now > start and now <= stop then done = done + 1 end
    until now > stop
    active = active - 1
  end)
end
while active > 0 do assert(loop:step()) end
engine:close()
print(done, torn)
