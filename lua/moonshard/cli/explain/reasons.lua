-- Says which conditions the planner found for a table, and which targets each of them leaves.
local collections = require "moonshard.util.collections"
local keys = require "moonshard.route.keys"
local layout = require "moonshard.topology.layout"
local nodes = require "moonshard.route.nodes"
local rows = require "moonshard.route.rows"
local wording = require "moonshard.admin.wording"

local reasons = {}

local FIELD_OF = { database = "source", table = "table" }
local OPERATORS = { equal = "=", above = ">", below = "<" }
local MOST_ITEMS = 20
local PLAIN = {}

local function test_text(call, found, test)
  if not test.list then
    local operator = OPERATORS[test.op] .. ((test.op == "equal" or test.strict) and "" or "=")
    return ("%s %s %s"):format(test.key.name, operator, wording.key(keys.read(call, test.value, test.key)))
  end
  local names, items = collections.sorted_keys(test.cells), {}
  local tuple = names[2] and "(%s)" or "%s"
  for i = 1, keys.count(call, test.list) or 0 do
    local cells = {}
    for j, name in ipairs(names) do
      cells[j] = wording.key(keys.item(call, test.list, i - 1, test.cells[name], found.keys[name]))
    end
    items[i] = tuple:format(table.concat(cells, ", "))
  end
  local shown = keys.count(call, test.list) and wording.list(items) or "?"
  return ("%s IN (%s)"):format(tuple:format(table.concat(names, ", ")), shown)
end

local function group_text(call, found, group)
  return table.concat(collections.map(group, function(test) return test_text(call, found, test) end), " AND ")
end

local function tests_for(strategy, group)
  return collections.filter(group, function(test)
    return collections.any(strategy.columns, function(name)
      return test.list and test.cells[name] or test.key and test.key.name == name
    end)
  end)
end

local function is_value(key)
  return type(key) == "string" or type(key) == "number" or type(key) == "cdata"
end

-- A short list is shown item by item.
local function add_items(steps, call, found, strategy, tests)
  local test, name = tests[1], strategy.columns[1]
  local count = test and test.list and not tests[2] and not strategy.columns[2] and keys.count(call, test.list)
  if not count or count == 0 or count > MOST_ITEMS or call.hint then return false end
  for i = 0, count - 1 do
    local key, type_name = keys.item(call, test.list, i, test.cells[name], found.keys[name])
    local targets = key == nil and strategy.targets or { is_value(key) and strategy.exact(key, type_name) or nil }
    steps[#steps + 1] = { given = ("%s = %s"):format(name, wording.key(key, type_name)), targets = targets }
  end
  return true
end

-- The router itself is asked what the tests on one strategy's columns leave.
local function condition_steps(call, found, level)
  local strategy, steps, seen = found.table[level], {}, {}
  for _, group in ipairs(found.groups or { {} }) do
    local tests = tests_for(strategy, group)
    local given = tests[1] and group_text(call, found, tests)
      or call.hint and "the hints" or strategy.columns[1] and "no usable condition" or "no hint"
    if not seen[given] and not add_items(steps, call, found, strategy, tests) then
      local part = setmetatable({ groups = { tests } }, { __index = found })
      steps[#steps + 1] = { given = given, targets = layout.distinct(nodes.of(call, part), FIELD_OF[level]) }
    end
    seen[given] = true
  end
  return steps
end

local function row_step(call, insert, strategy, i)
  local parts, found, types, is_known = {}, {}, {}, true
  for j, name in ipairs(strategy.columns) do
    local column, cell = insert.target.keys[name], insert.cell_of[name]
    local made = insert.generated and insert.generated.column == name and call.row_keys and call.row_keys[i]
    if made then
      found[j], types[j] = keys.given(made, PLAIN, column)
    elseif cell then
      found[j], types[j] = keys.item(call, insert.rows, i, cell, column)
    end
    parts[j] = ("%s = %s%s"):format(name, wording.key(found[j], types[j]), made and " (generated)" or "")
    is_known = is_known and is_value(found[j])
  end
  if not strategy.columns[2] then found, types = found[1], types[1] end
  local targets = is_known and { strategy.exact(found, types) } or strategy.targets
  return { given = ("row %d: %s"):format(i + 1, table.concat(parts, ", ")), targets = targets }
end

local function row_steps(call, insert, strategy)
  local steps = {}
  for i = 1, rows.count(call, insert) do steps[i] = row_step(call, insert, strategy, i - 1) end
  return steps
end

local function note_for(logical, insert)
  if logical.implicit then return "no rule names it" end
  if logical.kind == "broadcast" then return "every node has a copy" end
  if insert and insert.from_query then return "each row is placed when the query has given it" end
  if logical.parent_link and logical.parent_link.looked_up then
    return ("each row lies with its parent in %s"):format(wording.table(logical.parent_link.parent))
  end
end

local function inserted_nodes(route, call, found)
  local list, seen = {}, {}
  for _, place in ipairs(route.call == call and route.places or {}) do
    local node = place[found.index]
    if not seen[node] then list[#list + 1], seen[node] = node, true end
  end
  return list[1] and list or found.table.nodes
end

local function describe(route, call, found, insert)
  local logical, conditions, strategies = found.table, {}, {}
  for i, group in ipairs(found.groups or {}) do conditions[i] = group_text(call, found, group) end
  for _, level in ipairs(insert and insert.from_query and {} or { "database", "table" }) do
    local strategy = logical[level]
    if strategy then
      local by_row = insert and strategy.columns[1]
      local steps = by_row and row_steps(call, insert, strategy) or condition_steps(call, found, level)
      strategies[#strategies + 1] = { level = level, rule = wording.strategy(strategy), steps = steps }
    end
  end
  return {
    name = wording.table(logical), kind = wording.kind(logical), note = note_for(logical, insert),
    conditions = conditions, strategies = strategies, node_count = #logical.nodes,
    nodes = wording.nodes(insert and inserted_nodes(route, call, found) or nodes.of(call, found)),
  }
end

---Adds an entry for each table that a statement names.
---@param tables table[]
---@param route moonshard.Route
---@param call moonshard.Execution
---@param facts table of the sharding pass
function reasons.add(tables, route, call, facts)
  for _, found in ipairs(facts.conditions or {}) do
    local insert = facts.insert and facts.insert.target == found and facts.insert or nil
    tables[#tables + 1] = describe(route, call, found, insert)
  end
end

return reasons
