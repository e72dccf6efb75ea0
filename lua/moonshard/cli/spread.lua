-- `moonshard spread`: charts where a table's keys land.
local key_options = require "moonshard.cli.key_options"
local terminal = require "moonshard.cli.terminal"
local worker_ids = require "moonshard.util.worker_ids"

local command = { name = "spread" }

local BAR_WIDTH = 40

---@param parser table
function command.declare(parser)
  parser:summary("Chart where a table's keys land.")
  parser:description("Shows how many keys each node of a table gets. It fails if one of your keys, or a generated\n"
    .. "one, has no node. Opens no connection.")
  parser:epilog [[
Examples:
   moonshard spread rules.yaml t_order
   moonshard spread rules.yaml t_order --generate
   psql -At -F, -c 'SELECT user_id, order_id FROM t_order' | moonshard spread rules.yaml t_order --keys -]]
  parser:argument("rules", "The rules file.")
  parser:argument("table", "A sharded table.")
  key_options.count(parser)
  parser:mutex(
    parser:flag("--generate", "Take the generated column's keys from its key generator."),
    parser:option("--keys", "Read a key from each line; - is standard input."):argname("<file>"))
end

local function chart(logical, rows, found)
  local wording, counts, most, placed, lines = require "moonshard.admin.wording", {}, 1, 0, {}
  for _, row in ipairs(rows) do
    local node = found:node(row)
    if node then
      counts[node], placed = (counts[node] or 0) + 1, placed + 1
      most = math.max(most, counts[node])
    end
  end
  local function add(name, count, bar)
    lines[#lines + 1] = { terminal.safe(name), tostring(count), ("%.1f%%"):format(100 * count / #rows), bar }
  end
  for _, node in ipairs(logical.nodes) do
    local count = counts[node] or 0
    add(wording.node(node), count, terminal.paint("cyan", ("#"):rep(math.ceil(BAR_WIDTH * count / most))))
  end
  if placed < #rows then add("no node", #rows - placed) end
  print(table.concat(terminal.columns(lines, { [2] = true, [3] = true }), "\n"))
  if placed > 0 then print(("The fullest node has %.2f times the mean."):format(most * #logical.nodes / placed)) end
  return placed
end

---@param options { rules: string, table: string, count: integer?, generate: boolean?, keys: string? }
---@return boolean? ok
---@return string? message
function command.run(options)
  local locator, sample = require "moonshard.admin.locator", require "moonshard.admin.sample"
  local engine, problem = require("moonshard").load(options.rules)
  if not engine then return nil, problem end
  local logical = locator.table_named(engine.rules.tables, engine.rules.path, options.table)
  local obstacle = locator.obstacle(logical)
  if obstacle then return nil, ("keys do not place the rows of %s: %s"):format(logical.name, obstacle) end
  local found, names = locator.new(engine, logical), require("moonshard.topology.placement").of(logical).columns
  local rows = options.keys and sample.read(key_options.read(options.keys), { found })
    or sample.typical({ found }, options.count or sample.size(logical))
  local key = logical.key
  if options.generate then
    if not key or rows[1][key.column] == nil then return nil, logical.name .. " has no generated sharding column" end
    for _, row in ipairs(rows) do row[key.column] = worker_ids.with(worker_ids.EXAMPLES, key.generator.next) end
  end
  local noun = options.keys and "given key" or options.generate and "generated key" or "sample key"
  print(terminal.safe(("%s: %s (%s)"):format(logical.name, terminal.count(#rows, noun), table.concat(names, ", "))))
  local placed = chart(logical, rows, found)
  if placed < #rows and (options.keys or options.generate) then
    return nil, ("no node takes %s"):format(terminal.count(#rows - placed, "key"))
  end
  if placed == 0 then return nil, "no node takes a sample key; give your own with --keys" end
  return true
end

return command
