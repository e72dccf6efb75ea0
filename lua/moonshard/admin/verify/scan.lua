-- Streams rows from the data sources, holding one batch of each at a time.
local quote = require "moonshard.sql.quote"
local rows = require "moonshard.ffi.rows"

local scan = {}

local GROUPED = [[SELECT key, tag, pg_catalog.count(*) FROM (%s) AS found (key, tag)
GROUP BY key, tag ORDER BY pg_catalog.convert_to(key, 'UTF8'), tag]]

---@param relation moonshard.Relation
---@param names string[] columns
---@return string sql a text such as `(7,acme)`, the same for values that are equal
function scan.key_text(relation, names)
  local cells = {}
  for i, name in ipairs(names) do
    local type_name, cell = relation.column_named[name].type, quote.name(name)
    if type_name == "numeric" then cell = ("pg_catalog.trim_scale(%s)"):format(cell) end
    if type_name:find "citext$" then cell = ("pg_catalog.lower(%s::text)"):format(cell) end
    cells[i] = cell .. "::text"
  end
  return ("ROW(%s)::text"):format(table.concat(cells, ", "))
end

---@param cursor moonshard.Cursor
---@return function next_row gives one list of texts, filled anew for each row, with nil for NULL
function scan.rows(cursor)
  local row, batch, left, offset = {}, nil, 0, 0
  return function()
    while left == 0 do
      batch = cursor:next()
      if not batch then return nil end
      left, offset = batch.count, 0
    end
    local bytes, width = assert(batch).bytes, #cursor.columns
    left, offset = left - 1, rows.locate(bytes, offset, width)
    for i = 1, width do row[i] = rows.text(bytes, i) end
    return row
  end
end

local function units_of(parts)
  local units, selects = {}, {}
  for _, part in ipairs(parts) do
    if not selects[part.source] then units[#units + 1], selects[part.source] = { source = part.source }, {} end
    table.insert(selects[part.source], ('SELECT (%s) COLLATE "C", (%s)::text FROM %s WHERE %s'):format(
      part.key, part.tag, part.from, part.where or "true"))
  end
  for _, unit in ipairs(units) do unit.sql = GROUPED:format(table.concat(selects[unit.source], " UNION ALL ")) end
  return units
end

---Brings together the rows that share a key. The servers sort and count, so a group is never large.
---@param dispatcher moonshard.Dispatcher
---@param parts { source: string, from: string, key: string, tag: string|integer, where?: string }[] as SQL
---@param visit fun(key: string, group: { source: string, tag: string, count: integer }[], rows: integer)
function scan.groups(dispatcher, parts, visit)
  local units, readers, heads = units_of(parts), {}, {}
  for i, cursor in ipairs(dispatcher:stream(units)) do
    readers[i] = scan.rows(cursor)
    heads[i] = readers[i]()
  end
  while true do
    local least
    for i = 1, #units do
      if heads[i] and (not least or heads[i][1] < least) then least = heads[i][1] end
    end
    if not least then return end
    local group, total = {}, 0
    for i = 1, #units do
      while heads[i] and heads[i][1] == least do
        local count = tonumber(heads[i][3])
        group[#group + 1], total = { source = units[i].source, tag = heads[i][2], count = count }, total + count
        heads[i] = readers[i]()
      end
    end
    visit(least, group, total)
  end
end

return scan
