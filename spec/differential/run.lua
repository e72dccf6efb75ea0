-- Compares the engine with PostgreSQL on random statements: build/moonshard lua spec/differential/run.lua --help
local argparse = require "argparse"

local parser = argparse("run.lua", "Compares the engine with one PostgreSQL on random SELECTs or writes.")
parser:flag("--writes", "Run sequences of writes.")
parser:flag("--joins", "Run joins over tables of very unequal sizes.")
parser:option("--count", "How many statements to run.", "20000", tonumber)
parser:option("--seed", "Chooses the statements.", "1", tonumber)
parser:option("--first", "The number of the first shape or sequence, to repeat a failure.", "1", tonumber)
parser:option("--shrink", "How many failing statements to shrink.", "30", tonumber)
local options = parser:parse(arg)

function options.on_fault(text)
  io.write(text, "\n\n")
  io.flush()
end

local campaign = options.writes and require("spec.differential.writes.campaign").new()
  or require("spec.differential.campaign").new(options.joins)
local totals = campaign:run(options)
campaign:close()

for _, counts in ipairs { totals.outcomes, totals.features } do
  local names = {}
  for name in pairs(counts) do names[#names + 1] = name end
  table.sort(names)
  for _, name in ipairs(names) do print(("%-32s %6d"):format(name, counts[name])) end
  print()
end
local ran = options.writes and totals.writes .. " writes"
  or ("%d queries, %d with rows"):format(totals.queries, totals.with_rows)
print(("seed %d: %s, %d faults"):format(options.seed, ran, totals.faults))
os.exit(totals.faults == 0 and 0 or 1, true)
