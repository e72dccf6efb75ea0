-- DIRECTORY: a table in the database names each key's target.
local keys = require "moonshard.key"

local function exact(key, type_name, look_up)
  return (look_up(keys.text(key, type_name)))
end

return {
  kind = "algorithm",
  name = "DIRECTORY",
  props = {
    table = { type = "string", required = true },
    ["key-column"] = { type = "string", required = true },
    ["target-column"] = { type = "string", required = true },
  },

  new = function(props)
    local directory = { table = props.table, key = props["key-column"], value = props["target-column"] }
    return { exact = exact, directory = directory, by_value = true }
  end,
}
