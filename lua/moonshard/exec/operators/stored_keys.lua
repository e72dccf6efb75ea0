-- Stored Keys: reports a generated key only if its row was stored. ON CONFLICT or a BEFORE trigger may skip the row.
local generated_keys = require "moonshard.route.generated_keys"
local write = require "moonshard.exec.write"

local stored_keys = { label = "Stored Keys" }

local function ask(operator, call)
  return call.generated_keys and write.ask_for(call, operator.stored)
end

---@param operator moonshard.StoredKeys
function stored_keys.run(operator, call, walker)
  local returned = ask(operator, call)
  local answer = walker.run(call, operator.inputs[1])
  if returned then generated_keys.keep_stored(call, operator.insert, returned) end
  return answer
end

stored_keys.prepare = ask

return stored_keys
