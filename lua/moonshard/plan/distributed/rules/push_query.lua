-- Has the shards run a whole query, when no group or window draws on two of them.
-- DISTINCT, ORDER BY and LIMIT are applied again to their rows.
--
--   before:     SELECT status FROM t_order ORDER BY order_id LIMIT 10 OFFSET 20
--   each node:  SELECT status, order_id AS moonshard_1 FROM t_order_0 ORDER BY order_id LIMIT 30
--   then:       merge on moonshard_1, drop that column, skip 20 rows and give 10
local clone = require "table.clone"
local colocation = require "moonshard.plan.analysis.colocation"
local columns = require "moonshard.sql.columns"
local equality = require "moonshard.sql.equality"
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local query_properties = require "moonshard.sql.query_properties"
local tree = require "moonshard.sql.tree"

local push_query = { matches = { sharded = true } }

local NATIVE = {}
for name in ("int2 int4 int8 oid numeric float4 float8 bool uuid date timestamp timestamptz time"):gmatch("%S+") do
  NATIVE[name] = true
end
local BYTE_ORDER = { C = true, POSIX = true }

local function position_of(statement, query, node)
  local output = query_properties.output_of(statement, query, node)
  for i, candidate in ipairs(query.open and {} or query.outputs) do
    local from = node.column and candidate.from
    local is_column = from and equality.unjoined(from) == equality.unjoined(node.column)
    local is_same = not output and candidate.expression and equality.same(statement, candidate.expression, node)
    if candidate == output or (not output and is_column) or is_same then return i, candidate end
  end
  return nil, output
end

local function note_comparison(key, node, column)
  local collation = node and node.tag == "CollateClause" and tree.builtin_name(node.collname)
  column = collation and columns.of(node.arg) or column and columns.base(column)
  local definition = column and column.definition
  if not definition then
    -- With no catalog, a sharding column is taken for a number.
    key.native = column and column.stored ~= nil
    return
  end
  collation = collation or (definition.collation or ""):match('"?(%w+)"?$')
  key.bytewise = BYTE_ORDER[collation] and columns.is_text(definition.type)
  key.native = key.bytewise or NATIVE[definition.type]
end

-- A key of a UNION ALL can be compared in C if it can be in every arm.
local function note_arms(key, arms)
  key.native, key.bytewise = true, true
  for _, arm in ipairs(arms) do
    local output, own = not arm.open and arm.outputs[key.output], {}
    if output then note_comparison(own, output.expression, output.from) end
    key.native, key.bytewise = key.native and own.native, key.bytewise and own.bytewise
  end
end

