-- Shows a progress bar for the bytes that a COPY or a dump reads or writes.
local Progress = require "moonshard.cli.progress"
local terminal = require "moonshard.cli.terminal"

local copy_progress = {}

---@param file file*
---@return integer? bytes from its position to its end; nil for a pipe
local function bytes_left(file)
  local position = file:seek "cur"
  local size = position and file:seek "end"
  if not size then return nil end
  file:seek("set", position)
  return size - position
end

---A file that moves a bar as it is read. The bar has an end if the file has a size.
---@class moonshard.WatchedFile
---@field bar moonshard.Progress
---@field read fun(self: moonshard.WatchedFile, bytes: integer): string?, string?

---@param file file*
---@param label string
---@return moonshard.WatchedFile
function copy_progress.reading(file, label)
  -- A bar would be drawn over what the user types.
  local bar = Progress.new { label = label, unit = "bytes", total = bytes_left(file),
    is_hidden = terminal.is_terminal(file) }
  local function read(_, bytes)
    local chunk, problem = file:read(bytes)
    if chunk then bar:advance(#chunk) end
    return chunk, problem
  end
  return { bar = bar, read = read }
end

---@param file file* where the bytes go; if that is a terminal, they show the progress themselves
---@param label string
---@return moonshard.Progress
function copy_progress.writing(file, label)
  return Progress.new { label = label, unit = "bytes", is_hidden = terminal.is_terminal(file) }
end

return copy_progress
