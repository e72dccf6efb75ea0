-- Partitioned tables. As in DDL, one that is single or broadcast keeps its partitions, which have the same rule, and
-- each is copied as a table of its own. A sharded table can have none, so their rows are merged into its nodes.
local collections = require "moonshard.util.collections"

local partitions = {}

local IS_ATTACHED = "SELECT relispartition FROM pg_catalog.pg_class WHERE oid = $1::pg_catalog.regclass"

---@param move moonshard.ReshardMove
---@return moonshard.ReshardMove root the partitioned table at the top, or itself
local function root_of(move)
  return move.partition_of and root_of(move.partition_of) or move
end

---Has each table that is to be sharded take over the rows of its partitions, which then have no successors.
---@param moves moonshard.ReshardMove[] with their origins
function partitions.merge(moves)
  for _, move in ipairs(moves) do
    local root = root_of(move)
    if root ~= move and root.is_read and root.new.kind == "sharded" then
      collections.add_all(root.origins, move.origins)
      move.merged_into, move.origins, move.new_holder = root, {}, move.old_holder
      for _, place in ipairs(move.places) do place.is_new, place.is_staged = false, false end
    end
  end
end

-- What happens to each of its nodes, as one comparable value.
local function course(move)
  local steps = {}
  for _, rule in ipairs { move.old, move.new } do
    steps[#steps + 1] = rule.kind
    for _, node in ipairs(rule.kind ~= "sharded" and rule.nodes or {}) do
      collections.add(steps, node.source, tostring(move.place_of[node].is_staged))
    end
  end
  return table.concat(steps, "\0")
end

---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param refuse fun(format: string, ...: any)
function partitions.check(job, move, refuse)
  local whole, root = move.is_read and move.partition_of, move.merged_into
  if root then
    if move.new.implicit and not job.rules:encrypted_columns(move.schema, move.name) then return end
    refuse("its rows go to the nodes of %s, which can have no partitions: take it out of the new rules", root.name)
  elseif whole and course(whole) ~= course(move) then
    refuse("it is a partition of %s, and so must have the same rule in each file", whole.name)
  end
end

-- While a default partition is attached, each further one would have it scanned.
local function default_last(moves)
  local function is_default(move) return move.definition.partition_of.bound == "DEFAULT" end
  return collections.add_all(collections.filter(moves, function(move) return not is_default(move) end),
    collections.filter(moves, is_default))
end

---Joins the staged partitions to their staged tables. That reads them, so it is done before the switch.
---@param job moonshard.ReshardJob
---@param on moonshard.ReshardConnection
function partitions.attach(job, on)
  for _, move in ipairs(default_last(collections.filter(job.moves, function(each) return each.partition_of end))) do
    local whole = assert(move.partition_of)
    local node = not move.merged_into and (move.new.nodes_on[on.name] or {})[1]
    local place = node and move.place_of[node]
    if place and place.is_staged and on:value(IS_ATTACHED, place.staged_sql) == "f" then
      local staged, bound = whole.place_of[whole.new.nodes_on[on.name][1]], move.definition.partition_of.bound
      on:run { ("ALTER TABLE %s ATTACH PARTITION %s %s"):format(staged.staged_sql, place.staged_sql, bound) }
    end
  end
end

return partitions
