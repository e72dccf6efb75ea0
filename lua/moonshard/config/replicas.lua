-- The !READWRITE_SPLITTING rule: a primary and its replicas become one data source, under the group's name.
local Definitions = require "moonshard.config.definitions"
local addresses = require "moonshard.config.addresses"
local copy = require("moonshard.util.collections").copy
local form = require "moonshard.config.form"
local groovy = require "moonshard.compat.groovy"
local tree = require "moonshard.compat.dialects.tree"

local replicas = { tag = "!READWRITE_SPLITTING" }

---What a group adds to its primary's `moonshard.Source`.
---@class moonshard.Group
---@field primary string the name under which the primary was declared
---@field replicas moonshard.Source[]
---@field balancer { plugin: moonshard.Plugin, props: table }

local NAME_LIST = form.list(form.string)
local NAMES = {
  read = function(node, ...)
    return NAME_LIST.read(node.text and not node.null and tree.list(node.line, { node }) or node, ...)
  end,
}
local DISCOVERY = form.unsupported "finding the primary by database discovery is"

local function with_members(fields)
  form.add(fields, form.string, "writeDataSourceName write-data-source-name")
  form.add(fields, NAMES, "readDataSourceNames read-data-source-names")
  return form.add(fields, DISCOVERY, "autoAwareDataSourceName auto-aware-data-source-name")
end

local MEMBERS = form.record(with_members {})
local GROUPS = form.map(form.record(with_members {
  staticStrategy = MEMBERS,
  dynamicStrategy = DISCOVERY,
  type = form.scalar { type = "string", one_of = { "Static", "Dynamic" } },
  props = MEMBERS,
  loadBalancerName = form.string,
  transactionalReadQueryStrategy = form.scalar { type = "string", one_of = { "PRIMARY", "FIXED", "DYNAMIC" } },
  name = form.ignored,
}))

replicas.form = form.record { dataSourceGroups = GROUPS, dataSources = GROUPS, loadBalancers = Definitions.form }

local IN_TRANSACTION = "%s: reads in a transaction always go to the primary"

-- 5.1 to 5.3 put the treatment of transactions into the balancer's type.
local function without_transaction_types(entries, report)
  for _, entry in ipairs(entries or {}) do
    local given = entry.value and entry.value.type and entry.value.type:upper() or ""
    local plain = given:match "^TRANSACTION_(.+)" or given:match "^FIXED_REPLICA_(.+)"
    if plain and not report.plugins.find("load_balancer", given) then
      report:warn(entry.value.lines.type, IN_TRANSACTION, given)
      entry.value.type = plain
    end
  end
  return entries
end

local Loader = {}
Loader.__index = Loader

function Loader:expand(text, line)
  return self.report:attempt(line, "data source names", groovy.expand, text) or {}
end

function Loader:balancer(record, line)
  local name = record.loadBalancerName
  if name and self.has_balancers then return self.balancers:find(name, record.lines.loadBalancerName) end
  local plugin = name and self.report.plugins.find("load_balancer", name)
  if name and not plugin then
    self.report:warn(record.lines.loadBalancerName, 'no load balancer is defined as "%s", so ROUND_ROBIN is used', name)
  end
  plugin = plugin or self.report.plugins.find("load_balancer", "ROUND_ROBIN")
  return { name = plugin.name, line = line, plugin = plugin, props = {} }
end

function Loader:claim(name, group, line)
  local owner = self.group_of[name]
  if owner and owner ~= group then
    return self.report:problem(line, 'data source "%s" is already in group "%s"', name, owner)
  end
  if not self.rules:check_source(name, line, self.report) then return nil end
  self.group_of[name] = group
  return self.rules.source_named[name]
end

function Loader:add(name, line, primary_item, replica_items, definition)
  local primary, members, names, seen = self:claim(primary_item.value, name, primary_item.line), {}, {}, {}
  for _, item in ipairs(replica_items) do
    local member = not seen[item.value] and self:claim(item.value, name, item.line)
    if member then members[#members + 1], names[#names + 1], seen[item.value] = member, member.name, true end
    if member and member ~= primary then addresses.make_replica(member) end
  end
  if not primary then return end
  if self.taken[name] or (self.rules.source_named[name] and name ~= primary.name) then
    return self.report:problem(line, 'group "%s" has the name of another data source', name)
  end
  local source = copy(primary)
  source.name, self.taken[name] = name, true
  self.source_for[primary.name] = source
  if not (definition and self.balancers:instantiate(definition, ('group "%s"'):format(name), "choose", names)) then
    return
  end
  source.group = {
    primary = primary.name, replicas = members,
    balancer = { plugin = definition.plugin, props = definition.props },
  }
end

local function members_of(record)
  local given = record.staticStrategy or record.props or record
  local key = given.lines.writeDataSourceName and "writeDataSourceName" or "write-data-source-name"
  return given[key], given.lines[key], given.readDataSourceNames or given["read-data-source-names"] or {}
end

-- `rw_${0..1}` makes two groups. The first takes the first name of each of its expressions, the second the next.
function Loader:add_all(entry)
  local record, report = entry.value, self.report
  local written, line, read_items = members_of(record)
  if not written then return report:problem(entry.line, 'group "%s" needs a writeDataSourceName', entry.name) end
  if (record.transactionalReadQueryStrategy or "PRIMARY") ~= "PRIMARY" then
    report:warn(record.lines.transactionalReadQueryStrategy, IN_TRANSACTION, record.transactionalReadQueryStrategy)
  end
  local groups, primaries, shares = self:expand(entry.name, entry.line), self:expand(written, line), {}
  if #primaries ~= #groups then
    return report:problem(line, '"%s" needs one primary for each group, and names %d', entry.name, #primaries)
  end
  for i = 1, #groups do shares[i] = {} end
  for _, item in ipairs(groups[1] and read_items or {}) do
    local names = self:expand(item.value, item.line)
    if groups[2] and #names ~= #groups then
      return report:problem(item.line, '"%s" must give one name for each of the %d groups', item.value, #groups)
    end
    for i, name in ipairs(names) do table.insert(shares[groups[2] and i or 1], { value = name, line = item.line }) end
  end
  local definition = self:balancer(record, entry.line)
  for i, name in ipairs(groups) do
    self:add(name, entry.line, { value = primaries[i], line = line }, shares[i], definition)
  end
end

---Comes before the rules that name data sources.
---@param section moonshard.Record
---@param rules moonshard.Builder
---@param report moonshard.Report
function replicas.apply(section, rules, report)
  local loader = setmetatable({
    rules = rules, report = report, group_of = {}, source_for = {}, taken = {},
    balancers = Definitions.read("load_balancer", without_transaction_types(section.loadBalancers, report), report),
    has_balancers = (section.loadBalancers or {})[1] ~= nil,
  }, Loader)
  for _, key in ipairs { "dataSourceGroups", "dataSources" } do
    for _, entry in ipairs(section[key] or {}) do
      if entry.value and not entry.value.faulty then loader:add_all(entry) end
    end
  end
  local sources = {}
  for _, source in ipairs(rules.sources) do
    sources[#sources + 1] = loader.source_for[source.name] or not loader.group_of[source.name] and source or nil
  end
  rules:regroup(sources, loader.group_of)
end

return replicas
