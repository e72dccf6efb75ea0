-- Compares one table under two sets of rules: which of its rows would have to move.
local locator = require "moonshard.admin.locator"
local sample = require "moonshard.admin.sample"
local value = require "moonshard.util.value"
local wording = require "moonshard.admin.wording"

local moves = {}

---@class moonshard.Verdict
---@field moves? boolean
---@field text string
---@field flows? { from: string, to: string, share: number }[] the largest first

---@alias moonshard.Side { engine: moonshard.Engine, table: moonshard.Table }

local function node_set(logical)
  local names = wording.nodes(logical.nodes)
  table.sort(names)
  return table.concat(names, "\0")
end

local function signature(logical)
  local parts = { node_set(logical) }
  for _, level in ipairs { "database", "table" } do
    local strategy = logical[level]
    parts[#parts + 1] = strategy and strategy.signature .. table.concat(strategy.columns, "\0") or ""
  end
  return table.concat(parts, "\1")
end

local function largest_first(a, b)
  if a.share ~= b.share then return a.share > b.share end
  return a.from .. "\0" .. a.to < b.from .. "\0" .. b.to
end

-- A key that had no node has no row, so it cannot move.
local function tally(before, after, rows, method)
  local flows, flow_named, placed, moved, example = {}, {}, 0, 0, nil
  for _, row in ipairs(rows) do
    local old = before[method](before, row)
    local new = old and after:try(row)
    local from, to = old and wording.node(old), new and wording.node(new) or "no node"
    placed = placed + (old and 1 or 0)
    if old and from ~= to then
      local name = from .. "\0" .. to
      if not flow_named[name] then
        flow_named[name] = { from = from, to = to, share = 0 }
        flows[#flows + 1] = flow_named[name]
      end
      flow_named[name].share, moved = flow_named[name].share + 1, moved + 1
      example = example or { row = row, from = from, to = to }
    end
  end
  for _, flow in ipairs(flows) do flow.share = flow.share / placed end
  table.sort(flows, largest_first)
  return { flows = flows, placed = placed, moved = moved, example = example }
end

local function example_text(before, example)
  local parts = {}
  for i, column in ipairs(before.columns) do
    parts[i] = column.name .. " = " .. value.text(example.row[column.name])
  end
  return ("rare keys would move, such as %s (%s -> %s)"):format(table.concat(parts, ", "), example.from, example.to)
end

local function by_keys(old, new, options)
  local both = { locator.new(old.engine, old.table), locator.new(new.engine, new.table) }
  local count = options.count or sample.size(old.table)
  local rows = options.keys and sample.read(options.keys, both) or sample.typical(both, count)
  local found = tally(both[1], both[2], rows, options.keys and "node" or "try")
  local kind = options.keys and "given" or "sample"
  local keys = ("%d %s %s"):format(found.placed, kind, found.placed == 1 and "key" or "keys")
  if found.moved > 0 then
    local text = ("%.1f%% of %s would move"):format(100 * found.moved / found.placed, keys)
    return { moves = true, text = text, flows = found.flows }
  end
  local rare = not options.keys and tally(both[1], both[2], sample.unusual(both, count), "try")
  if rare and rare.example then return { moves = true, text = example_text(both[1], rare.example) } end
  if found.placed > 0 then return { text = ("none of %s would move"):format(keys) } end
  local is_same = signature(old.table) == signature(new.table)
  local text = "the rule %s, and no key that was tried has a node; give your own with --keys"
  return { moves = not is_same, text = text:format(is_same and "reads the same" or "differs") }
end

local function link_text(link)
  return ("%s.%s through %s"):format(wording.table(link.parent), link.parent_key, link.join_key)
end

local function changes_source(verdict)
  for _, flow in ipairs(verdict.flows or {}) do
    if flow.from:match "^[^.]*" ~= flow.to:match "^[^.]*" then return true end
  end
  return verdict.moves and not verdict.flows
end

local function child(old, new, options)
  local before, after = link_text(old.table.parent_link), link_text(new.table.parent_link)
  if before ~= after then return { moves = true, text = ("followed %s, now follows %s"):format(before, after) } end
  local parent = moves.of({ engine = old.engine, table = old.table.parent_link.parent },
    { engine = new.engine, table = new.table.parent_link.parent }, { count = options.count })
  local moved, name = changes_source(parent), wording.table(old.table.parent_link.parent)
  local text = moved and "moves with the rows of %s that change data source" or "stays, with its parents in %s"
  return { moves = moved, text = text:format(name) }
end

---@param old moonshard.Side
---@param new moonshard.Side
---@param options { count: integer?, keys: moonshard.KeyFile? }
---@return moonshard.Verdict
function moves.of(old, new, options)
  local before, after = old.table, new.table
  local places = wording.list(wording.nodes(before.nodes)) .. " -> " .. wording.list(wording.nodes(after.nodes))
  local same_nodes = node_set(before) == node_set(after)
  local stays = same_nodes and not before.nodes[2]
  if wording.kind(before) ~= wording.kind(after) then
    local text = ("was %s, now %s: %s"):format(wording.kind(before), wording.kind(after), places)
    return { moves = not stays, text = text }
  end
  if before.parent_link then return child(old, new, options) end
  local obstacle = locator.obstacle(before) or locator.obstacle(after)
  if not obstacle then return by_keys(old, new, options) end
  if stays or signature(before) == signature(after) then return { text = "unchanged" } end
  if before.kind ~= "sharded" then return { moves = true, text = "its nodes change: " .. places } end
  return { moves = true, text = ("the rule differs, and rows may move (%s)"):format(obstacle) }
end

return moves
