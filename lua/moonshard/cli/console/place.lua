-- Says where in a script a statement failed.
local terminal = require "moonshard.cli.terminal"

local place = {}

---@param text string
---@return integer
function place.line_breaks(text)
  return select(2, text:gsub("\n", ""))
end

---@param failure moonshard.Error of the piece's text
---@param text string
---@param piece moonshard.ScriptPiece
---@param name? string the script's, to go in front with the line
---@param first_line? integer the number of the text's first line
---@return string
function place.failure(failure, text, piece, name, first_line)
  first_line = first_line or 1
  local through = text:sub(1, piece.stop - 1)
  local line = first_line + place.line_breaks(text:sub(1, piece.first_token - 1))
  local shown = { sqlstate = failure.sqlstate, detail = failure.detail, hint = failure.hint }
  -- A server counts in the SQL that it was sent, which has been rewritten.
  if failure.position and not failure.source then
    shown.position = failure.position + select(2, text:sub(1, piece.start - 1):gsub("[^\128-\191]", ""))
    line = select(2, terminal.point_at(through, shown.position, first_line))
  end
  -- An unterminated string is quoted whole, and may be the rest of a long file.
  shown.message = failure.message:gsub('^(unterminated [^\r\n]*)[\r\n].*"$', '%1..."')
  return (name and ("%s:%d: "):format(name, line) or "") .. terminal.failure(shown, through, first_line)
end

return place
