-- The options by which `spread` and `diff` get their keys.
local errors = require "moonshard.util.errors"
local terminal = require "moonshard.cli.terminal"

local key_options = {}

---@param parser table
---@return table option
function key_options.count(parser)
  return parser:option("-n --count", "How many keys to make up."):convert(function(text)
    local count = text:find "^%d+$" and tonumber(text)
    if count and count >= 1 and count <= 1e6 then return count end
    return nil, ("--count takes a number from 1 to 1000000, not '%s'"):format(text)
  end)
end

---@param path string the value of --keys
---@return moonshard.KeyFile
function key_options.read(path)
  local text, problem = terminal.read(path)
  if not text then errors.raise("system", "%s", problem) end
  return { path = path, lines = terminal.lines(text --[[@as string]]) }
end

return key_options
