-- Lays out a raw result as a table for people to read.
local null = require "moonshard.null"

local function characters(text)
  return select(2, text:gsub("[^\128-\191]", ""))
end

---@param result { columns: { name: string }[], rows: any[][], count: integer? } as `session:raw` gives it
---@return string
return function(result)
  local count = result.count or #result.rows
  local rows = ("%d row%s"):format(count, count == 1 and "" or "s")
  if #result.columns == 0 then return result.count and rows .. " affected" or "done" end

  local grid, widths = { {} }, {}
  for i, column in ipairs(result.columns) do grid[1][i], widths[i] = column.name, characters(column.name) end
  for _, row in ipairs(result.rows) do
    local cells = {}
    for i, cell in ipairs(row) do
      cells[i] = cell == null and "NULL" or cell
      widths[i] = math.max(widths[i], characters(cells[i]))
    end
    grid[#grid + 1] = cells
  end

  local lines, rule = {}, {}
  for number, cells in ipairs(grid) do
    for i = 1, #cells - 1 do cells[i] = cells[i] .. (" "):rep(widths[i] - characters(cells[i])) end
    lines[number] = table.concat(cells, " | ")
  end
  for i, width in ipairs(widths) do rule[i] = ("-"):rep(width) end
  table.insert(lines, 2, table.concat(rule, "-+-"))
  return ("%s\n(%s)"):format(table.concat(lines, "\n"), rows)
end
