-- Compares the engine with PostgreSQL on random queries: build/moonshard lua spec/differential/run.lua --help
local Campaign = require "spec.differential.campaign"
local argparse = require "argparse"

local parser = argparse("run.lua", "Compares the engine with one PostgreSQL on random SELECTs.")
parser:option("--count", "How many queries to run.", "20000", tonumber)
parser:option("--seed", "Chooses the queries.", "1", tonumber)
parser:option("--first", "The number of the first shape, to repeat a failure.", "1", tonumber)
parser:option("--shrink", "How many failing queries to shrink.", "30", tonumber)
local options = parser:parse(arg)

function options.on_fault(text)
  io.write(text, "\n\n")
  io.flush()
end

local campaign = Campaign.new()
local totals = campaign:run(options)
campaign:close()

local names = {}
for name in pairs(totals.outcomes) do names[#names + 1] = name end
table.sort(names)
for _, name in ipairs(names) do print(("%-12s %6d"):format(name, totals.outcomes[name])) end
print(("seed %d: %d queries, %d with rows, %d faults"):format(options.seed, totals.queries, totals.with_rows,
  totals.faults))
os.exit(totals.faults == 0 and 0 or 1, true)
