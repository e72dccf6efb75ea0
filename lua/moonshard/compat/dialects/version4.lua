-- Translates ShardingSphere 4.x's roots to the 5.x rules. What it does not know, it leaves for the forms to report.
local tree = require "moonshard.compat.dialects.tree"

local version4 = {}

local entry_of, get = tree.entry, tree.get

local STRATEGIES = {
  databaseStrategy = true, tableStrategy = true, defaultDatabaseStrategy = true, defaultTableStrategy = true,
}
local ALGORITHM_KEYS = {
  inline = "algorithmExpression", standard = "preciseAlgorithmClassName",
  complex = "algorithmClassName", hint = "algorithmClassName",
}
local GROUP_KEYS = { masterDataSourceName = "writeDataSourceName", slaveDataSourceNames = "readDataSourceNames" }
local CIPHER_PROPS = { ["query.with.cipher.column"] = true, ["query-with-cipher-column"] = true }

local function dashed(props)
  return props and tree.rebuild(props, function(prop)
    return entry_of((prop.key:gsub("%.", "-")), prop.value, prop.line)
  end)
end

local function define(list, name, line, type_node, props)
  list[#list + 1] = entry_of(name, tree.record(line, entry_of("type", type_node), entry_of("props", props)))
  return tree.text(line, name)
end

local function append(node, entry)
  if node.entries then node.entries[#node.entries + 1] = entry end
end

local function listing(key, entries)
  return entries[1] and entry_of(key, tree.map(entries[1].line, entries))
end

local Translation = {}
Translation.__index = Translation

function Translation:algorithm(kind, given, name)
  local line = given.line
  if kind == "inline" then
    return define(self.algorithms, name, line, tree.text(line, "INLINE"),
      tree.record(line, entry_of("algorithm-expression", given)))
  end
  return define(self.algorithms, name, line, tree.text(line, "CLASS_BASED"),
    tree.record(line, entry_of("strategy", tree.text(line, kind:upper())), entry_of("algorithmClassName", given)))
end

-- 4.x writes the algorithm inside the strategy. It gets the strategy's path for a name.
function Translation:strategy(node, name)
  return tree.rebuild(node, function(choice)
    local kind = choice.key
    local wanted = ALGORITHM_KEYS[kind]
    if not wanted then return choice end
    if not get(choice.value, wanted) then
      return self.report:problem(choice.line, "%s.%s.%s is required", name, kind, wanted)
    end
    return entry_of(kind == "inline" and "standard" or kind, tree.rebuild(choice.value, function(entry)
      -- 4.x names one class for = and another for ranges. The plugin that replaces the first answers both.
      if entry.key == "rangeAlgorithmClassName" then return self.report:ignore(entry.line, name .. "." .. entry.key) end
      if entry.key ~= wanted then return entry end
      return entry_of("shardingAlgorithmName", self:algorithm(kind, entry.value, name))
    end), choice.line)
  end)
end

-- A table's generator takes the column or the type that it lacks from the default one.
function Translation:key_strategy(node, name)
  if not node.entries then return node end
  local strategy = tree.rebuild(node, function(entry)
    return entry.key ~= "type" and entry.key ~= "props" and entry or nil
  end)
  local origin = (get(node, "type") or get(node, "props")) and node or self.default_generator or node
  append(strategy, entry_of("keyGeneratorName", define(self.generators, name, origin.line,
    get(origin, "type") or tree.text(origin.line, "SNOWFLAKE"), dashed(get(origin, "props")))))
  if not get(node, "column") then append(strategy, entry_of("column", get(self.default_generator, "column"))) end
  return strategy
end

function Translation:table(listed)
  return entry_of(listed.key, tree.rebuild(listed.value, function(entry)
    local key, value, name = entry.key, entry.value, listed.key .. "." .. entry.key
    if STRATEGIES[key] then return entry_of(key, self:strategy(value, name), entry.line) end
    if key == "keyGeneratorColumnName" then
      key, value = "keyGenerator", tree.record(entry.line, entry_of("column", value))
    end
    if key ~= "keyGenerator" then return entry end
    return entry_of("keyGenerateStrategy", self:key_strategy(value, name), entry.line)
  end), listed.line)
end

function Translation:group(name, node, line)
  local group = tree.rebuild(tree.rename(node, GROUP_KEYS), function(entry)
    local key = entry.key
    if key == "name" or key == "props" or key == "loadBalanceAlgorithmType" then return nil end
    return entry
  end)
  local balancer = get(node, "loadBalanceAlgorithmType")
  if balancer then
    local defined = define(self.balancers, name, balancer.line, balancer, get(node, "props"))
    append(group, entry_of("loadBalancerName", defined))
  end
  table.insert(self.groups, entry_of(name, group, line))
end

function Translation:encrypt(entry)
  local function encryptor(listed)
    return entry_of(listed.key, tree.rebuild(listed.value, function(part)
      return part.key == "props" and entry_of("props", dashed(part.value), part.line) or part
    end), listed.line)
  end
  local rule = tree.rebuild(entry.value, function(part)
    if part.key ~= "encryptors" then return part end
    return entry_of(part.key, tree.rebuild(part.value, encryptor), part.line)
  end)
  table.insert(self.rules, tree.tagged(rule, "!ENCRYPT", entry.line))
end

function Translation:sharding_part(entry)
  local key, value, line = entry.key, entry.value, entry.line
  if value.null then return nil end
  if key == "tables" then
    return entry_of(key, tree.rebuild(value, function(listed) return self:table(listed) end), line)
  elseif STRATEGIES[key] then
    return entry_of(key, self:strategy(value, key), line)
  elseif key == "defaultKeyGenerator" then
    if value.entries and not get(value, "column") then return nil end
    return entry_of("defaultKeyGenerateStrategy", self:key_strategy(value, key), line)
  elseif key == "defaultKeyGeneratorClassName" and (value.text or ""):find "%.DefaultKeyGenerator$" then
    self.report:ignore(line, key)
  elseif key == "defaultDataSourceName" then
    table.insert(self.rules, tree.map(line, { entry_of("defaultDataSource", value, line) }, "!SINGLE"))
  elseif key == "masterSlaveRules" and value.entries then
    for _, group in ipairs(value.entries) do self:group(group.key, group.value, group.line) end
  elseif key == "encryptRule" then
    self:encrypt(entry)
  else
    return entry
  end
end

function Translation:sharding(entry)
  self.default_generator = get(entry.value, "defaultKeyGenerator")
  local rule = tree.rebuild(entry.value, function(part) return self:sharding_part(part) end)
  append(rule, listing("shardingAlgorithms", self.algorithms))
  append(rule, listing("keyGenerators", self.generators))
  table.insert(self.rules, tree.tagged(rule, "!SHARDING", entry.line))
end

function Translation:root_part(entry)
  local key, value = entry.key, entry.value
  if key == "shardingRule" then
    self:sharding(entry)
  elseif key == "encryptRule" then
    self:encrypt(entry)
  elseif key == "masterSlaveRule" then
    local name = get(value, "name")
    if not value.null then self:group(name and name.text or "ms_ds", value, entry.line) end
  elseif key == "dataSource" then
    return entry_of("dataSources", tree.record(entry.line, entry_of("ds", value, entry.line)))
  elseif key == "rules" and value.items then
    table.move(value.items, 1, #value.items, #self.rules + 1, self.rules)
  elseif key == "props" then
    return entry_of(key, tree.rebuild(value, function(prop)
      if not CIPHER_PROPS[prop.key] then return prop end
      self.queries_cipher = entry_of("queryWithCipherColumn", prop.value, prop.line)
    end), entry.line)
  else
    return entry
  end
end

-- Until 5.0.0 this switch of the encrypt rule was among the file's props.
function Translation:move_cipher_switch()
  for i, rule in ipairs(self.queries_cipher and self.rules or {}) do
    if rule.tag == "!ENCRYPT" and not get(rule, "queryWithCipherColumn") then
      self.rules[i] = tree.rebuild(rule, function(entry) return entry end)
      append(self.rules[i], self.queries_cipher)
    end
  end
end

---A 5.x file comes back with the same content.
---@param root moonshard.YamlNode
---@param report moonshard.Report
---@return moonshard.YamlNode
function version4.translate(root, report)
  local self = setmetatable({
    report = report, rules = {}, algorithms = {}, generators = {}, groups = {}, balancers = {},
  }, Translation)
  local file = tree.rebuild(root, function(entry) return self:root_part(entry) end)
  if self.groups[1] then
    local line = self.groups[1].line
    local rule = tree.record(line, listing("dataSourceGroups", self.groups), listing("loadBalancers", self.balancers))
    table.insert(self.rules, tree.tagged(rule, "!READWRITE_SPLITTING", line))
  end
  self:move_cipher_switch()
  if self.rules[1] then append(file, entry_of("rules", tree.list(self.rules[1].line, self.rules))) end
  return file
end

return version4
