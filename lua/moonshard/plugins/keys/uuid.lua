-- UUID: random (version 4) or time-ordered (version 7) UUIDs, as text.
local plugin = require "moonshard.plugin"

return {
  kind = "key_generator",
  name = "UUID",
  props = {
    version = { type = "integer", default = 4 },
    dashes = { type = "boolean", default = true },
  },
  new = function(props)
    local version, dashes = props.version, props.dashes
    if version ~= 4 and version ~= 7 then error("version must be 4 or 7", 0) end
    return { next = function() return plugin.uuid(version, dashes) end }
  end,
}
