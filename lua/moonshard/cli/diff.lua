-- `moonshard diff`: shows which keys a change of rules would move.
local addresses = require "moonshard.config.addresses"
local key_options = require "moonshard.cli.key_options"
local terminal = require "moonshard.cli.terminal"

local command = { name = "diff" }

local MOST_FLOWS = 16

---@param parser table
function command.declare(parser)
  parser:summary("Show which keys a change of rules would move.")
  parser:description("Shows, for each table, the share of keys that would move, and from where to where.\n"
    .. "It exits with 1 if any would. Opens no connection.")
  parser:epilog [[
Examples:
   moonshard diff rules.yaml rules.new.yaml
   moonshard diff rules.yaml rules.new.yaml --table invoice --keys tenants.txt]]
  parser:argument("old", "The rules in force. Alone: new rules, to compare with their `previous` ones.")
  parser:argument("new", "The proposed rules."):args("?")
  parser:option("--table", "Compare only this table.")
  parser:mutex(
    key_options.count(parser),
    parser:option("--keys", "Read a key of --table from each line; - is standard input."):argname("<file>"))
end

---@param options { keys: string?, table: string? }
---@return string? fault
function command.misuse(options)
  return options.keys and not options.table and "--keys needs --table" or nil
end

local function show(name, verdict)
  print(terminal.paint(verdict.moves and "red" or "bold", terminal.safe(name)) .. ": " .. terminal.safe(verdict.text))
  local flows, rows = verdict.flows or {}, {}
  for i = 1, math.min(#flows, MOST_FLOWS) do
    local flow = flows[i]
    rows[i] = { "", terminal.safe(flow.from), "->", terminal.safe(flow.to), ("%.1f%%"):format(100 * flow.share) }
  end
  for _, line in ipairs(terminal.columns(rows, { [5] = true })) do print(line) end
  if flows[MOST_FLOWS + 1] then print(("  and %d smaller moves"):format(#flows - MOST_FLOWS)) end
end

-- A table that has no rule still has a place, so a rule that comes or goes may strand its rows.
local function compare(old, new, logical, options)
  local wording = require "moonshard.admin.wording"
  local before, after = old.rules:table(logical.schema, logical.name), new.rules:table(logical.schema, logical.name)
  if before.implicit and not after.implicit then
    local text, nodes = "added, %s on %s; any rows that it has today are in %s", terminal.count(#after.nodes, "node")
    return { text = text:format(wording.kind(after), nodes, wording.node(before.nodes[1])) }
  end
  local sides = { { engine = old, table = before }, { engine = new, table = after } }
  local verdict = require("moonshard.admin.moves").of(sides[1], sides[2], options)
  if after.implicit then verdict.text = "removed; " .. verdict.text end
  return verdict
end

local function tables_of(old, new, only)
  local wording, list, seen = require "moonshard.admin.wording", {}, {}
  for _, engine in ipairs { old, new } do
    for _, logical in ipairs(engine.rules.tables) do
      if not seen[wording.table(logical)] then list[#list + 1], seen[wording.table(logical)] = logical, true end
    end
  end
  if not only then return list end
  return { require("moonshard.admin.locator").table_named(list, old.rules.path, only) }
end

local function address(source)
  return ("%s/%s"):format(addresses.text(source), source.database)
end

---@param options { old: string, new: string?, table: string?, count: integer?, keys: string? }
---@return boolean? ok
---@return string? message
function command.run(options)
  local moonshard, wording = require "moonshard", require "moonshard.admin.wording"
  local new, new_problem = moonshard.load(options.new or options.old)
  local old_path = options.new and options.old or new and new.rules.previous and new.rules.previous.path
  if not old_path then return nil, new_problem or options.old .. " has no `previous`: give two rules files" end
  local old, old_problem = moonshard.load(old_path)
  if not (old and new) then return nil, old_problem or new_problem end
  local moving, keys = 0, options.keys and key_options.read(options.keys)
  for _, logical in ipairs(tables_of(old, new, options.table)) do
    local verdict = compare(old, new, logical, { count = options.count, keys = keys })
    show(wording.table(logical), verdict)
    moving = moving + (verdict.moves and 1 or 0)
  end
  if old.rules.default_source ~= new.rules.default_source and not options.table then
    moving = moving + 1
    local text = ("their data source changes: %s -> %s"):format(old.rules.default_source, new.rules.default_source)
    show("tables in no rule", { moves = true, text = text })
  end
  for _, source in ipairs(old.rules.sources) do
    local proposed = new.rules.source_named[source.name]
    if proposed and not addresses.overlap(proposed, source) then
      terminal.say(("warning: %s was %s and is now %s; its rows are taken to be there"):format(source.name,
        address(source), address(proposed)))
    end
  end
  if moving > 0 then return nil, ("rows of %s would move"):format(terminal.count(moving, "table")) end
  return true
end

return command
