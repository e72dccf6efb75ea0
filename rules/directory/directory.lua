-- Places each tenant where a file of `tenant source` lines says. `engine:reload()` reads the file again.
local plugin = require "moonshard.plugin"

local folder = (...):match "^.*/"

local function new(props, targets)
  local is_target, home_of = {}, {}
  for _, name in ipairs(targets) do is_target[name] = true end
  for line in io.lines(folder .. props.file) do
    local tenant, home = line:match "^%s*([^#%s]+)%s*(%S*)"
    if tenant then
      if not is_target[home] then plugin.refuse('%s puts %s on the unknown source "%s"', props.file, tenant, home) end
      home_of[tenant] = home
    end
  end
  -- A tenant with no entry has no node: reads find nothing, and inserts fail.
  return { exact = function(tenant) return home_of[tenant] end }
end

return { kind = "algorithm", name = "directory", props = { file = { type = "string", required = true } }, new = new }
