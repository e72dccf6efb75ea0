-- Makes a failure of COPY FROM name the line of the input, as opposed to that of a node's share or of a batch.
local errors = require "moonshard.util.errors"

local lines = {}

---@param failure any
---@param node moonshard.DataNode
---@return integer? line that a node's error names in its context: `COPY account_0, line 7, column id: "x"`
function lines.reported(failure, node)
  local context = errors.is(failure) and failure.reported and failure.reported.W or ""
  local line, rest = context:match("COPY " .. node.table:gsub("%p", "%%%0") .. "%D+(%d+)(.*)")
  if line then failure.column = rest:match "^, column (.-): " end
  return tonumber(line) --[[@as integer?]]
end

---Changes the failure in place.
---@param failure any
---@param name string the logical table
function lines.present(failure, name)
  if not errors.is(failure) then return end
  -- A position would be one in a batch's INSERT, which the user has never seen.
  failure.position = nil
  if not failure.line then return end
  local column = failure.column and ", column " .. failure.column or ""
  local place = ("COPY %s, line %d%s"):format(name, failure.line, column)
  failure.message = ("%s (%s)"):format(failure.message, place)
  if failure.reported then failure.reported.W, failure.reported.P = place, nil end
end

return lines
