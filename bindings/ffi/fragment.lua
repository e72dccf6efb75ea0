-- Tells whether a piece of SQL would swallow what is written after it. Internal.
local core = require "moonshard.ffi.core"

local fragment = {}

local OPEN = { [core.MS_TOKEN_COMMENT] = "line", [core.MS_TOKEN_UNTERMINATED] = "delimited" }

---@param text string
---@return "line"|"delimited"|nil open a `--` comment; a string, a quoted name or a block comment; or nothing
function fragment.left_open(text)
  return OPEN[tonumber(core.ms_lex_left_open(text))]
end

return fragment
