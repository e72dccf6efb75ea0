-- Finds the statements of a script one at a time, even where the text is unfinished or faulty further on. Internal.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"

local script = {}

---@type any the core's ms_script_statement
local found = ffi.new "ms_script_statement"

local ENDINGS = {
  [core.MS_SCRIPT_SEMICOLON] = ";",
  [core.MS_SCRIPT_BACKSLASH] = "\\",
  [core.MS_SCRIPT_PARENTHESIS] = "(",
  [core.MS_SCRIPT_END] = "",
}

---Positions are 1-based bytes.
---@class moonshard.ScriptPiece
---@field start integer of its first token or comment
---@field first_token integer
---@field stop integer just past it: at its `;` or backslash, or past the text
---@field ending string `;` or a backslash; at the text's end what is open, one of `(`, `'`, `"`, `$` and `*`, or ""
---@field is_blank boolean it holds at most comments

---@param text string
---@param from integer
---@param stops_at_backslash? boolean
---@return moonshard.ScriptPiece
function script.next(text, from, stops_at_backslash)
  local ending = ENDINGS[tonumber(core.ms_script_next(text, from - 1, stops_at_backslash or false, found))]
    or text:match("^[^'\"$*]*(.?)", found.stop + 1)
  -- A NUL ends the scan but not the piece, so that the engine reports it.
  local stop = (ending == ";" or ending == "\\") and found.stop + 1 or #text + 1
  local first_token = found.first_token + 1
  return {
    start = found.start + 1, first_token = first_token, stop = stop, ending = ending, is_blank = first_token == stop,
  }
end

return script
