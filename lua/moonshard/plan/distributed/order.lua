-- Plans a query whose rows each shard can compute, leaving DISTINCT, ORDER BY and the page to the merge.
local clone = require "table.clone"
local colocation = require "moonshard.plan.analysis.colocation"
local columns = require "moonshard.sql.columns"
local equality = require "moonshard.sql.equality"
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local limit = require "moonshard.plan.distributed.limit"
local query_properties = require "moonshard.sql.query_properties"
local scatter = require "moonshard.plan.distributed.scatter"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local order = {}

---@class moonshard.SortKey
---@field output? integer its place among the selected columns
---@field hidden? integer its place among the added ones
---@field suffix string its direction and place for NULL, as SQL
---@field descending? boolean
---@field nulls_first? boolean
---@field bytewise? boolean it is text in the C collation
---@field native? boolean the C core can compare it

local NATIVE = {}
for name in ("int2 int4 int8 oid numeric float4 float8 bool uuid date timestamp timestamptz time"):gmatch("%S+") do
  NATIVE[name] = true
end
local BYTE_ORDER = { C = true, POSIX = true }

local function position_of(view, query, node)
  local output = query_properties.output_of(view, query, node)
  for i, candidate in ipairs(query.open and {} or query.outputs) do
    local from = node.column and candidate.from
    local is_column = from and equality.unjoined(from) == equality.unjoined(node.column)
    local is_same = not output and candidate.expression and equality.same(view, candidate.expression, node)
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

-- Finds a key among the selected columns, or adds it to the hidden ones.
local function locate(view, query, node, hidden)
  local position, output = position_of(view, query, node)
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
    if equality.same(view, hidden[i], expression) then
      key.hidden, hidden[#hidden] = i, nil
      break
    end
  end
  note_comparison(key, expression, output and output.from or node.column)
  return key
end

local function note_direction(view, key, sort)
  key.descending = sort.sortby_dir == "SORTBY_DESC"
  key.suffix = key.descending and " DESC" or ""
  key.nulls_first = key.descending
  if sort.useOp then
    local first = view.token_at[sort.location]
    local last = view:word(first) == "operator" and view.partner[first + 1] or first
    key.suffix, key.native = " USING ", false
    for i = first, last do
      key.suffix = key.suffix .. view:token_text(i)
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

-- PostgreSQL sees one expression in spellings that are told apart here, as in `a + 1` and `(a) + 1`.
local function sorts_by_distinct_first(operator)
  local unsorted = {}
  for _, key in ipairs(operator.distinct) do unsorted[place_of(key)] = true end
  local is_distinct = clone(unsorted)
  for _, key in ipairs(operator.order) do
    if not is_distinct[place_of(key)] then return next(unsorted) == nil end
    unsorted[place_of(key)] = nil
  end
  return true
end

local function find_keys(view, query, operator, hidden)
  for i, sort in ipairs(query.node.sortClause or {}) do
    operator.order[i] = locate(view, query, sort.node, hidden)
    if not operator.order[i] then return false end
    note_direction(view, operator.order[i], sort)
  end
  if query_properties.has_distinct_on(query) then
    for i, node in ipairs(operator.distinct and query.node.distinctClause or {}) do
      operator.distinct[i] = locate(view, query, node, hidden)
      if not operator.distinct[i] then return false end
    end
    return not operator.distinct or sorts_by_distinct_first(operator)
  end
  -- Under DISTINCT, one more column would change the rows.
  return not query.node.distinctClause or (not hidden[1] and inputs.can_carry_outputs(query))
end

local function has_bad_ordinal(view, query)
  for _, key in ipairs(query.node.groupClause or {}) do
    if key.tag == "A_Const" and not query_properties.output_of(view, query, key) then return true end
  end
  return false
end

local function add_hidden(view, query, hidden, overrides)
  local pieces = {}
  for i, node in ipairs(hidden) do
    pieces[#pieces + 1] = (i > 1 or query.node.targetList) and ", " or " "
    pieces[#pieces + 1] = view:span(node)
    pieces[#pieces + 1] = " AS moonshard_" .. i
  end
  table.insert(overrides, template.token("append", layout.clauses(view, query).select, unpack(pieces)))
end

local function returns_set(node)
  return node.routine and node.routine.returns_set
end

-- Unless they are sorted on, PostgreSQL expands sets after ORDER BY and DISTINCT ON. Sorting a shard's expanded rows
-- again would shuffle each set, or keep only one row of it.
local function expands_sets_last(view, query)
  local node = query.node
  if not query.properties.returns_sets or (node.distinctClause and not query_properties.has_distinct_on(query)) then
    return false
  end
  if node.distinctClause then return true end
  for _, sort in ipairs(node.sortClause or {}) do
    local output = query_properties.output_of(view, query, sort.node)
    if tree.find(output and output.expression or sort.node, returns_set) then return false end
  end
  return true
end

local function choose_tier(operator)
  if operator.distinct then return "finish", "DISTINCT must compare the rows of all nodes" end
  if not operator.order[1] then return "concat", "each node's rows are complete by themselves" end
  if operator.page and operator.page.with_ties then return "finish", "WITH TIES must compare the rows of all nodes" end
  for _, key in ipairs(operator.order) do
    if not key.native then return "finish", "only PostgreSQL knows how a sort key is ordered" end
  end
  return "ordered", "each node sorts its rows, and the engine can compare the keys"
end

---@param context moonshard.Context
---@param query moonshard.Query whose groups and windows are local to a unit
---@param distribution moonshard.Distribution
---@return moonshard.Operator?
function order.plan(context, query, distribution)
  local view, hidden, overrides = context.statement, {}, {}
  local operator = { kind = "rows", order = {} }
  if not colocation.is_local(view, query, distribution) then operator.distinct = {} end
  if not find_keys(view, query, operator, hidden) then return nil end
  if hidden[1] or query_properties.is_limited(query) then
    local found = layout.clauses(view, query)
    if found.scattered or (hidden[1] and (not found.select or has_bad_ordinal(view, query))) then return nil end
  end
  if hidden[1] then add_hidden(view, query, hidden, overrides) end
  operator.hidden, operator.page = #hidden, limit.plan(context, query, overrides)
  operator.tier, operator.reason = choose_tier(operator)
  operator.has_runs = expands_sets_last(view, query) or nil
  if operator.tier == "finish" and operator.has_runs then return nil end
  local steps
  if query.parent or operator.tier == "finish" or operator.tier == "ordered" then
    steps = template.compose(context, { layout.span(view, query) }, overrides)
  else
    steps = template.whole(context, overrides[1] and overrides)
  end
  operator.scatter = scatter.new(context, steps, colocation.tables(query), distribution)
  return operator
end

return order
