-- Lays out the account of a plan for people to read.
local changes = require "moonshard.cli.explain.changes"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"
local terminal = require "moonshard.cli.terminal"
local wording = require "moonshard.admin.wording"

local safe, paint = terminal.safe, terminal.paint

local MOST_STEPS = 20

local function add_heading(lines, heading, rest)
  lines[#lines + 1] = (lines[1] and "\n" or "") .. paint("bold", safe(heading)) .. safe(rest or "")
end

local function add_columns(lines, margin, rows)
  for _, line in ipairs(terminal.columns(rows)) do lines[#lines + 1] = margin .. line end
end

local function add_table(lines, found)
  add_heading(lines, "table " .. found.name, (" (%s%s)"):format(found.kind, found.note and ": " .. found.note or ""))
  local rows = {}
  for i = 1, math.min(#found.conditions, MOST_STEPS) do
    rows[i] = { i == 1 and "where" or "or", found.conditions[i] }
  end
  if found.conditions[MOST_STEPS + 1] then rows[#rows + 1] = { "or", #found.conditions - MOST_STEPS .. " more" } end
  for _, strategy in ipairs(found.strategies) do
    local steps = strategy.steps
    rows[#rows + 1] = { strategy.level, strategy.rule }
    for i = 1, math.min(#steps, MOST_STEPS) do
      local targets = steps[i].targets[1] and wording.list(steps[i].targets) or "no target"
      rows[#rows + 1] = { "", ("  %s -> %s"):format(steps[i].given, targets) }
    end
    if steps[MOST_STEPS + 1] then rows[#rows + 1] = { "", ("  and %d more"):format(#steps - MOST_STEPS) } end
  end
  local listed = found.nodes[1] and wording.list(found.nodes) or "no row can match, so any one node answers"
  rows[#rows + 1] = { "nodes", ("%d of %d: %s"):format(#found.nodes, found.node_count, listed) }
  for _, row in ipairs(rows) do row[2] = safe(row[2]) end
  add_columns(lines, "  ", rows)
end

local function excerpt(sql)
  sql = sql:gsub("%s+", " ")
  return safe(terminal.shorten(sql))
end

local ACTIONS = { replace = "%s -> %s", append = "after %s: %s", prepend = "before %s: %s" }

local function add_pass(lines, pass, number, original)
  local rows = {}
  if pass.sql ~= original then rows[1] = { "reads", safe((pass.sql:gsub("%s*\n%s*", " "))) } end
  for _, token in ipairs(pass.tokens) do
    local text = token.text == "" and "nothing" or excerpt((token.text:gsub("^ ", "")))
    rows[#rows + 1] = { paint("cyan", safe(token.generator)), ACTIONS[token.action]:format(excerpt(token.at), text) }
  end
  for _, author in ipairs(pass.checks) do rows[#rows + 1] = { paint("cyan", safe(author)), "checks each call" } end
  for _, transform in ipairs(pass.transforms) do
    rows[#rows + 1] = { paint("cyan", safe(transform.generator)), "changes result column " .. transform.column }
  end
  add_heading(lines, ("pass %d: %s"):format(number, pass.decorator), rows[1] and "" or " (no tokens)")
  add_columns(lines, "  ", rows)
end

-- Without colour, carets under a line mark what has changed in it.
local function marked_lines(original, sql)
  local lines, line, marks = {}, {}, {}
  local function end_line()
    lines[#lines + 1] = table.concat(line)
    lines[#lines + 1] = not terminal.has_colour() and table.concat(marks):match "^.*%^" or nil
    line, marks = {}, {}
  end
  for _, part in ipairs(changes(original, sql:match "^.*%S" or "")) do
    for text, newline in terminal.safe_lines(part.text):gsub("\t", "  "):gmatch "([^\n]*)(\n?)" do
      line[#line + 1] = part.changed and text ~= "" and paint("green", text) or text
      marks[#marks + 1] = (part.changed and "^" or " "):rep(terminal.width(text))
      if newline ~= "" then end_line() end
    end
  end
  end_line()
  return lines
end

local function add_units(lines, units, original)
  local rows = {}
  for _, unit in ipairs(units) do
    for i, line in ipairs(marked_lines(original, unit.sql)) do
      rows[#rows + 1] = { i == 1 and safe(unit.source) or "", line }
    end
    local params = {}
    for i, text in ipairs(unit.params) do
      params[i] = ("$%d = %s"):format(i, text == null and "NULL" or quote.string(text))
    end
    if params[1] then rows[#rows + 1] = { "", safe(table.concat(params, ", ")) } end
  end
  add_columns(lines, "  ", rows)
end

local function add_operators(lines, operators, margin)
  for _, operator in ipairs(operators) do
    local detail, sources = operator.detail and ": " .. operator.detail or "", operator.sources
    local units = sources[1] and (" (%s)"):format(terminal.count(#sources, "unit")) or ""
    lines[#lines + 1] = margin .. safe(operator.name .. detail .. units)
    add_operators(lines, operator.inputs, margin .. "  ")
  end
end

---@param account table
---@param original string the statement as it was typed
---@return string
return function(account, original)
  local lines = {}
  add_heading(lines, ("%s, %s"):format(account.tier, terminal.count(#account.units, "unit")), ": " .. account.reason)
  add_units(lines, account.units, original)
  if account.finish[1] then lines[#lines + 1] = "then, over those rows:" end
  add_units(lines, account.finish, original)
  if account.operators[1] then add_heading(lines, "operators") end
  add_operators(lines, account.operators, "  ")
  for _, found in ipairs(account.tables) do add_table(lines, found) end
  for number, pass in ipairs(account.passes) do add_pass(lines, pass, number, original) end
  return table.concat(lines, "\n")
end
