-- Writes the outcomes of rule tests for people, as TAP, or as JUnit XML.
local filter = require("moonshard.util.collections").filter
local terminal = require "moonshard.cli.terminal"

local formats = {}

---@class moonshard.TestOutcome
---@field path string
---@field line? integer
---@field name string
---@field faults moonshard.TestFault[]
---@field updated? boolean

local STYLE_OF = { ["-"] = "red", ["+"] = "green" }
local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;" }

local function place_of(outcome)
  return terminal.safe(outcome.path) .. (outcome.line and ":" .. outcome.line or "")
end

local function details(outcome)
  local lines = {}
  for _, fault in ipairs(outcome.faults) do
    lines[#lines + 1] = terminal.safe(fault.title)
    for _, line in ipairs(fault.lines or {}) do lines[#lines + 1] = terminal.safe(line) end
  end
  return lines
end

local function failures_in(outcomes)
  return #filter(outcomes, function(outcome) return outcome.faults[1] end)
end

---@param outcomes moonshard.TestOutcome[]
function formats.text(outcomes)
  for _, outcome in ipairs(outcomes) do
    local label = outcome.faults[1] and terminal.paint("red", "FAIL")
      or outcome.updated and terminal.paint("yellow", "UPDATED")
    if label then print(("%s %s: %s"):format(label, place_of(outcome), terminal.safe(outcome.name))) end
    for _, line in ipairs(details(outcome)) do
      local style = STYLE_OF[line:sub(1, 1)]
      print("  " .. (style and terminal.paint(style, line) or line))
    end
  end
  local failed = failures_in(outcomes)
  print(("%d passed, %d failed"):format(#outcomes - failed, failed))
end

---@param outcomes moonshard.TestOutcome[]
function formats.tap(outcomes)
  print("TAP version 13\n1.." .. #outcomes)
  for i, outcome in ipairs(outcomes) do
    local name = terminal.safe(outcome.name):gsub("[\\#]", "\\%0")
    print(("%s %d - %s"):format(outcome.faults[1] and "not ok" or "ok", i, name))
    if outcome.faults[1] then print("# " .. place_of(outcome)) end
    for _, line in ipairs(details(outcome)) do print("# " .. line) end
  end
end

-- XML has no way to write U+FFFE and U+FFFF.
local function xml(text)
  return (terminal.safe_lines(text):gsub('[&<>"]', ENTITIES):gsub("\239\191[\190\191]", "\239\191\189"))
end

local function print_suite(suite)
  local path = xml(suite[1].path)
  print(('  <testsuite name="%s" tests="%d" failures="%d">'):format(path, #suite, failures_in(suite)))
  for _, outcome in ipairs(suite) do
    local head = ('    <testcase name="%s" classname="%s" file="%s"%s'):format(xml(outcome.name), path, path,
      outcome.line and (' line="%d"'):format(outcome.line) or "")
    if outcome.faults[1] then
      print(('%s>\n      <failure message="%s">%s</failure>\n    </testcase>'):format(head,
        xml(outcome.faults[1].title), xml(table.concat(details(outcome), "\n"))))
    else
      print(head .. "/>")
    end
  end
  print "  </testsuite>"
end

---@param outcomes moonshard.TestOutcome[]
function formats.junit(outcomes)
  print '<?xml version="1.0" encoding="UTF-8"?>'
  print(('<testsuites tests="%d" failures="%d">'):format(#outcomes, failures_in(outcomes)))
  local suite = {}
  for i, outcome in ipairs(outcomes) do
    suite[#suite + 1] = outcome
    if not outcomes[i + 1] or outcomes[i + 1].path ~= outcome.path then
      print_suite(suite)
      suite = {}
    end
  end
  print "</testsuites>"
end

return formats
