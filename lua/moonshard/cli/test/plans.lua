-- Plans a rule test's statement, and holds the plan to what the test expects.
local Statement = require "moonshard.sql.statement"
local difference = require "moonshard.cli.test.difference"
local fixed = require "moonshard.cli.test.fixed"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"
local sorted_keys = require("moonshard.util.collections").sorted_keys
local tree = require "moonshard.sql.tree"
local value = require "moonshard.util.value"

local plans = {}

---@class moonshard.Observed
---@field nodes? string[]
---@field tier? string
---@field units? { source: string, sql: string, params: any[] }[]
---@field error? string the SQLSTATE
---@field message? string

---@param session moonshard.Session
---@param case { vars?: table, hint?: table }
---@param takes_hint boolean
function plans.prepare(session, case, takes_hint)
  session.vars = {}
  for name, content in pairs(case.vars or {}) do session.vars[name] = content end
  session:hint(takes_hint and case.hint or nil)
end

local function tables_in(sql)
  local parsed, statement = pcall(Statement.parse, sql)
  local names, is_query, tables = {}, {}, {}
  if not (parsed and statement) then return tables end
  tree.walk(statement.root, function(node)
    if node.ctename then is_query[node.ctename] = true end
    names[#names + 1] = node.relname
  end)
  for _, name in ipairs(names) do tables[#tables + 1] = not is_query[name] and name or nil end
  return tables
end

-- Read from the SQL itself, so a test pins what would really be sent.
local function nodes_of(units)
  local nodes = {}
  for _, unit in ipairs(units) do
    local tables = tables_in(unit.sql)
    for i = 1, math.max(#tables, 1) do
      nodes[tables[i] and unit.source .. "." .. tables[i] or unit.source] = true
    end
  end
  return sorted_keys(nodes)
end

---@return moonshard.Observed
local function observe(session, sql, ...)
  local plan, message, sqlstate = session:plan(sql, ...)
  if not plan then return { error = sqlstate, message = message } end
  local units = {}
  for i, unit in ipairs(plan.units) do
    units[i] = { source = unit.source, sql = unit.sql, params = {} }
    for n, param in ipairs(unit.params or {}) do units[i].params[n] = value.text(param) or null end
  end
  return { nodes = nodes_of(units), tier = plan.tier, units = units }
end

local function unit_lines(units)
  local lines = {}
  for _, unit in ipairs(units) do
    for line in (unit.source .. ": " .. unit.sql:gsub("%s+$", "")):gmatch "[^\n]+" do lines[#lines + 1] = line end
    for n, param in ipairs(unit.params or {}) do
      local text = value.text(param)
      lines[#lines + 1] = ("  $%d = %s"):format(n, text and quote.string(text) or "NULL")
    end
  end
  return lines
end

local function sorted(list)
  local copy = table.move(list, 1, #list, 1, {})
  table.sort(copy)
  return copy
end

local LINES_OF = { nodes = sorted, tier = function(tier) return { tier } end, units = unit_lines }

---@param wanted string a SQLSTATE, or a part of the message
---@param sqlstate? string
---@param message? string
---@return boolean
function plans.is_error(wanted, sqlstate, message)
  return wanted == sqlstate or message ~= nil and message:find(wanted, 1, true) ~= nil
end

local function error_fault(case, observed)
  if not case.error and not observed.error then return nil end
  if case.error and plans.is_error(case.error, observed.error, observed.message) then return nil end
  return {
    key = "error", title = "error (- expected, + actual)",
    lines = {
      "- " .. (case.error or "none"),
      "+ " .. (observed.error and ("%s (SQLSTATE %s)"):format(observed.message, observed.error) or "none"),
    },
  }
end

-- What a test written in Lua gets. It only plans, so it cannot reach the servers that the rules name.
local function planner(session)
  return {
    vars = session.vars,
    hint = function(_, given) session:hint(given) end,
    plan = function(_, sql, ...)
      local observed = observe(session, sql, ...)
      if observed.error then return nil, observed.message, observed.error end
      return observed
    end,
  }
end

---@alias moonshard.TestFault { title: string, lines?: string[], key?: string }

---Raises if the test's own Lua, hint or parameters do.
---@param session moonshard.Session
---@param case moonshard.RuleTest
---@return moonshard.TestFault[]
---@return moonshard.Observed?
function plans.check(session, case)
  plans.prepare(session, case, true)
  fixed.reset(case, 0)
  if case.run then
    case.run(planner(session))
    return {}
  end
  local params = case.params or {}
  local observed = observe(session, case.sql, unpack(params, 1, table.maxn(params)))
  local faults = { error_fault(case, observed) }
  for _, key in ipairs(observed.error and {} or { "nodes", "tier", "units" }) do
    local lines = case[key] and difference(LINES_OF[key](case[key]), LINES_OF[key](observed[key]))
    faults[#faults + 1] = lines and { key = key, title = key .. " (- expected, + actual)", lines = lines }
  end
  return faults, observed
end

return plans
