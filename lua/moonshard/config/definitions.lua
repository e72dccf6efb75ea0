-- A section of named `{type, props}` definitions, such as shardingAlgorithms, each backed by a plugin.
local form = require "moonshard.config.form"
local lua_type = require "moonshard.config.lua_type"
local registry = require "moonshard.registry"
local suggest = require "moonshard.util.suggest"

---@class moonshard.Definition
---@field name string
---@field line integer
---@field plugin moonshard.Plugin
---@field props table<string, any> checked and converted
---@field given table<string, string> the props that the file sets

---@class moonshard.Definitions
---@field private noun string
---@field private names string[]
---@field private named table<string, moonshard.Definition|false> false once reported as unusable
---@field private report moonshard.Report
local Definitions = {}
Definitions.__index = Definitions

Definitions.form = form.map(form.record { type = form.required(form.string), props = form.map(form.string) })

local HOW_TO_WRITE = ' (to write it in Lua, list under "plugins:" a file that returns '
  .. '{ kind = "%s", name = "%s", new = function(props) ... end }; see docs/plugins.md)'

-- A Java class is known by its full name or its simple one.
local function plugin_named(kind, name, line, report)
  local simple = name:match "[^.$]*$"
  local plugin = report.plugins.find(kind, name) or report.plugins.find(kind, simple)
  return plugin or report:problem(line, 'no %s plugin is named "%s"%s%s', kind:gsub("_", " "), name,
    suggest.advice(simple, report.plugins.names(kind)), HOW_TO_WRITE:format(kind, simple))
end

local function plugin_of(kind, record, given, lines, report)
  local line, special = record.lines.type, kind == "algorithm" and record.type:upper()
  local needed = special == "LUA" and "source" or special == "CLASS_BASED" and "algorithmClassName"
  if not needed then return plugin_named(kind, record.type, line, report) end
  if not given[needed] then return report:problem(line, 'the type %s needs the prop "%s"', special, needed) end
  if special == "LUA" then return lua_type.plugin(given.source, lines.source, report) end
  local plugin = plugin_named(kind, given[needed], lines[needed], report)
  given.algorithmClassName, given.strategy = nil, nil
  return plugin
end

local function define(kind, noun, entry, report)
  local record = entry.value
  if not (record and record.type) then return false end
  local given, lines = {}, {}
  for _, prop in ipairs(record.props or {}) do given[prop.name], lines[prop.name] = prop.value, prop.line end
  local plugin = plugin_of(kind, record, given, lines, report)
  if not plugin or record.faulty then return false end
  local values, problems = registry.check_props(plugin, given)
  for _, problem in ipairs(problems) do
    report:problem(lines[problem.name] or entry.line, '%s "%s": %s', noun, entry.name, problem.message)
  end
  return #problems == 0 and { name = entry.name, line = entry.line, plugin = plugin, props = values, given = given }
end

---@param kind string of plugin
---@param entries moonshard.Entry[]|nil
---@param report moonshard.Report
---@return moonshard.Definitions
function Definitions.read(kind, entries, report)
  local self = setmetatable({ noun = kind:gsub("_", " "), names = {}, named = {}, report = report }, Definitions)
  for i, entry in ipairs(entries or {}) do
    self.names[i], self.named[entry.name] = entry.name, define(kind, self.noun, entry, report)
  end
  return self
end

---@param name string
---@param line integer where it is used
---@return moonshard.Definition|nil definition nil after a problem
function Definitions:find(name, line)
  if self.named[name] == nil then
    self.report:problem(line, 'no %s is defined as "%s"%s', self.noun, name, suggest.advice(name, self.names))
  end
  return self.named[name] or nil
end

---@param definition moonshard.Definition
---@param subject string how problems start
---@param method string a function that the instance must have
---@param ... any for the plugin's `new`
---@return table|nil instance nil after a problem
function Definitions:instantiate(definition, subject, method, ...)
  local plugin = definition.plugin
  local instance = self.report:attempt(definition.line, subject, registry.instantiate, plugin, definition.props, ...)
  if not instance or type(instance[method]) == "function" then return instance end
  return self.report:problem(definition.line, '%s: plugin "%s" gave no %s function', subject, plugin.name, method)
end

return Definitions
