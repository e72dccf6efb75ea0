-- A section of named `{type, props}` definitions, such as shardingAlgorithms, each backed by a plugin.
local form = require "moonshard.config.form"
local nearest = require "moonshard.nearest"
local registry = require "moonshard.registry"

---@class moonshard.Definition
---@field name string
---@field line integer
---@field plugin moonshard.Plugin
---@field props table<string, any> checked and converted

---@class moonshard.Definitions
---@field private noun string
---@field private names string[]
---@field private named table<string, moonshard.Definition|false> false once reported as unusable
---@field private report moonshard.Report
local Definitions = {}
Definitions.__index = Definitions

Definitions.form = form.map(form.record { type = form.required(form.string), props = form.map(form.string) })

local function define(kind, noun, entry, report)
  local record = entry.value
  if not (record and record.type) then return false end
  local plugin = registry.find(kind, record.type)
  if not plugin then
    report:problem(record.lines.type, 'no %s plugin is named "%s"%s', noun, record.type,
      nearest.advice(record.type, registry.names(kind)))
    return false
  end
  if record.faulty then return false end
  local given, lines = {}, {}
  for _, prop in ipairs(record.props or {}) do given[prop.name], lines[prop.name] = prop.value, prop.line end
  local values, problems = registry.check_props(plugin, given)
  for _, problem in ipairs(problems) do
    report:problem(lines[problem.name] or entry.line, '%s "%s": %s', noun, entry.name, problem.message)
  end
  return #problems == 0 and { name = entry.name, line = entry.line, plugin = plugin, props = values }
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
    self.report:problem(line, 'no %s is defined as "%s"%s', self.noun, name, nearest.advice(name, self.names))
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
