-- Turns a plugin's fault into a failure of one statement, which names the plugin, its file and its line.
local errors = require "moonshard.util.errors"
local ffi = require "ffi"
local index_of = require("moonshard.util.collections").index_of

local plugin_errors = {}

---@param fn function
---@return string place `file:line` of its definition
function plugin_errors.place(fn)
  local info = debug.getinfo(fn, "S")
  return ("%s:%d"):format(info.source:match "^@(.*)" or info.short_src, info.linedefined)
end

---Passes a refusal on.
---@param fn function what raised
---@param caught any
---@return string text with a place in the function's own file
function plugin_errors.describe(fn, caught)
  if errors.is(caught) and caught.sqlstate == errors.sqlstate.refused then error(caught, 0) end
  local printable, text = pcall(tostring, caught)
  if not printable or type(text) ~= "string" then text = "a " .. type(caught) end
  local info = debug.getinfo(fn, "S")
  local short = info.short_src .. ":"
  if text:sub(1, #short) ~= short then return ("%s: %s"):format(plugin_errors.place(fn), text) end
  -- Lua cuts a long path short.
  return (info.source:match "^@(.*)" or info.short_src) .. text:sub(#short)
end

---@param title string
---@param fn function
---@param caught any the engine's own failures keep their code
function plugin_errors.raised(title, fn, caught)
  if errors.is(caught) then error(caught, 0) end
  errors.raise("plugin_failed", "%s failed: %s", title, plugin_errors.describe(fn, caught))
end

---@param title string
---@param fn function
---@param value any
---@param wanted string
function plugin_errors.returned(title, fn, value, wanted)
  local shown = type(value) == "nil" and "nil" or "a " .. type(value)
  errors.raise("plugin_failed", "%s failed: %s: it returned %s, not %s", title, plugin_errors.place(fn), shown, wanted)
end

local function is_text(value)
  return type(value) == "string"
end

local function is_key(value)
  if type(value) == "number" then return value % 1 == 0 and math.abs(value) < 2 ^ 53 end
  return type(value) == "string" or ffi.istype("int64_t", value) or ffi.istype("uint64_t", value)
end

local function is_offered(value, names)
  return value == nil or index_of(names, value) ~= nil
end

local TEXT = { fits = is_text, wanted = "a string" }
local CONTRACTS = {
  key_generator = { next = { fits = is_key, wanted = "an integer below 2^53, an int64 or a string" } },
  encryptor = { encrypt = TEXT, decrypt = TEXT },
  mask = { mask = TEXT },
  load_balancer = { choose = { fits = is_offered, wanted = "the name of an available replica or nil" } },
}

local function guarded(title, fn, contract)
  return function(argument)
    local ok, value = pcall(fn, argument)
    if not ok then plugin_errors.raised(title, fn, value) end
    if not contract.fits(value, argument) then plugin_errors.returned(title, fn, value, contract.wanted) end
    return value
  end
end

---Checks each call of the kinds whose callers take the answer on trust.
---@param kind string
---@param title string
---@param instance table
---@return table instance
function plugin_errors.guard(kind, title, instance)
  if not CONTRACTS[kind] then return instance end
  local checked = setmetatable({}, { __index = instance })
  for method, contract in pairs(CONTRACTS[kind]) do
    if type(instance[method]) == "function" then checked[method] = guarded(title, instance[method], contract) end
  end
  return checked
end

return plugin_errors
