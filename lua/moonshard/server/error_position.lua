-- Finds where in a client's text a failure lies.
local errors = require "moonshard.util.errors"
local word_set = require("moonshard.util.collections").word_set

-- PostgreSQL points at a missing table or column in these statements, and not in DDL.
local IS_MISSING_NAME = { [errors.sqlstate.undefined_table] = true, [errors.sqlstate.undefined_column] = true }
local POINTS_AT_NAMES = word_set "select insert update delete merge with"

local function characters(text)
  return select(2, text:gsub("[^\128-\191]", ""))
end

---A server's position is in the SQL that it was sent, so the name that its message quotes is looked for instead.
---@param failure moonshard.Error
---@param text string the statement that failed
---@param text_before string what precedes it in a string of several
---@return integer? position in characters, from 1
return function(failure, text, text_before)
  local position = failure.position
  local lacks_name = IS_MISSING_NAME[failure.sqlstate] and POINTS_AT_NAMES[text:match "^%s*(%a*)":lower()]
  if position and failure.source or not position and lacks_name then
    local name = failure.message:match '"([^"]+)"' or failure.message:match "^%a+ ([%w_.]+)"
    local at = name and text:find(name, 1, true)
    position = at and not text:find(name, at + 1, true) and characters((text:sub(1, at - 1):gsub('"$', ""))) + 1
      or nil
  end
  return position and position + characters(text_before)
end
