-- Has a server apply DISTINCT, ORDER BY and the page to the shards' rows.
-- Only the keys are cast, so the rows come back as the text that the shards gave.
local cursor = require "moonshard.pg.cursor"

local sorting = {}

---@param key moonshard.SortKey
---@param visible integer how many columns the user selected
---@return integer position
function sorting.position(key, visible)
  return key.output or visible + key.hidden
end

local function key_list(keys, spool, visible)
  local list = {}
  for i, key in ipairs(keys) do
    list[i] = spool.typed[sorting.position(key, visible)] .. key.suffix
  end
  return table.concat(list, ", ")
end

local function page_clause(operator, cut)
  if not cut then return "" end
  local offset = (" OFFSET %.0f"):format(math.min(cut.offset, 2 ^ 53))
  if not cut.limit or cut.limit >= 2 ^ 53 then return offset end
  return ("%s FETCH FIRST %.0f ROWS %s"):format(offset, cut.limit, operator.page.with_ties and "WITH TIES" or "ONLY")
end

local function statement_around(operator, spool, visible, cut, reprints)
  local shown, every = {}, {}
  for i = 1, visible do
    shown[i], every[i] = reprints and spool.typed[i] or "moonshard_rows.c" .. i, { output = i, suffix = "" }
  end
  local head, tail = "SELECT " .. table.concat(shown, ", ") .. " FROM ", ""
  if operator.distinct and operator.distinct[1] then
    head = ("SELECT DISTINCT ON (%s)%s"):format(key_list(operator.distinct, spool, visible), head:sub(7))
  elseif operator.distinct then
    head = ("%s(SELECT DISTINCT ON (%s) * FROM "):format(head, key_list(every, spool, visible))
    tail = ") AS moonshard_rows"
  end
  if operator.order[1] then tail = tail .. " ORDER BY " .. key_list(operator.order, spool, visible) end
  if operator.order[1] and operator.has_runs then tail = tail .. ", pg_catalog.row_number() OVER ()" end
  return head, tail .. page_clause(operator, cut)
end

---@param dispatcher moonshard.Dispatcher
---@param source string
---@param operator moonshard.Operator
---@param spool moonshard.Spool
---@param cut? { offset: integer, limit: integer? }
---@param reprints? boolean the held text is not in the session's style, so every column is cast
---@return moonshard.Cursor
function sorting.run(dispatcher, source, operator, spool, cut, reprints)
  local visible = #spool.columns - operator.hidden
  local head, tail = statement_around(operator, spool, visible, cut, reprints)
  local parts, params = { head }, {}
  for i, piece in ipairs(spool.from) do
    if type(piece) ~= "string" then params[#params + 1] = piece.value end
    parts[i + 1] = type(piece) == "string" and piece or "$" .. #params
  end
  local sorted = dispatcher:run({ { source = source, sql = table.concat(parts) .. tail, params = params } })[1]
  return cursor.relabel(sorted, table.move(spool.columns, 1, visible, 1, {}))
end

return sorting
