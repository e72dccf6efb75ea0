-- A progress bar on standard error, with the rate and the time left. Without a terminal it prints a plain line now and
-- then, so that a log shows a long job to be alive and a short one prints nothing.
local host = require "moonshard.standalone.host"
local terminal = require "moonshard.cli.terminal"

---@class moonshard.ProgressOptions
---@field label string
---@field unit? "rows"|"bytes" rows by default
---@field total? number it may be an estimate; without it there is no bar and no time left
---@field done? number what an earlier run did; it does not count towards the rate
---@field output? { write: function } standard error by default
---@field is_terminal? boolean
---@field is_hidden? boolean it only counts
---@field now? fun(): number

---@class moonshard.Progress
---@field label string
---@field total? number
---@field done number
---@field private unit "rows"|"bytes"
---@field private output { write: function }
---@field private is_terminal boolean
---@field private now fun(): number
---@field private started number
---@field private done_before number
---@field private next_draw number
---@field private is_drawn? boolean
local Progress = {}
Progress.__index = Progress

local BAR_WIDTH, LINE_WIDTH = 20, 79
local REDRAW_SECONDS, PLAIN_LINE_SECONDS = 0.1, 30
local CLEAR_LINE = "\r\27[K"
local SUFFIXES = { rows = { " rows", "k rows", "M rows", "G rows" }, bytes = { " B", " kB", " MB", " GB", " TB" } }

---@param count number
---@param unit "rows"|"bytes"
---@return string text such as "950 rows", "1.2M rows" or "48.0 MB"
function Progress.amount(count, unit)
  local suffixes, step = SUFFIXES[unit], 1
  while count >= 999.95 and suffixes[step + 1] do count, step = count / 1000, step + 1 end
  return (step == 1 and "%d%s" or "%.1f%s"):format(count, suffixes[step])
end

local function duration(seconds)
  seconds = math.ceil(seconds)
  if seconds < 3600 then return ("%d:%02d"):format(seconds / 60, seconds % 60) end
  return ("%d:%02d:%02d"):format(seconds / 3600, seconds / 60 % 60, seconds % 60)
end

---@param options moonshard.ProgressOptions
---@return moonshard.Progress
function Progress.new(options)
  local now, is_terminal = options.now or host.now, options.is_terminal
  if is_terminal == nil then is_terminal = terminal.is_terminal(io.stderr) and os.getenv "TERM" ~= "dumb" end
  return setmetatable({
    label = options.label, unit = options.unit or "rows", total = options.total, done = options.done or 0,
    done_before = options.done or 0, output = options.output or io.stderr, is_terminal = is_terminal, now = now,
    started = now(), next_draw = options.is_hidden and math.huge or now() + (is_terminal and 0 or PLAIN_LINE_SECONDS),
  }, Progress)
end

---@private
---@param elapsed number
---@return string
function Progress:line(elapsed)
  local parts, total = { Progress.amount(self.done, self.unit) }, self.total
  local rate = elapsed >= REDRAW_SECONDS and (self.done - self.done_before) / elapsed or 0
  if rate > 0 then parts[2] = Progress.amount(rate, self.unit) .. "/s" end
  if rate > 0 and total and total > self.done then parts[3] = duration((total - self.done) / rate) .. " left" end
  local text = table.concat(parts, ", ")
  if total then
    -- The total may be an estimate, so the bar stops short of its end.
    local share = math.min(self.done / math.max(total, 1), 0.99)
    local bar = terminal.pad(("#"):rep(math.floor(share * BAR_WIDTH)), BAR_WIDTH)
    text = ("%s%2d%% %s"):format(self.is_terminal and "[" .. bar .. "] " or "", share * 100, text)
  end
  local label = terminal.safe(self.label)
  if not self.is_terminal then return label .. ": " .. text end
  -- A line that wraps could not be drawn over.
  while label ~= "" and #text + 2 + terminal.width(label) > LINE_WIDTH do label = label:gsub(".[\128-\191]*$", "") end
  return text .. "  " .. label
end

---@param count number of rows or bytes since the last call
function Progress:advance(count)
  self.done = self.done + count
  local now = self.now()
  if now < self.next_draw then return end
  self.next_draw = now + (self.is_terminal and REDRAW_SECONDS or PLAIN_LINE_SECONDS)
  self.is_drawn = self.is_terminal
  local line = self:line(now - self.started)
  self.output:write(self.is_terminal and CLEAR_LINE .. line or line .. "\n")
end

---Takes the bar off the screen. Call it before printing anything else, and at the end.
function Progress:clear()
  if self.is_drawn then self.output:write(CLEAR_LINE) end
  self.is_drawn = false
end

return Progress
