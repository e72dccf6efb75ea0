-- Prints what `verify` finds as it goes, above a progress bar if there is a terminal.
local terminal = require "moonshard.cli.terminal"

---@class moonshard.VerifyReport
---@field total integer findings in all tables
---@field private limit number
---@field private has_bar boolean
---@field private name string
---@field private kinds string[]
---@field private count_of table<string, integer>
---@field private done number
---@field private expected number
---@field private next_draw number
local Report = {}
Report.__index = Report

local BAR_WIDTH, ROWS_PER_DRAW = 30, 20000
local CLEAR_LINE = "\r\27[K"

---@param limit integer findings to list of each kind in each table; 0 for all
---@return moonshard.VerifyReport
function Report.new(limit)
  local has_bar = terminal.is_terminal(io.stderr) and os.getenv "TERM" ~= "dumb"
  return setmetatable({ total = 0, limit = limit == 0 and math.huge or limit, has_bar = has_bar }, Report)
end

function Report:clear()
  if self.has_bar then io.stderr:write(CLEAR_LINE) end
end

---@private
function Report:print(label, style, text)
  self:clear()
  print(("%s: %s%s"):format(self.name, terminal.paint(style, label), text and ": " .. terminal.safe(text) or ""))
  if self.has_bar then io.stdout:flush() end
end

---@param name string
function Report:begin_table(name)
  self.name, self.kinds, self.count_of = terminal.safe(name), {}, {}
end

---@param rows number how many the passes are likely to read
function Report:expect(rows)
  self.expected, self.done, self.next_draw = math.max(rows, 1), 0, 0
  self:advance(0)
end

---@param rows integer
function Report:advance(rows)
  self.done = self.done + rows
  if self.done < self.next_draw or not self.has_bar then return end
  self.next_draw = self.done + ROWS_PER_DRAW
  -- The total is an estimate, so the bar stops short of its end.
  local share = math.min(self.done / self.expected, 0.99)
  local bar = terminal.pad(("#"):rep(math.floor(share * BAR_WIDTH)), BAR_WIDTH)
  io.stderr:write(("%s[%s] %2d%% %s"):format(CLEAR_LINE, bar, share * 100, self.name))
end

---@param kind string
---@param text string
function Report:find(kind, text)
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
