-- Collects what loading a rules file finds, so that every problem is told at once.
local errors = require "moonshard.util.errors"

---@class moonshard.Finding
---@field file string
---@field line integer
---@field message string
local Finding = {}

function Finding:__tostring()
  return ("%s:%d: %s"):format(self.file, self.line, self.message)
end

---@class moonshard.Report
---@field file string
---@field text string the file's own
---@field plugins moonshard.Registry those that the file can name
---@field problems moonshard.Finding[]
---@field warnings moonshard.Finding[]
---@field ignored moonshard.Finding[] each message is the path of a key
---@field private told table<string, boolean>
local Report = {}
Report.__index = Report

local MOST_PROBLEMS_IN_MESSAGE = 100

---@param file string
---@return moonshard.Report
function Report.new(file)
  return setmetatable({ file = file, problems = {}, warnings = {}, ignored = {}, told = {} }, Report)
end

---Drops repeats: a mistake in a default strategy would otherwise be reported for every table that uses it.
---@private
function Report:add(findings, line, message)
  local finding = setmetatable({ file = self.file, line = line, message = message }, Finding)
  if self.told[tostring(finding)] then return end
  self.told[tostring(finding)], findings[#findings + 1] = true, finding
end

---@param line integer
---@param format string
---@param ... any
---@return nil
function Report:problem(line, format, ...)
  self:add(self.problems, line, format:format(...))
end

---@param line integer
---@param format string
---@param ... any
function Report:warn(line, format, ...)
  self:add(self.warnings, line, format:format(...))
end

---@param line integer
---@param path string
function Report:ignore(line, path)
  self:add(self.ignored, line, path)
end

---Calls `fn`; what it raises becomes a problem that starts with `subject`.
---@param line integer
---@param subject string
---@param fn function
---@param ... any
---@return any result nil when it raised
function Report:attempt(line, subject, fn, ...)
  local ok, result = pcall(fn, ...)
  if ok then return result end
  return self:problem(line, "%s: %s", subject, tostring(result))
end

local function in_file_order(a, b)
  if a.line ~= b.line then return a.line < b.line end
  return a.message < b.message
end

---Sorts the findings and raises the problems, if any. The error's `problems` lists them all.
function Report:conclude()
  for _, findings in ipairs { self.problems, self.warnings, self.ignored } do table.sort(findings, in_file_order) end
  if #self.problems == 0 then return end
  local lines = {}
  for i = 1, math.min(#self.problems, MOST_PROBLEMS_IN_MESSAGE) do lines[i] = tostring(self.problems[i]) end
  if #self.problems > #lines then lines[#lines + 1] = ("and %d more"):format(#self.problems - #lines) end
  local failure = errors.new(errors.sqlstate.bad_rules, table.concat(lines, "\n"))
  rawset(failure, "problems", self.problems)
  error(failure, 0)
end

return Report
