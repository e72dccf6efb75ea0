-- Gives `now()` and its kin one value on all nodes, as they have in one PostgreSQL.
local fragment = require "moonshard.ffi.fragment"

local FUNCTIONS = { now = true, transaction_timestamp = true, statement_timestamp = true }
local TYPES = {
  CURRENT_TIMESTAMP = "timestamptz",
  LOCALTIMESTAMP = "timestamp",
  CURRENT_TIME = "timetz",
  LOCALTIME = "time",
  CURRENT_DATE = "date",
}

local function clock_call(node)
  if node.tag == "SQLValueFunction" then
    local name = node.op:match("^SVFOP_(.-)_?N?$")
    return TYPES[name] and name:lower(), TYPES[name]
  end
  local parts = node.tag == "FuncCall" and not node.args and not node.over and node.funcname
  local name = parts and (#parts == 1 or parts[1].sval == "pg_catalog") and parts[#parts].sval
  return FUNCTIONS[name] and name, "timestamptz"
end

local function replace(ctx, node, name, type_name)
  local span = ctx.statement:span(node)
  local precision = node.op and node.op:find("_N$") and ctx.statement:pin(ctx.statement.tokens.slot[span.last - 1])
  local cast = "::timestamptz::" .. type_name .. (precision and "(" .. precision .. ")" or "")
  local function shared_time(call, place)
    return call.clock and call.clock(call, place, name == "statement_timestamp")
  end
  -- A subquery keeps the column's name. Equal calls share a hole, so that GROUP BY still matches them.
  local after = cast .. ' AS "' .. name .. '")'
  local hole = ctx:hole(shared_time, { before = "(SELECT ", after = after, otherwise = { span } })
  hole.binds_as = name == "statement_timestamp" and name or "now"
  ctx:replace(span, hole)
end

local function visit(ctx, node, is_from_item)
  local name, type_name = clock_call(node)
  if name and not is_from_item then return replace(ctx, node, name, type_name) end
  for _, child in ipairs(node) do
    visit(ctx, child, node.tag == "RangeFunction" or (is_from_item and node.tag == "List"))
  end
end

local function transaction_time(call, place)
  return call.clock and call.clock(call, place, false)
end

-- `SET changed = DEFAULT` is written out, if that default has one plain reading of the clock.
local function replace_default(ctx, query, assignment)
  local relation, value = query.target.relation, assignment.val
  local definition = value.tag == "SetToDefault" and relation and relation.column_named[assignment.name]
  local default = definition and not definition.generated and definition.default or ""
  local before, after = default:match("^(.-)%f[%w_.]now%(%)(.*)$")
  if not before then before, after = default:match("^(.-)CURRENT_TIMESTAMP%f[^%w(](.*)$") end
  if not before or fragment.left_open(before) then return end
  local span = ctx.statement:span(value)
  local form = { before = before .. "(", after = "::timestamptz)" .. after, otherwise = { span } }
  ctx:replace(span, ctx:hole(transaction_time, form))
end

---@param ctx moonshard.Context
local function generate(ctx)
  for _, query in ipairs(ctx.statement.queries) do
    for _, assignment in ipairs(query.target and (query.node.onConflictClause or query.node).targetList or {}) do
      replace_default(ctx, query, assignment)
    end
  end
  visit(ctx, ctx.statement.root, false)
end

return { kind = "token_generator", name = "transaction_time", generate = generate }
