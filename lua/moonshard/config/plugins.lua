-- The `plugins` list: loads its modules into the file's own registry, and fixes the decorators and generators.
local collections = require "moonshard.util.collections"
local form = require "moonshard.config.form"
local paths = require "moonshard.config.paths"
local registry = require "moonshard.registry"
local suggest = require "moonshard.util.suggest"

local plugins = {}

---A decorator or generator with its instance's functions.
---@class moonshard.Rewriter
---@field kind string
---@field name string
---@field decorate? fun(ctx: moonshard.PluginContext)
---@field decorate_definition? fun(ctx: moonshard.PluginContext)
---@field generate? fun(ctx: moonshard.PluginContext, ...: any)
---@field logical_columns? function
---@field generators? moonshard.Rewriter[] of the pass that runs the generators which no plugin uses
---@field built_in? boolean
---@field standalone? boolean a generator that no plugin uses, and that therefore sees every statement

local ENTRY = form.record(form.add({ props = form.map(form.string) }, form.string, "file module name"))

plugins.form = form.list {
  read = function(node, report, path, line)
    if not node.text then return ENTRY.read(node, report, path, line) end
    local text = form.string.read(node, report, path, line)
    return text and { [(text:find "%.lua$" or text:find "/") and "file" or "module"] = text }
  end,
}

local REWRITERS = { "decorator", "token_generator", "parameter_rewriter" }
local IS_REWRITER = { decorator = true, token_generator = true, parameter_rewriter = true }

local function run_file(path)
  local chunk, complaint = loadfile(path)
  if not chunk then error(complaint, 0) end
  return chunk(path)
end

local function run_module(name)
  local ok, module = pcall(require, name)
  if ok then return module end
  -- Otherwise a reload after the repair would meet "previous error loading module".
  package.loaded[name] = nil
  error(tostring(module):match "^(module '.-' not found):" or module, 0)
end

local function registered(scope, name)
  local names = {}
  for _, kind in ipairs(REWRITERS) do
    local found, others = scope.find(kind, name), scope.names(kind)
    if found then return found end
    table.move(others, 1, #others, #names + 1, names)
  end
  error("no decorator or generator is registered by that name" .. suggest.advice(name, names), 0)
end

local function load_entry(entry, rules, listed)
  local scope = rules.plugins
  if entry.name then return registered(scope, entry.name) end
  local module
  if entry.file then module = run_file(paths.beside(rules.path, entry.file)) else module = run_module(entry.module) end
  if type(module) ~= "table" then error("it must return a plugin or a list of plugins", 0) end
  local list = module[1] and module or { module }
  for _, plugin in ipairs(list) do
    local ok, fault = pcall(scope.register, plugin)
    if not ok then error(fault, 0) end
    local identity = plugin.kind .. " " .. plugin.name:lower()
    if listed[identity] then error(("the list already has a %s"):format(registry.title(plugin)), 0) end
    listed[identity] = true
  end
  return list[1]
end

-- Gives the line and the props of each entry, by its first plugin.
local function load_all(items, rules, report)
  local settings, listed = {}, {}
  for _, item in ipairs(items) do
    local entry = item.value
    local written = entry.file or entry.module or entry.name
    if (entry.file and 1 or 0) + (entry.module and 1 or 0) + (entry.name and 1 or 0) ~= 1 then
      written = not entry.faulty and report:problem(item.line, "a plugin is listed by one of file, module and name")
    end
    local subject = ('plugin "%s"'):format(written)
    local plugin = written and report:attempt(item.line, subject, load_entry, entry, rules, listed)
    if plugin then
      settings[plugin] = { line = item.line, props = {} }
      for _, prop in ipairs(entry.props or {}) do settings[plugin].props[prop.name] = prop.value end
      if entry.props and not IS_REWRITER[plugin.kind] then
        report:problem(item.line, "the props of %s belong where its type is named", registry.title(plugin))
      end
    end
  end
  return settings
end

local function instantiate(plugin, given)
  local instance = registry.instantiate(plugin, given)
  local rewriter = { kind = plugin.kind, name = plugin.name, built_in = registry.is_built_in(plugin) }
  local methods = plugin.kind == "decorator" and { "decorate", "decorate_definition", "logical_columns" }
  for _, method in ipairs(methods or { "generate" }) do
    if type(instance[method]) == "function" then rewriter[method] = instance[method] end
  end
  if not (rewriter.decorate or rewriter.decorate_definition or rewriter.generate) then
    error(("%s has no %s function"):format(registry.title(plugin), methods and "decorate" or "generate"), 0)
  end
  return rewriter
end

local function comes_after_sharding(plugin)
  return collections.any(registry.as_list(plugin.after), function(name) return name:lower() == "sharding" end)
end

-- Generators that stand alone share one pass, as those of one decorator do.
local function add_pass(decorators, position, generators)
  if not generators[1] then return end
  local name = table.concat(collections.map(generators, function(generator) return generator.name end), ", ")
  table.insert(decorators, position, { kind = "decorator", name = name, generators = generators })
end

local function ordered_rewriters(scope)
  local all = {}
  for _, kind in ipairs(REWRITERS) do
    local list = scope.ordered(kind)
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

local function used_names(all, scope, line_of, report)
  local used = {}
  for _, plugin in ipairs(all) do
    for _, name in ipairs(registry.as_list(plugin.uses)) do
      used[name:lower()] = true
      if not (scope.find("token_generator", name) or scope.find("parameter_rewriter", name)) then
        report:problem(line_of(plugin), '%s uses "%s", which is no token generator or parameter rewriter',
          registry.title(plugin), name)
      end
    end
  end
  return used
end

---@param items { line: integer, value: table }[]
---@param rules moonshard.Rules
---@param report moonshard.Report
function plugins.apply(items, rules, report)
  local settings = load_all(items, rules, report)
  local function line_of(plugin)
    return settings[plugin] and settings[plugin].line or 1
  end
  local all = report:attempt(items[1] and items[1].line or 1, "plugins", ordered_rewriters, rules.plugins) or {}
  local used, early, late = used_names(all, rules.plugins, line_of, report), {}, {}
  for _, plugin in ipairs(all) do
    local given, name = settings[plugin] and settings[plugin].props, plugin.name:lower()
    local rewriter = report:attempt(line_of(plugin), "plugins", instantiate, plugin, given)
    if rewriter and plugin.kind == "decorator" then
      table.insert(rules.decorators, rewriter)
    elseif rewriter then
      if rules.generators[name] then report:problem(line_of(plugin), 'two generators are named "%s"', plugin.name) end
      rules.generators[name], rewriter.standalone = rewriter, not (used[name] or rewriter.built_in)
      if rewriter.standalone then table.insert(comes_after_sharding(plugin) and late or early, rewriter) end
    end
  end
  add_pass(rules.decorators, 1, early)
  add_pass(rules.decorators, #rules.decorators + 1, late)
end

return plugins
