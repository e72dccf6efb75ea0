-- Reads a file of rule tests, in YAML or Lua.
local collections = require "moonshard.util.collections"
local Report = require "moonshard.config.report"
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local form = require "moonshard.config.form"
local null = require "moonshard.util.null"
local suggest = require "moonshard.util.suggest"
local terminal = require "moonshard.cli.terminal"
local value = require "moonshard.util.value"
local yaml = require "moonshard.ffi.yaml"

local files = {}

---@class moonshard.RuleTest
---@field name string
---@field line? integer
---@field lines? table<string, integer> by key
---@field sql string
---@field params? any[]
---@field vars? table
---@field hint? table
---@field keys? any[]
---@field now? integer seconds since 1970
---@field nodes? string[]
---@field tier? string
---@field units? { source: string, sql: string, params?: any[] }[]
---@field error? string
---@field fails? string
---@field compare? boolean
---@field run? fun(session: table)

---@class moonshard.TestFile
---@field path string
---@field text string
---@field root? moonshard.YamlNode
---@field vars? table
---@field hint? table
---@field now? integer
---@field setup string[]
---@field tests moonshard.RuleTest[]

local BOOLEANS = { ["true"] = true, ["false"] = false }

-- Only a number that prints as it was written becomes one, so no digit is lost.
local function data_of(node)
  if node.null then return null end
  if node.text then
    if not node.plain then return node.text end
    local number = node.text:find "^%-?[%d.]+$" and tonumber(node.text)
    if number and value.text(number) == node.text then return number end
    if BOOLEANS[node.text] ~= nil then return BOOLEANS[node.text] end
    return node.text
  end
  local data = collections.map(node.items or {}, data_of)
  for _, entry in ipairs(node.entries or {}) do
    if not entry.value.null then data[entry.key] = data_of(entry.value) end
  end
  return data
end

local function of_kind(kind, noun, read)
  return {
    read = function(node, report, path, line)
      if node.kind ~= kind or node.null then return report:problem(line, "%s must be %s", path, noun) end
      return read(node, report, path, line)
    end,
  }
end

local function list_of(inner)
  local list = form.list(inner)
  return of_kind("list", "a list", function(...)
    return collections.map(list.read(...), function(item) return item.value end)
  end)
end

local TEXT = of_kind("scalar", "text", function(node) return node.text end)
local VALUES, MAP = of_kind("list", "a list", data_of), of_kind("map", "a map", data_of)
local TIME = of_kind("scalar", "a time", function(node, report, path, line)
  local micros = canonical.reader("timestamptz").text(node.text) or canonical.reader("timestamp").text(node.text)
  if not micros then return report:problem(line, "%s must be a time such as 2024-05-01 12:00:00", path) end
  return math.floor(tonumber(micros) / 1e6)
end)

local TEST = {
  name = TEXT, sql = form.required(TEXT), params = VALUES, vars = MAP, hint = MAP, keys = VALUES, now = TIME,
  nodes = list_of(TEXT), tier = TEXT, error = TEXT, fails = TEXT, compare = form.boolean,
  units = list_of(form.record { source = form.required(TEXT), sql = form.required(TEXT), params = VALUES }),
}
local FILE = form.record {
  vars = MAP, hint = MAP, now = TIME, setup = list_of(TEXT), tests = form.required(list_of(form.record(TEST))),
}

local function read_yaml(text, path)
  local report, root, problems = Report.new(path), yaml.parse(text)
  for _, problem in ipairs(problems) do report:problem(problem.line, "%s", problem.message) end
  local file = root and FILE.read(root, report, "", root.line)
  report:conclude()
  file.root = root
  return file
end

local LUA_FILE = { vars = "table", hint = "table", now = "number", setup = "table", tests = "table" }
local LUA_TEST = {
  name = "string", sql = "string", params = "table", vars = "table", hint = "table", keys = "table", now = "number",
  nodes = "table", tier = "string", units = "table", error = "string", fails = "string", compare = "boolean",
  run = "function",
}
local LUA_UNIT = { source = "string", sql = "string", params = "table" }

local function check_table(given, types, place)
  if type(given) ~= "table" then errors.raise("bad_rules", "%s must be a table", place) end
  local known, faults = collections.sorted_keys(types), {}
  for key, content in pairs(given) do
    if not types[key] then
      faults[#faults + 1] = ('unknown key "%s"%s'):format(tostring(key), suggest.advice(tostring(key), known))
    elseif type(content) ~= types[key] then
      faults[#faults + 1] = ("%s must be a %s"):format(key, types[key])
    end
  end
  table.sort(faults)
  if faults[1] then errors.raise("bad_rules", "%s: %s", place, table.concat(faults, "; ")) end
end

local function check_texts(list, place)
  for _, item in ipairs(list or {}) do
    if type(item) ~= "string" then errors.raise("bad_rules", "%s must be a list of strings", place) end
  end
end

local function read_lua(text, path)
  local chunk, problem = loadstring(text, "@" .. path)
  if not chunk then errors.raise("bad_rules", "%s", problem) end
  local ok, file = pcall(chunk --[[@as function]])
  if not ok then errors.raise("bad_rules", "%s", tostring(file)) end
  check_table(file, LUA_FILE, path .. ": what it returns")
  check_texts(file.setup, path .. ": setup")
  for i, case in ipairs(file.tests or {}) do
    local place = ("%s: tests[%d]"):format(path, i)
    check_table(case, LUA_TEST, place)
    if (case.sql == nil) == (case.run == nil) then errors.raise("bad_rules", "%s needs either sql or run", place) end
    check_texts(case.nodes, place .. ".nodes")
    for _, unit in ipairs(case.units or {}) do
      check_table(unit, LUA_UNIT, place .. ".units")
      if not (unit.source and unit.sql) then errors.raise("bad_rules", "%s: a unit needs source and sql", place) end
    end
  end
  return file
end

---Raises F0000 with the file's problems.
---@param text string
---@param path string
---@return moonshard.TestFile
function files.parse(text, path)
  local file = (path:find "%.lua$" and read_lua or read_yaml)(text, path)
  if not (file.tests and file.tests[1]) then errors.raise("bad_rules", "%s has no tests", path) end
  file.path, file.text, file.setup = path, text, file.setup or {}
  for i, case in ipairs(file.tests) do
    case.name = (case.name or case.sql or "test " .. i):gsub("%s+", " "):gsub(" $", "")
    case.vars, case.hint, case.now = case.vars or file.vars, case.hint or file.hint, case.now or file.now
  end
  return file
end

---@param path string or "-" for YAML on standard input
---@return moonshard.TestFile
function files.read(path)
  local text, problem = terminal.read(path)
  if not text then errors.raise("bad_rules", "%s", problem) end
  return files.parse(text --[[@as string]], path)
end

---@param rules_path string
---@return string[] paths
function files.beside(rules_path)
  local stem, found = rules_path:gsub("%.%w+$", "") .. "_test", {}
  for _, extension in ipairs { ".yaml", ".yml", ".lua" } do
    local file = io.open(stem .. extension)
    if file then found[#found + 1] = file:close() and stem .. extension end
  end
  if not found[1] then
    errors.raise("bad_rules", "there is no %s.yaml or %s.lua; write one, or name the test files", stem, stem)
  end
  return found
end

return files
