-- Finds where in a client's text a failure lies.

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
  if position and failure.source then
    local name = failure.message:match '"([^"]+)"' or failure.message:match "^%a+ ([%w_.]+)"
    local at = name and text:find(name, 1, true)
    position = at and not text:find(name, at + 1, true) and characters(text:sub(1, at - 1)) + 1 or nil
  end
  return position and position + characters(text_before)
end
