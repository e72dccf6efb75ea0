-- Finds, before a tree of operators runs, where it will read.
local targets = require "moonshard.route.targets"

local read_set = {}

---@class moonshard.ReadSet
---@field sources { source: string, nodes: table<moonshard.DataNode, true> }[]
---@field count integer how many statements read tables, at most
---@field only_skips? boolean it fetches rows, and all of them with SKIP LOCKED
---@field in_place boolean SQL over spooled rows may also read tables of the server that runs it

-- Sharded tables are always fetched. The others, and whatever a stored function reads, stay on their server.
---@param plan moonshard.Plan
---@return boolean
function read_set.reads_in_place(plan)
  for _, use in ipairs(plan.uses or {}) do
    if use.table.kind == "broadcast" or use.table.kind == "single" then return true end
  end
  return plan.stored_code ~= nil and plan.stored_code[1] ~= nil
end

local function add_source(set, source)
  for _, entry in ipairs(set.sources) do
    if entry.source == source then return entry end
  end
  table.insert(set.sources, { source = source, nodes = {} })
  return set.sources[#set.sources]
end

local function add_place(set, place)
  local nodes = add_source(set, place.source).nodes
  for i = 1, table.maxn(place) do
    if place[i] then nodes[place[i]] = true end
  end
  set.count = set.count + 1
end

local function visit(set, call, distributed, operator, seen)
  if seen[operator] then return end
  seen[operator] = true
  for _, input in ipairs(operator.inputs) do visit(set, call, distributed, input, seen) end
  for _, each in ipairs(operator.alternatives or {}) do visit(set, call, distributed, each.root, seen) end
  for _, scatter in ipairs(operator.scatters or {}) do
    for _, place in ipairs(targets.scattered(call, scatter)) do add_place(set, place) end
  end
  if operator.kind == "modify" and (distributed.joins_in_place or operator.targets) then
    for _, place in ipairs(targets.scattered(call, operator.scatter)) do add_place(set, place) end
  end
  if operator.kind == "broadcast" and distributed.finds_rows then set.count = set.count + 1 end
  if operator.scatters then set.only_skips = set.only_skips ~= false and operator.skips == true end
  if not set.in_place then return end
  if operator.kind == "insert_select" then
    add_place(set, { source = operator.target.table.sources[1] })
  elseif operator.kind == "finish" then
    -- With no source of its own, it runs where its first input did.
    local source = operator.source or distributed.function_source
      or not operator.inputs[1] and call.session.generation.rules.default_source
    if source then add_source(set, source) end
    set.count = set.count + 1
  end
end

---@param call moonshard.Execution
---@param distributed moonshard.DistributedPlan
---@param plan moonshard.Plan that of the whole statement
---@return moonshard.ReadSet
function read_set.of(call, distributed, plan)
  local set = { sources = {}, count = 0, in_place = read_set.reads_in_place(plan) }
  visit(set, call, distributed, distributed.operator, {})
  return set
end

return read_set
