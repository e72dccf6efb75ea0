-- Routes COPY FROM. Its rows go straight to the nodes' COPY only if the plan of the same INSERT does nothing but
-- place them. The route's units store nothing: they lock the nodes, and carry the checks that any write has.
local collections = require "moonshard.util.collections"
local copy_targets = require "moonshard.route.copy_targets"
local directory = require "moonshard.topology.directory"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local quote = require "moonshard.sql.quote"

local copy_from = {}

local OPENING = "EXPLAIN INSERT INTO %s DEFAULT VALUES"
local IS_TIME = collections.word_set [[date time timetz timestamp timestamptz daterange tsrange tstzrange
  datemultirange tsmultirange tstzmultirange]]
-- Each of 'now', 'today', 'tomorrow' and 'yesterday' has one of these. INSERT knows what to do about those words.
local CLOCK_LETTERS = "wWyY"

---@class moonshard.CopyRoute
---@field plan moonshard.CopyPlan
---@field is_direct boolean
---@field target? moonshard.Conditions of a sharded table that is loaded directly
---@field source string a data source that is in the transaction

local function is_users(decorator)
  return not decorator.built_in
end

local function only_places_rows(plan, insert)
  local logical = plan.table
  if insert.always_distributed or insert.physical or insert.changes_lookup_indexes or insert.advisory_locks
    or insert.sequence_effects or insert.function_source or plan.reads_clock or plan.filter or plan.restored then
    return false
  end
  if logical.kind == "single" then return insert.kind == "write" end
  return insert.kind == "insert"
    and not (insert.insert.generated or logical.hinted or logical.dynamic or directory.routes(logical))
end

-- The input cannot be read twice, so a resharding's switch must be met before the first row, on every data source.
local function opened_nodes(logical, is_direct, hint)
  if is_direct then return logical.nodes end
  if hint then return { logical.nodes[1] } end
  return collections.filter(logical.nodes, function(node) return node == logical.nodes_on[node.source][1] end)
end

---@param plan moonshard.CopyPlan
---@param node moonshard.DataNode
---@return string sql
function copy_from.node_name(plan, node)
  return quote.qualified(plan.schema, node.table)
end

---@param call moonshard.Execution
---@param plan moonshard.CopyPlan
---@param store moonshard.PlanCache
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@return moonshard.Route
function copy_from.route(call, plan, store, catalog_for)
  if not call.request.has_input then errors.refuse("COPY ... FROM STDIN needs its data: use session:copy_from") end
  local width = #(plan.restored or plan.columns)
  local row = width > 0 and ("(%s)"):format(("NULL"):rep(width, ", ")) or ""
  local probe = executions.derive(call, plan.insert_head .. row, {})
  local insert = store:plan(probe, catalog_for)
  if insert.is_point_alone then insert = store:variant(probe, catalog_for, "full") end
  local hinted = call.hint and call.hint.source
  if insert.physical and not hinted then errors.refuse("%s", insert.physical) end
  local is_direct = width > 0 and not (call.hint or collections.any(store.rules.decorators, is_users))
    and only_places_rows(plan, insert)
  local units = {}
  for i, node in ipairs(opened_nodes(plan.table, is_direct, call.hint)) do
    units[i] = { source = plan.table.implicit and hinted or node.source, nodes = { node }, has_rows = true,
      sql = OPENING:format(copy_from.node_name(plan, node)) }
  end
  local copy = { plan = plan, is_direct = is_direct, source = units[1].source,
    target = is_direct and insert.insert and insert.insert.target or nil }
  probe.copy = copy
  return { tier = units[2] and "concat" or "relay", reason = "each node takes its own rows", units = units,
    plan = is_direct and insert or plan, call = probe }
end

---Sets the target of each row of the last scan to the index of its node, or to 0 if it needs an INSERT.
---@param copy moonshard.CopyRoute
---@param rows moonshard.Splitter
function copy_from.place(copy, rows)
  local plan, targets = copy.plan, rows.targets
  local logical = plan.table
  copy_targets.set(rows, logical, copy.target and copy.target.keys, plan)
  for position, column in ipairs(logical.sources[2] and plan.options.format ~= "binary" and plan.columns or {}) do
    if IS_TIME[column.type:gsub("^_", "")] then
      local may_be_word = rows:contains(position, CLOCK_LETTERS)
      for row = 0, rows.count - 1 do
        if may_be_word[row] then targets[row] = 0 end
      end
    end
  end
end

return copy_from
