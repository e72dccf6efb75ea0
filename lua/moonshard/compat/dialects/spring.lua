-- Translates the `spring.shardingsphere` part of a Spring Boot application file to ShardingSphere's own layout.
local groovy = require "moonshard.compat.groovy"
local tree = require "moonshard.compat.dialects.tree"
local word_set = require("moonshard.util.collections").word_set

local spring = {}

local entry_of, get = tree.entry, tree.get

-- The keys of these maps are names that the user chose.
local NAMED = word_set [[
  auditors autoTables childTables columns dataSourceGroups dataSources datasource encryptors keyGenerators
  loadBalancers maskAlgorithms masterSlaveRules shardingAlgorithms tables
]]
local LISTS = word_set "auditorNames bindingTables broadcastTables"
local VERSION_4_ROOTS = {
  sharding = "shardingRule", masterslave = "masterSlaveRule", encrypt = "encryptRule", shadow = "shadowRule",
}
local JAVA_ONLY = word_set "database enabled schema"

local function camel(key)
  return (key:gsub("[-_](%l)", string.upper))
end

-- `${NAME:default}` is Spring's placeholder. Capitals tell it from a Groovy expression.
local function with_placeholders(node)
  if not node.text then
    return tree.rebuild(node, function(entry)
      return entry_of(entry.key, with_placeholders(entry.value), entry.line)
    end)
  end
  local text = node.text:gsub("(%$?)%${(%u[%u%d_]*)(:?)([^}]*)}", function(dollar, name, colon, default)
    if dollar ~= "" or (colon == "" and default ~= "") then return nil end
    return "$${" .. name .. colon .. colon .. default .. "}"
  end)
  return text == node.text and node or tree.text(node.line, text)
end

-- Spring reads `sql: {show: true}` as the property `sql.show`.
local function flatten(node, prefix, into)
  for _, entry in ipairs(node.entries) do
    if entry.value.entries then
      flatten(entry.value, prefix .. entry.key .. ".", into)
    else
      into[#into + 1] = entry_of(prefix .. entry.key, with_placeholders(entry.value), entry.line)
    end
  end
  return into
end

local function respelt(node, has_names)
  local lists = {}
  return tree.rebuild(node, function(entry)
    if has_names then return entry_of(entry.key, respelt(entry.value), entry.line) end
    local key, value = camel(entry.key:match "^(.-)%[%d+%]$" or entry.key), entry.value
    if key == "props" and value.entries then return entry_of(key, tree.map(entry.line, flatten(value, "", {}))) end
    if not (entry.key:find "%]$" or LISTS[key] and value.text and not value.null) then
      return entry_of(key, respelt(value, NAMED[key]), entry.line)
    end
    if lists[key] then return table.insert(lists[key], value) end
    lists[key] = { value }
    return entry_of(key, tree.list(entry.line, lists[key]))
  end)
end

-- `names` says which of the sources exist, and in what order.
local function sources_of(node, report)
  local listed, common, entries, position = get(node, "names") or get(node, "name"), get(node, "common"), {}, {}
  for _, item in ipairs(listed and (listed.items or { listed }) or {}) do
    for _, name in ipairs(item.text and report:attempt(item.line, "names", groovy.expand, item.text) or {}) do
      position[name] = position[name] or #entries + 1
      entries[position[name]] = entry_of(name, tree.record(item.line))
    end
  end
  for _, entry in ipairs(node.entries or {}) do
    local is_source = entry.value ~= listed and entry.value ~= common
    if is_source and listed and not position[entry.key] then
      report:ignore(entry.line, "datasource." .. entry.key)
    elseif is_source then
      local source = tree.rename(with_placeholders(entry.value), { type = "dataSourceClassName" })
      for _, shared in ipairs(common and source.entries and common.entries or {}) do
        local key = shared.key == "type" and "dataSourceClassName" or shared.key
        if not get(source, key) then table.insert(source.entries, entry_of(key, with_placeholders(shared.value))) end
      end
      entries[position[entry.key] or #entries + 1] = entry_of(entry.key, source, entry.line)
    end
  end
  return tree.map(node.line, entries)
end

local function rules_of(node)
  if not node.entries then return node end
  local items = {}
  for i, entry in ipairs(node.entries) do
    items[i] = tree.tagged(entry.value, "!" .. entry.key:gsub("%u", "_%0"):upper(), entry.line)
  end
  return tree.list(node.line, items)
end

local function ignore_others(node, kept, prefix, report)
  for _, entry in ipairs(node.entries) do
    if entry.value ~= kept then report:ignore(entry.line, prefix .. entry.key) end
  end
end

---Any other file comes back as it is.
---@param root moonshard.YamlNode
---@param report moonshard.Report
---@return moonshard.YamlNode|nil file nil after a problem
function spring.translate(root, report)
  local outer = get(root, "spring")
  local own = get(outer, "shardingsphere") or get(root, "spring.shardingsphere")
  if outer and not own then
    return report:problem(outer.line, "this Spring Boot file has no spring.shardingsphere; "
      .. "load the file that its jdbc:shardingsphere: URL names")
  end
  if not own then return root end
  local is_nested = own == get(outer, "shardingsphere")
  ignore_others(root, is_nested and outer or own, "", report)
  if is_nested then ignore_others(outer, own, "spring.", report) end
  return tree.rebuild(respelt(own), function(entry)
    local key, value, line = entry.key, entry.value, entry.line
    if key == "datasource" then return entry_of("dataSources", sources_of(value, report), line) end
    if key == "rules" then return entry_of(key, rules_of(value), line) end
    if JAVA_ONLY[key] and (key ~= "schema" or value.entries) then return report:ignore(line, key) end
    return entry_of(VERSION_4_ROOTS[key] or key, value, line)
  end)
end

return spring
