-- The long soak: `make soak`, with SECONDS for its length.
local campaign = require "spec.stress.soak.campaign"

local function listed(counts)
  local parts = {}
  for name, count in pairs(counts) do parts[#parts + 1] = count .. " " .. name end
  table.sort(parts)
  return parts[1] and table.concat(parts, ", ") or "none"
end

local seconds = assert(tonumber(arg[1]), "give the number of seconds")
local tally = campaign.run { disturbed_seconds = math.ceil(seconds / 2), steady_seconds = math.ceil(seconds / 4) }
print("served: " .. listed(tally.served))
print("failed: " .. listed(tally.failed))
print(("%d aborted clients, %d reloads, 1 shard restart"):format(tally.aborted, tally.reloads))
print(("steady state: at most %d connections to a shard; growth of a worker: Lua heap %d kB, resident %d kB"):format(
  tally.connections, tally.heap_growth, tally.resident_growth))
print(tally.faults[1] and table.concat(tally.faults, "\n") or "no faults")
os.exit(not tally.faults[1])
