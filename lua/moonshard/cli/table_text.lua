-- Lays out a raw result as a table for people to read.
local null = require "moonshard.util.null"
local terminal = require "moonshard.cli.terminal"

-- int8, int2, int4, oid, float4, float8, money and numeric.
local IS_NUMBER = { [20] = true, [21] = true, [23] = true, [26] = true, [700] = true, [701] = true, [790] = true,
  [1700] = true }

-- As in psql, a "+" ends each line of a value but its last.
local function lines_of(cell, shown_null)
  if cell == null then return { shown_null } end
  if not cell:find "[^ -~]" then return { cell } end
  local lines = {}
  for line, break_after in cell:gmatch "([^\n]*)(\n?)" do
    lines[#lines + 1] = terminal.safe(line) .. (break_after == "" and "" or "+")
    if break_after == "" then break end
  end
  return lines
end

local function add_row(lines, cells, widths, to_right)
  local height = 1
  for _, cell in ipairs(cells) do height = math.max(height, #cell) end
  for level = 1, height do
    local parts = {}
    for i, cell in ipairs(cells) do
      local text = cell[level] or ""
      parts[i] = (i < #cells or to_right[i]) and terminal.pad(text, widths[i], to_right[i]) or text
    end
    lines[#lines + 1] = table.concat(parts, " | ")
  end
end

local function measured(texts, widths, shown_null)
  local cells = {}
  for i, text in ipairs(texts) do
    cells[i] = lines_of(text, shown_null)
    for _, line in ipairs(cells[i]) do widths[i] = math.max(widths[i] or 0, terminal.width(line)) end
  end
  return cells
end

local function across(result, shown_null)
  local names, widths, to_right, grid, lines, rule = {}, {}, {}, {}, {}, {}
  for i, column in ipairs(result.columns) do names[i], to_right[i] = column.name, IS_NUMBER[column.type] end
  local heading = measured(names, widths)
  for i, row in ipairs(result.rows) do grid[i] = measured(row, widths, shown_null) end
  add_row(lines, heading, widths, to_right)
  for i, width in ipairs(widths) do rule[i] = ("-"):rep(width) end
  lines[#lines + 1] = table.concat(rule, "-+-")
  for _, cells in ipairs(grid) do add_row(lines, cells, widths, to_right) end
  return lines
end

local function down(result, shown_null)
  local lines, widths, to_right = {}, {}, {}
  for _, column in ipairs(result.columns) do measured({ column.name }, widths) end
  for number, row in ipairs(result.rows) do
    lines[#lines + 1] = ("-[ RECORD %d ]-"):format(number)
    for i, column in ipairs(result.columns) do
      add_row(lines, { lines_of(column.name), lines_of(row[i], shown_null) }, widths, to_right)
    end
  end
  return lines
end

---@param result { columns: { name: string, type: integer? }[], rows: any[][], count: integer? } as from `session:raw`
---@param expanded? boolean one line for each column of each row
---@return string
return function(result, expanded)
  local rows = terminal.count(result.count or #result.rows, "row")
  if #result.columns == 0 then return result.count and rows .. " affected" or "done" end
  local lines = (expanded and down or across)(result, terminal.paint("dim", "NULL"))
  lines[#lines + 1] = ("(%s)"):format(rows)
  return table.concat(lines, "\n")
end
