-- Holds the registered plugins, orders them and makes their instances.
local errors = require "moonshard.errors"
local nearest = require "moonshard.nearest"
local props = require "moonshard.props"

local registry = {}

---@class moonshard.Plugin
---@field kind "algorithm"|"key_generator"|"token_generator"|"parameter_rewriter"|"decorator"|"encryptor"|"mask"
---@field name string
---@field props? table<string, moonshard.PropSchema> without it, props are passed on unchecked
---@field new? fun(props: table, ...: any): table
---@field before? string|string[] plugins of the same kind that must come later
---@field after? string|string[] plugins of the same kind that must come earlier
---@field [string] any

local KINDS = { "algorithm", "key_generator", "token_generator", "parameter_rewriter", "decorator", "encryptor", "mask" }
local NEEDS_NEW = { algorithm = true, key_generator = true, encryptor = true, mask = true }

local shelves = {}
for _, kind in ipairs(KINDS) do shelves[kind] = { list = {}, named = {}, ordered = nil } end

local function shelf_of(kind)
  return shelves[kind] or error(("unknown plugin kind %s"):format(kind), 3)
end

local function as_list(names)
  return type(names) == "table" and names or { names }
end

local function fault_of(plugin)
  local shelf = shelves[plugin.kind]
  if not shelf then
    return ('unknown kind "%s"%s'):format(plugin.kind, nearest.advice(tostring(plugin.kind), KINDS))
  end
  if (plugin.new ~= nil or NEEDS_NEW[plugin.kind]) and type(plugin.new) ~= "function" then
    return "new must be a function"
  end
  for _, side in ipairs { "before", "after" } do
    for _, name in ipairs(as_list(plugin[side])) do
      if type(name) ~= "string" then return side .. " must be a name or a list of names" end
    end
  end
  if (shelf.named[plugin.name:lower()] or plugin) ~= plugin then
    return ("another %s has that name"):format(plugin.kind)
  end
  if plugin.props == nil then return nil end
  if type(plugin.props) ~= "table" then return "props must be a table" end
  return props.fault(plugin.props)
end

---Raises a plain error on a malformed plugin. Registering the same table again does nothing.
---@param plugin moonshard.Plugin
---@return moonshard.Plugin
function registry.register(plugin)
  if type(plugin) ~= "table" or type(plugin.name) ~= "string" or plugin.name == "" then
    error("a plugin is a table with a kind and a name", 2)
  end
  local fault = fault_of(plugin)
  if fault then error(('plugin "%s": %s'):format(plugin.name, fault), 2) end
  local shelf, name = shelves[plugin.kind], plugin.name:lower()
  if not shelf.named[name] then
    shelf.named[name], shelf.list[#shelf.list + 1], shelf.ordered = plugin, plugin, nil
  end
  return plugin
end

---@param kind string
---@param name string in any case
---@return moonshard.Plugin|nil
function registry.find(kind, name)
  return shelf_of(kind).named[name:lower()]
end

---@param kind string
---@return string[] names in order of registration
function registry.names(kind)
  local names = {}
  for i, plugin in ipairs(shelf_of(kind).list) do names[i] = plugin.name end
  return names
end

local function predecessors_in(shelf)
  local predecessors = {}
  for _, plugin in ipairs(shelf.list) do predecessors[plugin] = {} end
  for _, plugin in ipairs(shelf.list) do
    for _, name in ipairs(as_list(plugin.after)) do
      local earlier = shelf.named[name:lower()]
      if earlier then table.insert(predecessors[plugin], earlier) end
    end
    for _, name in ipairs(as_list(plugin.before)) do
      local later = shelf.named[name:lower()]
      if later then table.insert(predecessors[later], plugin) end
    end
  end
  return predecessors
end

local function sort(shelf)
  local predecessors, ordered, placed, path, depth_of = predecessors_in(shelf), {}, {}, {}, {}
  local function place(plugin)
    if placed[plugin] then return end
    path[#path + 1] = plugin.name
    if depth_of[plugin] then
      local cycle = table.concat(path, " after ", depth_of[plugin])
      errors.raise("bad_rules", "the %s plugins cannot be ordered: %s", plugin.kind, cycle)
    end
    depth_of[plugin] = #path
    for _, earlier in ipairs(predecessors[plugin]) do place(earlier) end
    path[#path], placed[plugin], ordered[#ordered + 1] = nil, true, plugin
  end
  for _, plugin in ipairs(shelf.list) do place(plugin) end
  return ordered
end

---Orders by `before` and `after`, else by registration. A name that is not registered constrains nothing.
---@param kind string
---@return moonshard.Plugin[] plugins not to be changed; a new list once another plugin is registered
function registry.ordered(kind)
  local shelf = shelf_of(kind)
  shelf.ordered = shelf.ordered or sort(shelf)
  return shelf.ordered
end

---@param plugin moonshard.Plugin
---@param given table<string, any>|nil
---@return table<string, any> values converted, with defaults filled in
---@return { name: string, message: string }[] problems
function registry.check_props(plugin, given)
  if not plugin.props then return given or {}, {} end
  return props.check(plugin.props, given or {})
end

---Checks the props and calls `new(props, ...)`. A plugin without `new` is its own instance.
---@param plugin moonshard.Plugin
---@param given table<string, any>|nil
---@param ... any
---@return table
function registry.instantiate(plugin, given, ...)
  local values, problems = registry.check_props(plugin, given)
  local title = ('%s "%s"'):format(plugin.kind:gsub("_", " "), plugin.name)
  if #problems > 0 then
    local messages = {}
    for i, problem in ipairs(problems) do messages[i] = problem.message end
    errors.raise("bad_rules", "%s: %s", title, table.concat(messages, "; "))
  end
  if not plugin.new then return plugin end
  local ok, instance = pcall(plugin.new, values, ...)
  if not ok then errors.raise("bad_rules", "%s: %s", title, tostring(instance)) end
  if type(instance) ~= "table" then errors.raise("bad_rules", "%s: new must return a table", title) end
  return instance
end

return registry
