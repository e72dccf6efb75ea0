-- Routes COPY FROM. Its rows go straight to the nodes' COPY only if the plan of the same INSERT does nothing but
-- place them. The route's units store nothing: they lock the nodes, and carry the checks that any write has.
local collections = require "moonshard.util.collections"
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local nodes = require "moonshard.route.nodes"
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
  return insert.kind == "insert" and not (insert.insert.generated or logical.hinted or logical.dynamic)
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
  local probe = executions.derive(call, ("%s(%s)"):format(plan.insert_head, ("NULL"):rep(width, ", ")), {})
  local insert = store:plan(probe, catalog_for)
  if insert.is_point_alone then insert = store:variant(probe, catalog_for, "full") end
  local hinted = call.hint and call.hint.source
  if insert.physical and not hinted then errors.refuse("%s", insert.physical) end
  local is_direct = not (call.hint or collections.any(store.rules.decorators, is_users))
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

local function binary_text(bytes, column)
  if column.family == "uuid" then return (bytes:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end)) end
  return (column.family == "text" or column.family == "bpchar") and bytes or nil
end

-- Gives a function from a row of the last scan to its key, or nil where only INSERT can tell.
local function key_reader(plan, column, rows)
  local position, reader = plan.position_of[column.name], column.reader
  if not (position and column.family) or plan.options.force_null then return function() return nil end end
  if column.family == "integer" then
    local values, is_integer = rows:integers(position)
    return function(row) return is_integer[row] and reader.integer(values[row]) or nil end
  end
  local is_binary = plan.options.format == "binary"
  return function(row)
    local text = rows:field(row, position)
    if text and is_binary then text = binary_text(text, column) end
    local key = text and reader.text(text)
    return key and canonical.fits(key, column.type, column.typmod) and key or nil
  end
end

-- Gives a function from a row to the name that a strategy chooses. If that fails, INSERT will report why.
local function chooser(copy, strategy, rows)
  local readers, types = {}, {}
  for i, name in ipairs(strategy.columns) do
    local column = copy.target.keys[name]
    readers[i], types[i] = key_reader(copy.plan, column, rows), column.type
  end
  local read, type_name = readers[1], types[1]
  if not readers[2] then
    local period = canonical.family(type_name) == "integer" and strategy.period
    return function(row)
      local key = read(row)
      if period and type(key) == "number" and key >= 0 then return strategy.by_residue[key % period] end
      return key and strategy.attempt(key, type_name)
    end
  end
  local keys = {}
  return function(row)
    for i = 1, #readers do
      keys[i] = readers[i](row)
      if not keys[i] then return nil end
    end
    local ok, name = errors.try(strategy.exact, keys, types)
    return ok and name
  end
end

local function node_at(logical, source, name)
  if source and name then return logical.node_at[source][name] end
  local found = nodes.at(logical, source, name)
  return not found[2] and found[1]
end

---Sets the target of each row of the last scan to the index of its node, or to 0 if it needs an INSERT.
---@param copy moonshard.CopyRoute
---@param rows moonshard.Splitter
function copy_from.place(copy, rows)
  local plan, targets = copy.plan, rows.targets
  local logical = plan.table
  local source_of = copy.target and logical.database and chooser(copy, logical.database, rows)
  local name_of = copy.target and logical.table and chooser(copy, logical.table, rows)
  for row = 0, rows.count - 1 do
    local source, name = source_of and source_of(row), name_of and name_of(row)
    local node = (source or not source_of) and (name or not name_of) and node_at(logical, source, name)
    targets[row] = node and node.index or 0
  end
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
