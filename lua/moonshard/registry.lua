-- Holds the registered plugins, orders them and makes their instances.
local errors = require "moonshard.util.errors"
local map = require("moonshard.util.collections").map
local plugin_errors = require "moonshard.util.plugin_errors"
local props = require "moonshard.util.props"
local suggest = require "moonshard.util.suggest"

local KINDS = {
  "algorithm", "key_generator", "token_generator", "parameter_rewriter", "decorator", "encryptor", "mask",
  "load_balancer",
}
-- The kinds that the rules name by `type`. The others rewrite statements.
local NEEDS_NEW = { algorithm = true, key_generator = true, encryptor = true, mask = true, load_balancer = true }

local built_in = {}

local function as_list(names)
  return type(names) == "table" and names or { names }
end

local function fault_of(plugin, shelf)
  if not shelf then
    return ('unknown kind "%s"%s'):format(plugin.kind, suggest.advice(tostring(plugin.kind), KINDS))
  end
  if (plugin.new ~= nil or NEEDS_NEW[plugin.kind]) and type(plugin.new) ~= "function" then
    return "new must be a function"
  end
  for _, side in ipairs { "before", "after", "uses" } do
    for _, name in ipairs(as_list(plugin[side])) do
      if type(name) ~= "string" then return side .. " must be a name or a list of names" end
    end
  end
  local taken = shelf.named[plugin.name:lower()]
  if built_in[taken] and taken ~= plugin and not NEEDS_NEW[plugin.kind] then
    return "the engine's own rewriting has that name"
  end
  if plugin.props == nil then return nil end
  if type(plugin.props) ~= "table" then return "props must be a table" end
  return props.fault(plugin.props)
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

-- Each plugin moves ahead of the built-in ones that it need not follow.
local function ahead_of_built_ins(ordered, predecessors)
  local stage_of, position, stages = {}, {}, 0
  for i, plugin in ipairs(ordered) do
    if built_in[plugin] then stages = stages + 1 end
    stage_of[plugin], position[plugin] = built_in[plugin] and stages or 0, i
    for _, earlier in ipairs(predecessors[plugin]) do
      stage_of[plugin] = math.max(stage_of[plugin], stage_of[earlier])
    end
  end
  table.sort(ordered, function(a, b)
    if stage_of[a] ~= stage_of[b] then return stage_of[a] < stage_of[b] end
    return position[a] < position[b]
  end)
  return ordered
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
  return ahead_of_built_ins(ordered, predecessors)
end

local function new_registry()
  ---@class moonshard.Registry
  local self = {}
  local shelves = {}
  for _, kind in ipairs(KINDS) do shelves[kind] = { list = {}, named = {} } end

  local function shelf_of(kind)
    return shelves[kind] or error(("unknown plugin kind %s"):format(kind), 3)
  end

  ---Raises a plain error on a malformed plugin. One of the same kind and name is replaced, for later loads.
  ---@param plugin moonshard.Plugin
  ---@return moonshard.Plugin
  function self.register(plugin)
    if type(plugin) ~= "table" or type(plugin.name) ~= "string" or plugin.name == "" then
      error("a plugin is a table with a kind and a name", 2)
    end
    local shelf, name = shelves[plugin.kind], plugin.name:lower()
    local fault = fault_of(plugin, shelf)
    if fault then error(('plugin "%s": %s'):format(plugin.name, fault), 2) end
    local position = 1
    while shelf.list[position] ~= shelf.named[name] do position = position + 1 end
    shelf.named[name], shelf.list[position] = plugin, plugin
    return plugin
  end

  ---@param kind string
  ---@param name string in any case
  ---@return moonshard.Plugin|nil
  function self.find(kind, name)
    return shelf_of(kind).named[name:lower()]
  end

  ---@param kind string
  ---@return string[] names in order of registration
  function self.names(kind)
    return map(shelf_of(kind).list, function(plugin) return plugin.name end)
  end

  ---Orders by `before` and `after`, else by registration. A name that is not registered constrains nothing.
  ---@param kind string
  ---@return moonshard.Plugin[]
  function self.ordered(kind)
    return sort(shelf_of(kind))
  end

  ---@return moonshard.Registry copy for one rules file to add to
  function self.copy()
    local copy = new_registry()
    for _, kind in ipairs(KINDS) do
      for _, plugin in ipairs(shelves[kind].list) do copy.register(plugin) end
    end
    return copy
  end

  return self
end

---The global registry.
---@class moonshard.GlobalRegistry: moonshard.Registry
local registry = new_registry()

registry.as_list = as_list

---@param plugin moonshard.Plugin
function registry.register_built_in(plugin)
  built_in[registry.register(plugin)] = true
end

---@param plugin moonshard.Plugin
---@return boolean
function registry.is_built_in(plugin)
  return built_in[plugin] == true
end

---@param plugin { kind: string, name: string }
---@return string title as in messages
function registry.title(plugin)
  return ('%s "%s"'):format(plugin.kind:gsub("_", " "), plugin.name)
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
  local title = registry.title(plugin)
  if #problems > 0 then
    local messages = map(problems, function(problem) return problem.message end)
    errors.raise("bad_rules", "%s: %s", title, table.concat(messages, "; "))
  end
  if not plugin.new then return plugin end
  local ok, instance = pcall(plugin.new, values, ...)
  if not ok then errors.raise("bad_rules", "%s: %s", title, tostring(instance)) end
  if type(instance) ~= "table" then errors.raise("bad_rules", "%s: new must return a table", title) end
  return built_in[plugin] and instance or plugin_errors.guard(plugin.kind, title, instance)
end

return registry
