-- Sort: has a server apply DISTINCT and ORDER BY to the shards' rows, and the LIMIT above it if there is one.
-- Only the keys are cast, so the rows come back as the text that the shards gave.
local cursor = require "moonshard.pg.cursor"
local spool = require "moonshard.exec.operators.spool"
local spools = require "moonshard.exec.spool"

local sort = {}

---@param key moonshard.SortKey
---@param visible integer how many columns the user selected
---@return integer position
function sort.position(key, visible)
  return key.output or visible + key.hidden
end

local function key_list(keys, rows, visible)
  local list = {}
  for i, key in ipairs(keys) do
    list[i] = rows.typed[sort.position(key, visible)] .. key.suffix
  end
  return table.concat(list, ", ")
end

local function limit_clause(cut)
  if not cut then return "" end
  local offset = (" OFFSET %.0f"):format(math.min(cut.offset, 2 ^ 53))
  if not cut.limit or cut.limit >= 2 ^ 53 then return offset end
  return ("%s FETCH FIRST %.0f ROWS %s"):format(offset, cut.limit, cut.with_ties and "WITH TIES" or "ONLY")
end

local function statement_around(operator, rows, visible, casts_all)
  local shown, every = {}, {}
  for i = 1, visible do
    shown[i], every[i] = casts_all and rows.typed[i] or "moonshard_rows.c" .. i, { output = i, suffix = "" }
  end
  local head, tail = "SELECT " .. table.concat(shown, ", ") .. " FROM ", ""
  if operator.distinct and operator.distinct[1] then
    head = ("SELECT DISTINCT ON (%s)%s"):format(key_list(operator.distinct, rows, visible), head:sub(7))
  elseif operator.distinct then
    head = ("%s(SELECT DISTINCT ON (%s) * FROM "):format(head, key_list(every, rows, visible))
    tail = ") AS moonshard_rows"
  end
  if operator.order[1] then tail = tail .. " ORDER BY " .. key_list(operator.order, rows, visible) end
  if operator.order[1] and operator.has_runs then tail = tail .. ", pg_catalog.row_number() OVER ()" end
  return head, tail
end

---Sorts the cursors that the operator's input gave.
---@param operator moonshard.SortOperator
---@param call moonshard.Execution
---@param walker moonshard.Walker
---@param demand moonshard.Demand
---@param cursors moonshard.Cursor[]
---@param are_lossless boolean they were asked for with `lossless`
---@return moonshard.Cursor
function sort.on_server(operator, call, walker, demand, cursors, are_lossless)
  local dispatcher = call.session.dispatcher
  local rows = spool.collect(operator, call, walker, cursor.concat(cursors), { as_text = true })
  -- Under a setting such as DateStyle = German, exact text is not in the session's style. A cast prints it so again.
  local is_restyled, visible = are_lossless and dispatcher.settings.inexact, #rows.columns - operator.hidden
  local head, tail = statement_around(operator, rows, visible, is_restyled and not demand.lossless)
  local unit = spools.unit(rows.source, rows:between(head, tail .. limit_clause(demand.cut)))
  local answers = rows.table and demand.streams and dispatcher:stream { unit } or dispatcher:run { unit }
  local sorted = cursor.relabel(answers[1], table.move(rows.columns, 1, visible, 1, {}))
  if is_restyled then sorted.exact_text = demand.lossless == true end
  if demand.cut then demand.cut.is_applied = true end
  return sorted
end

function sort.run(operator, call, walker, demand)
  local cursors = walker.run(call, operator.inputs[1], { streams = true, lossless = true })
  return { sort.on_server(operator, call, walker, demand, cursors, true) }
end

function sort.explain(operator, _, step)
  step.label, step.detail = "Sort", operator.distinct and "with DISTINCT"
end

return sort
