-- `moonshard reshard`: moves the rows from the previous rules to the new ones, while the service runs.
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "reshard" }

---@param parser table
function command.declare(parser)
  parser:summary("Move the rows to where new rules place them, beside live traffic.")
  parser:description("The new rules begin with `previous: OLD.yaml`, and every host must have them first.\n"
    .. "This copies, catches up, compares checksums and switches over. If it is stopped, run it again.")
  parser:epilog("Examples:\n   moonshard reshard new.yaml --dry-run\n   moonshard reshard new.yaml --max-rate 20000\n"
    .. "   moonshard reshard new.yaml --drop-old")
  parser:argument("rules", "The new rules file.")
  parser:mutex(
    parser:flag("--dry-run", "Show the rows and bytes to move, and change nothing."),
    parser:flag("--no-switch", "Copy and compare, and leave the switch to a later run."),
    parser:flag("--abandon", "Remove what a run has made, if it has not switched."),
    parser:flag("--drop-old", "Drop the old tables that switches have set aside."))
  parser:option("--max-rate", "Copy at most this many rows a second."):argname("<rows>"):convert(tonumber)
  parser:option("--pg-dump", "The pg_dump that reads types, functions and views for a new source."):argname("<path>")
end

---@param options { max_rate?: number }
---@return string? fault
function command.misuse(options)
  local rate = options.max_rate
  if rate and (rate < 1 or rate ~= rate) then return "--max-rate must be 1 or more" end
end

local function print_flows(flows)
  local amount = require("moonshard.cli.progress").amount
  local lines, rows, bytes = { { "table", "from", "to", "rows", "size" } }, 0, 0
  for i, flow in ipairs(flows) do
    lines[i + 1] = { terminal.safe(flow.table), terminal.safe(flow.from), terminal.safe(flow.to),
      ("%d"):format(flow.rows), amount(flow.bytes, "bytes") }
    rows, bytes = rows + flow.rows, bytes + flow.bytes
  end
  if flows[1] then print(table.concat(terminal.columns(lines, { [4] = true, [5] = true }), "\n")) end
  print(("%s (%s) to copy; nothing was changed"):format(terminal.count(rows, "row"), amount(bytes, "bytes")))
end

local function act(engine, options, settings)
  local reshard = require "moonshard.admin.reshard"
  if options.dry_run then return print_flows(reshard.dry_run(engine, settings)) end
  if options.drop_old then
    return print(terminal.count(reshard.drop_old(engine, settings), "old table") .. " dropped")
  end
  if options.abandon then
    reshard.abandon(engine, settings)
    return print "abandoned: the previous rules stay in force"
  end
  reshard.run(engine, settings)
  print(options.no_switch and "ready to switch: run this again without --no-switch"
    or "done: remove `previous` from the rules, and free the old tables' space with --drop-old")
end

---@param options table
---@return boolean? ok
---@return string? message
function command.run(options)
  local bar ---@type moonshard.Progress?
  local settings = { max_rate = options.max_rate, no_switch = options.no_switch, pg_dump = options.pg_dump }
  local function clear()
    if bar then bar:clear() end
  end
  function settings.say(line)
    clear()
    print(terminal.safe(line))
    io.stdout:flush()
  end
  function settings.progress(label, done, total)
    if not bar or bar.label ~= label or done < bar.done then
      bar = require("moonshard.cli.progress").new { label = label, total = total, done = done }
    end
    bar:advance(done - bar.done)
  end
  return sandbox.with_engine(options, function(engine)
    local ok, failure = require("moonshard.util.errors").try(act, engine, options, settings)
    clear()
    return ok or nil, not ok and terminal.failure(failure) or nil
  end)
end

return command
