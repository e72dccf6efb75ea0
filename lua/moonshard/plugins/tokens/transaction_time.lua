-- Gives `now()`, CURRENT_DATE and the like one value on all nodes, as they have in one PostgreSQL.
--   SELECT now()  ->  SELECT (SELECT $1::timestamptz::timestamptz AS "now")
local plugin = require "moonshard.plugin"

local clock = plugin.clock

local function transaction_time(call, place)
  return plugin.shared_time(call, place, false)
end

local function statement_time(call, place)
  return plugin.shared_time(call, place, true)
end

local function replace(ctx, node, name, type_name, item)
  local span = ctx.statement:span(node)
  local precision = node.op and node.op:find("_N$") and ctx:literal(span.last - 1)
  local wanted = type_name .. (precision and "(" .. precision .. ")" or "")
  -- A subquery keeps the column's name. Equal calls share a parameter, so that GROUP BY still matches them.
  local before, after = "(SELECT ", ('::timestamptz::%s AS "%s")'):format(wanted, name)
  if item then
    -- FROM takes a cast as it takes a call, and an alias keeps the name.
    before, after = "CAST(", ("::timestamptz AS %s)"):format(wanted)
    local last = span.last + (item.ordinality and 2 or 0)
    if not item.alias then ctx:append({ first = span.first, last = last }, (' AS "%s"'):format(name)) end
  end
  local fill = name == "statement_timestamp" and statement_time or transaction_time
  local share = fill == statement_time and "statement" or "transaction"
  ctx:replace(span, ctx:hole(fill, { before = before, after = after, otherwise = { span }, share = share }))
end

-- Each node would read `'now'::timestamptz` by its own clock. Other literals share the plan, so each call is checked.
local function refuse_clock_words(ctx, cast, literal)
  local read = ctx:constant(literal)
  if not read then return end
  local function check(call, place)
    if plugin.runs_alone(call, place) then return end
    local text = read(call)
    local word = type(text) == "string" and clock.word_in(text)
    if word then
      plugin.refuse("each node would read a time written as '%s' by its own clock: use now() or CURRENT_DATE", word)
    end
  end
  ctx:append(ctx.statement:span(cast), ctx:hole(check, { otherwise = {}, checks_across_nodes = true }))
end

-- `item` is the FROM item whose function the node is.
local function visit(ctx, node, item)
  local name, type_name = clock.call_of(node)
  if name and item and item.is_rowsfrom then plugin.refuse("%s cannot stand in ROWS FROM", name) end
  if name then return replace(ctx, node, name, type_name, item) end
  local literal = clock.cast_literal(node)
  if literal then return refuse_clock_words(ctx, node, literal) end
  for _, child in ipairs(node) do
    visit(ctx, child, node.tag == "RangeFunction" and node or node.tag == "List" and item or nil)
  end
end

-- With `DEFAULT now()`, each node would read its own clock for `SET changed = DEFAULT`. So the default is written out.
local function replace_default(ctx, query, assignment)
  local relation, value = query.target.relation, plugin.assigned_value(assignment) or assignment
  local definition = value.tag == "SetToDefault" and relation and relation.column_named[assignment.name]
  local default = definition and not definition.generated and definition.default or ""
  local before, after = default:match("^(.-)%f[%w_.]now%(%)(.*)$")
  if not before then before, after = default:match("^(.-)CURRENT_TIMESTAMP%f[^%w(](.*)$") end
  if not before or plugin.left_open(before) then return end
  local span = ctx.statement:span(value)
  local form = { before = before .. "(", after = "::timestamptz)" .. after, otherwise = { span } }
  ctx:replace(span, ctx:hole(transaction_time, form))
end

---@param ctx moonshard.PluginContext
local function generate(ctx)
  for _, query in ipairs(ctx.statement.queries) do
    for _, assignment in ipairs(query.target and (query.node.onConflictClause or query.node).targetList or {}) do
      replace_default(ctx, query, assignment)
    end
  end
  visit(ctx, ctx.statement.root)
end

return { kind = "token_generator", name = "transaction_time", generate = generate }
