-- Finds and reads the files that a rules file names.
local directory = require "moonshard.ffi.directory"

local paths = {}

---Resolves a path written in a rules file. It is absolute, so it outlives a change of directory.
---@param rules_path string
---@param written string
---@return string
function paths.beside(rules_path, written)
  if written:find "^/" then return written end
  local path = (rules_path:match "^.*/" or "") .. written
  return path:find "^/" and path or directory.current() .. "/" .. path
end

---@param path string
---@param most integer bytes to read
---@return string|nil text
---@return string|nil complaint
function paths.read(path, most)
  local file, complaint = io.open(path, "rb")
  if not file then return nil, complaint end
  local text, failure = file:read(most)
  file:close()
  if failure then return nil, path .. ": " .. failure end
  return text or ""
end

return paths