-- Finds a key among the selected columns, or adds it to the hidden ones.
local function locate(statement, query, node, hidden)
  local position, output = position_of(statement, query, node)
  local expression = output and output.expression or node
  if node.tag == "A_Const" and not position then return nil end
  if output and not inputs.can_carry_column(output) or not inputs.can_carry(expression) then return nil end
  local key = { output = position, suffix = "" }
  if not position then
    if output and not output.expression then return nil end
    hidden[#hidden + 1] = expression
    key.hidden = #hidden
  end
  for i = 1, position and 0 or #hidden - 1 do
    if equality.same(statement, hidden[i], expression) then
      key.hidden, hidden[#hidden] = i, nil
      break
    end
  end
  note_comparison(key, expression, output and output.from or node.column)
  return key
end

local function note_direction(statement, key, sort)
  key.descending = sort.sortby_dir == "SORTBY_DESC"
  key.suffix = key.descending and " DESC" or ""
  key.nulls_first = key.descending
  if sort.useOp then
    local first = statement.token_at[sort.location]
    local last = statement:word(first) == "operator" and statement.partner[first + 1] or first
    key.suffix, key.native = " USING ", false
    for i = first, last do
      key.suffix = key.suffix .. statement:token_text(i)
    end
  end
  if sort.sortby_nulls ~= "SORTBY_NULLS_DEFAULT" then
    key.nulls_first = sort.sortby_nulls == "SORTBY_NULLS_FIRST"
    key.suffix = key.suffix .. (key.nulls_first and " NULLS FIRST" or " NULLS LAST")
  end
end

local function place_of(key)
  return key.output or -key.hidden
end

-- DISTINCT ON must match the first keys of ORDER BY. PostgreSQL can match spellings that we take for different keys,
-- and then our own Sort would fail.
local function sorts_by_distinct_first(merge)
  local unsorted = {}
  for _, key in ipairs(merge.distinct) do unsorted[place_of(key)] = true end
  local is_distinct = clone(unsorted)
  for _, key in ipairs(merge.order) do
    if not is_distinct[place_of(key)] then return next(unsorted) == nil end
    unsorted[place_of(key)] = nil
  end
  return true
end

local function find_keys(statement, query, merge, hidden)
  for i, sort in ipairs(query.node.sortClause or {}) do
    merge.order[i] = locate(statement, query, sort.node, hidden)
    if not merge.order[i] then return false end
    note_direction(statement, merge.order[i], sort)
  end
  if query_properties.has_distinct_on(query) then
    for i, node in ipairs(merge.distinct and query.node.distinctClause or {}) do
      merge.distinct[i] = locate(statement, query, node, hidden)
      if not merge.distinct[i] then return false end
    end
    return not merge.distinct or sorts_by_distinct_first(merge)
  end
  -- Under DISTINCT, one more column would change the rows.
  return not query.node.distinctClause or (not hidden[1] and inputs.can_carry_outputs(query))
end

local function has_bad_ordinal(statement, query)
  for _, key in ipairs(query.node.groupClause or {}) do
    if key.tag == "A_Const" and not query_properties.output_of(statement, query, key) then return true end
  end
  return false
end

local function returns_set(node)
  return node.routine and node.routine.returns_set
end

-- Unless they are sorted on, PostgreSQL expands sets after ORDER BY and DISTINCT ON. Sorting a shard's expanded rows
-- again would shuffle each set, or keep only one row of it.
local function expands_sets_last(statement, query)
  local node = query.node
  if not query.properties.returns_sets or (node.distinctClause and not query_properties.has_distinct_on(query)) then
    return false
  end
  if node.distinctClause then return true end
  for _, sort in ipairs(node.sortClause or {}) do
    local output = query_properties.output_of(statement, query, sort.node)
    if tree.find(output and output.expression or sort.node, returns_set) then return false end
  end
  return true
end

local function choose_tier(merge)
  if merge.distinct then return "finish", "DISTINCT must compare the rows of all nodes" end
  if not merge.order[1] then return "concat", "each node's rows are complete by themselves" end
  if merge.query.node.limitOption == "LIMIT_OPTION_WITH_TIES" then
    return "finish", "WITH TIES must compare the rows of all nodes"
  end
  for _, key in ipairs(merge.order) do
    if not key.native then return "finish", "only PostgreSQL knows how a sort key is ordered" end
  end
  return "ordered", "each node sorts its rows, and the engine can compare the keys"
end

-- Whether each group and window lies on one node, and whether each set of rows that DISTINCT compares does too.
local function locality(statement, query, branches)
  if branches[2] then
    return not (query.properties.grouped or query.properties.windows[1]), not query.node.distinctClause
  end
  local distribution = branches[1].distribution
  local is_local = colocation.groups_are_local(statement, query, distribution)
    and colocation.windows_are_local(query, distribution)
  return is_local, is_local and colocation.is_local(statement, query, distribution)
end

---@param context moonshard.Context
---@param node moonshard.LogicalSharded
---@return moonshard.LogicalMerge?
function push_query.apply(context, node)
  local statement, query, hidden = context.statement, node.query, {}
  local is_local, is_distinct_local = locality(statement, query, node.branches)
  if not is_local then return nil end
  local merge = { kind = "merge", query = query, branches = node.branches, order = {}, hidden = hidden }
  merge.distinct = not is_distinct_local and {} or nil
  if not find_keys(statement, query, merge, hidden) then return nil end
  if hidden[1] or query_properties.is_limited(query) then
    local found = layout.clauses(statement, query)
    if found.scattered or (hidden[1] and (query.arms or not found.select or has_bad_ordinal(statement, query))) then
      return nil
    end
  end
  for _, key in ipairs(query.arms and merge.order or {}) do
    -- ORDER BY ... USING names an operator that C does not have.
    if not key.suffix:find("USING") then note_arms(key, node.arms) end
  end
  merge.tier, merge.reason = choose_tier(merge)
  merge.has_runs = expands_sets_last(statement, query) or nil
  if merge.tier == "finish" and merge.has_runs then return nil end
  return merge
end

return push_query
