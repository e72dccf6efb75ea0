-- Lays out a tree of operators as EXPLAIN does, in text or in JSON.
local filter = require("moonshard.util.collections").filter
local json = require "cjson"
local map = require("moonshard.util.collections").map
local profile = require "moonshard.exec.explain.profile"

local report = {}

---What is known of a statement beyond its steps.
---@class moonshard.Findings
---@field plans table<moonshard.Unit, string[]> the lines of a server's plan
---@field measures? table<table, moonshard.Measure> by operator, under ANALYZE
---@field timing? boolean show each operator's time
---@field seconds? number of the whole statement, if that is to be shown

---An operator, as both formats show it.
---@class moonshard.ExplainNode
---@field label string
---@field detail? string
---@field is_repeat? boolean another operator reads it too, and it was shown there
---@field never_ran? boolean
---@field rows? integer
---@field milliseconds? number
---@field units { source: string, sql: string, plan: string[]?, rows: integer?, never_ran: boolean? }[]
---@field inputs moonshard.ExplainNode[]

local NONE = {}

local function describe(step, findings, seen)
  local node = { label = step.label, detail = step.detail, is_repeat = seen[step], units = {}, inputs = {} }
  if node.is_repeat then return node end
  seen[step] = true
  local measure, by_unit = findings.measures and findings.measures[step.operator], NONE
  if measure then
    node.rows, by_unit = profile.rows(measure)
    node.milliseconds = findings.timing and measure.seconds * 1000 or nil
  end
  node.never_ran = findings.measures and not measure or nil
  for i, unit in ipairs(step.units or { step.finish }) do
    local name = measure and step.unit_names and step.unit_names[i]
    node.units[i] = { source = unit.source, sql = unit.sql, plan = findings.plans[unit], rows = by_unit[name],
      never_ran = name and not by_unit[name] or nil }
  end
  local taken = findings.measures and step.choices
    and filter(step.choices, function(choice) return findings.measures[choice.operator] end)
  for i, input in ipairs(taken or step.inputs) do node.inputs[i] = describe(input, findings, seen) end
  return node
end

local function outcome(node)
  if node.is_repeat then return " (shown above)" end
  if node.never_ran then return " (never executed)" end
  if not node.rows then return "" end
  local time = node.milliseconds and ("time=%.3f ms "):format(node.milliseconds) or ""
  return (" (actual %srows=%d)"):format(time, node.rows)
end

local function add_lines(lines, node, margin)
  local arrow = lines[1] and "->  " or ""
  lines[#lines + 1] = margin .. arrow .. node.label .. (node.detail and ": " .. node.detail or "") .. outcome(node)
  margin = margin .. (" "):rep(#arrow + 2)
  for i, unit in ipairs(node.units) do
    lines[#lines + 1] = ("%sUnit %d of %d, on %s%s:"):format(margin, i, #node.units, unit.source, outcome(unit))
    for line in (unit.plan and table.concat(unit.plan, "\n") or "SQL: " .. unit.sql):gmatch "[^\n]+" do
      lines[#lines + 1] = margin .. "  " .. line
    end
  end
  for _, input in ipairs(node.inputs) do add_lines(lines, input, margin) end
end

---@param step moonshard.ExplainStep
---@param findings moonshard.Findings
---@return string[] lines
function report.text(step, findings)
  local lines = {}
  add_lines(lines, describe(step, findings, {}), "")
  lines[#lines + 1] = findings.seconds and ("Execution Time: %.3f ms"):format(findings.seconds * 1000)
  return lines
end

-- Objects are written member by member, so that their keys keep PostgreSQL's order and a server's JSON goes in as is.
---@param members { [1]: string, [2]: any }[] names with JSON texts; those without a text are left out
local function object(members)
  local parts = {}
  for _, member in ipairs(members) do
    parts[#parts + 1] = member[2] and ('"%s": %s'):format(member[1], member[2]) or nil
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

local function scalar(value)
  return value and json.encode(value)
end

local function list(items, write)
  return items[1] and "[" .. table.concat(map(items, write), ", ") .. "]"
end

local function unit_json(unit)
  return object { { "Data Source", scalar(unit.source) }, { "SQL", scalar(unit.sql) },
    { "Never Executed", scalar(unit.never_ran) }, { "Actual Rows", scalar(unit.rows) },
    { "Server Plan", unit.plan and unit.plan[1] } }
end

local function node_json(node)
  return object { { "Node Type", scalar(node.label) }, { "Detail", scalar(node.detail) },
    { "Shown Above", scalar(node.is_repeat) }, { "Never Executed", scalar(node.never_ran) },
    { "Actual Total Time", node.milliseconds and ("%.3f"):format(node.milliseconds) },
    { "Actual Rows", scalar(node.rows) }, { "Units", list(node.units, unit_json) },
    { "Plans", list(node.inputs, node_json) } }
end

---@param step moonshard.ExplainStep
---@param findings moonshard.Findings
---@return string[] lines one, as from PostgreSQL
function report.json(step, findings)
  return { "[" .. object { { "Plan", node_json(describe(step, findings, {})) },
    { "Execution Time", findings.seconds and ("%.3f"):format(findings.seconds * 1000) } } .. "]" }
end

return report
