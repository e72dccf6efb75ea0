-- Prints what `verify` finds as it goes, above a progress bar if there is a terminal.
local Progress = require "moonshard.cli.progress"
local terminal = require "moonshard.cli.terminal"

---@class moonshard.VerifyReport
---@field total integer findings in all tables
---@field private plan? moonshard.RepairPlan
---@field private limit number
---@field private name string
---@field private schema? string
---@field private kinds string[]
---@field private count_of table<string, integer>
---@field private progress? moonshard.Progress
local Report = {}
Report.__index = Report

---@param limit integer findings to list of each kind in each table; 0 for all
---@param plan? moonshard.RepairPlan collects what can be repaired
---@return moonshard.VerifyReport
function Report.new(limit, plan)
  return setmetatable({ total = 0, limit = limit == 0 and math.huge or limit, plan = plan }, Report)
end

function Report:clear()
  if self.progress then self.progress:clear() end
end

---@private
function Report:print(label, style, text)
  self:clear()
  print(("%s: %s%s"):format(self.name, terminal.paint(style, label), text and ": " .. terminal.safe(text) or ""))
  io.stdout:flush()
end

---@param name string
---@param schema? string where it is, if neither its rule nor the search path says so
function Report:begin_table(name, schema)
  self.name, self.schema, self.kinds, self.count_of = terminal.safe(name), schema, {}, {}
end

---@param rows number how many the passes are likely to read
function Report:expect(rows)
  self.progress = Progress.new { label = self.name, total = rows }
  self:advance(0)
end

---@param rows integer
function Report:advance(rows)
  self.progress:advance(rows)
end

---@param kind string
---@param text string
---@param remedy? moonshard.Remedy
function Report:find(kind, text, remedy)
  if remedy and self.plan then self.plan:add(remedy, self.schema) end
  if not self.count_of[kind] then self.kinds[#self.kinds + 1] = kind end
  self.total, self.count_of[kind] = self.total + 1, (self.count_of[kind] or 0) + 1
  if self.count_of[kind] <= self.limit then self:print(kind, "red", text) end
end

---@param text string what could not be checked
function Report:note(text)
  self:print("note", "yellow", text)
end

---@return string[] kinds of the findings in the latest table
function Report:kinds_found()
  return self.kinds
end

function Report:end_table()
  if not self.kinds[1] then self:print("ok", "green") end
  for _, kind in ipairs(self.kinds) do
    local hidden = self.count_of[kind] - self.limit
    if hidden > 0 then self:print(kind, "red", ("and %d more"):format(hidden)) end
  end
  self:clear()
end

return Report
