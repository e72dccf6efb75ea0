-- Runs the spec files under the given paths in several processes, and adds up their counts.
-- Specs spend much of their time waiting for servers and timeouts, so this takes under half as long as one process.
local process = require "spec.support.process"

local PROCESSES = 3
-- Each batch starts a PostgreSQL of its own. More batches than processes even out the slow files.
local BATCHES, LEAST_FILES_IN_BATCH = 12, 3
local RUN_BATCH = 'xargs -a "$1" -d "\\n" build/moonshard lua spec/support/run.lua > "$1.out" 2>&1; echo $? > "$1.exit"'

local function spec_files(paths)
  local found = process.run { "sh", "-c", 'find "$@" -name "*_spec.lua" | sort', "sh", unpack(paths) }
  assert(found.stderr == "" and found.stdout ~= "", found.stderr .. "no spec was run")
  local files = {}
  for file in found.stdout:gmatch("[^\n]+") do files[#files + 1] = file end
  return files
end

local function write_batches(files, folder)
  local count, batches = math.min(BATCHES, math.ceil(#files / LEAST_FILES_IN_BATCH)), {}
  for batch = 1, count do
    local own = {}
    for i = batch, #files, count do own[#own + 1] = files[i] end
    batches[batch] = process.write_file(("%s/%d"):format(folder, batch), table.concat(own, "\n"))
  end
  return batches
end

local folder = process.make_folder()
local batches = write_batches(spec_files { ... }, folder)
process.run({ "xargs", "-d", "\n", "-n", 1, "-P", PROCESSES, "sh", "-c", RUN_BATCH, "sh" }, table.concat(batches, "\n"))

-- Batches that failed are shown last, where a log that keeps only its end still has them.
local passed, failed, failures = 0, 0, {}
for _, batch in ipairs(batches) do
  local output = process.read_file(batch .. ".out")
  local report, own_passed, own_failed = output:match("^(.*\n)(%d+) passed, (%d+) failed\n$")
  -- A process that crashes reports no failure of its own.
  local least_failed = process.read_file(batch .. ".exit") == "0\n" and report and 0 or 1
  report = report or ("%sNo result from:\n%s\n"):format(output, process.read_file(batch))
  if least_failed == 0 then io.write(report) else failures[#failures + 1] = report end
  passed, failed = passed + (own_passed or 0), failed + math.max(least_failed, tonumber(own_failed) or 0)
end
process.remove_folder(folder)
io.write(table.concat(failures))
print(("%d passed, %d failed"):format(passed, failed))
os.exit(failed == 0 and 0 or 1)
