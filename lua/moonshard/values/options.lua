-- Checks the options that say how values are read, for an engine and for a session.
local copy = require("moonshard.util.collections").copy
local types = require "moonshard.values.types"

local options = {}

---@class moonshard.ValueOptions
---@field decode? boolean read json, jsonb, arrays and bytea as Lua values
---@field bigint_as_string? boolean
---@field decoders? table<string, fun(text: string): any> by the name of a type

local IS_FLAG = { decode = true, bigint_as_string = true }

---Replaces `target.decoders` instead of changing it, since a session may share its engine's.
---@param target moonshard.ValueOptions
---@param decoders table<string, function|false> false removes one
---@param level integer of the caller to blame
function options.add_decoders(target, decoders, level)
  if type(decoders) ~= "table" then error("decoders must be a table of functions by type name", level + 1) end
  local merged = copy(target.decoders or {})
  for name, decoder in pairs(decoders) do
    if type(name) ~= "string" then error('a decoder needs the name of a type, such as "numeric"', level + 1) end
    if name:find "%[%]$" then error("an array has no decoder of its own: name the type of its elements", level + 1) end
    local meant = types.misspelling_of(name)
    if meant then
      error(('no built-in type is named "%s": write "%s", or give a type of your own with its schema, as in '
        .. '"public.%s"'):format(name, meant, name), level + 1)
    end
    if decoder and type(decoder) ~= "function" then
      error(("the decoder of %s must be a function"):format(name), level + 1)
    end
    merged[types.ALIASES[name] or name] = decoder or nil
  end
  target.decoders = next(merged) and merged or nil
end

---@param given table the options of `moonshard.load`
---@return moonshard.Options
function options.of_engine(given)
  local made = copy(given)
  made.decoders = nil
  if given.decoders then options.add_decoders(made, given.decoders, 3) end
  return made
end

---@param inherited moonshard.ValueOptions the engine's
---@param given table
---@return moonshard.ValueOptions
function options.of_session(inherited, given)
  if type(given) ~= "table" then error("the options must be a table", 3) end
  local made = {
    decode = inherited.decode, bigint_as_string = inherited.bigint_as_string, decoders = inherited.decoders,
  }
  for name, value in pairs(given) do
    if name == "decoders" then
      options.add_decoders(made, value, 3)
    elseif IS_FLAG[name] then
      made[name] = value
    else
      error(("there is no option %q: a session has decode, decoders and bigint_as_string"):format(tostring(name)), 3)
    end
  end
  return made
end

return options
