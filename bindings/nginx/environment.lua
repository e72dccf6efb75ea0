-- The environment that nginx was started with. A worker loses every variable that no `env` directive lists, so the
-- master keeps a copy for it.
local ffi = require "ffi"

-- A private name cannot clash with an application's own declaration.
ffi.cdef 'extern char **moonshard_environ __asm__("environ");'

local environment = {}

local function copy()
  local variables, entries, i = {}, ffi.C.moonshard_environ, 0
  while entries[i] ~= nil do
    local name, value = ffi.string(entries[i]):match "^([^=]*)=(.*)$"
    if name then variables[name] = value end
    i = i + 1
  end
  return variables
end

local inherited = ngx.get_phase() == "init" and copy()

---@param name string
---@return string? value
---@return string? doubt why a variable that seems unset may be set after all
function environment.get(name)
  local value = os.getenv(name) or inherited and inherited[name] or nil
  if value or inherited then return value end
  return nil, "nginx hides it from a worker; require the moonshard module in init_by_lua"
end

return environment
