-- Compares !ENCRYPT and !MASK with the data sources: their tables and columns must exist, and the keys must be right.
local catalog = require "moonshard.catalog"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local key_check = require "moonshard.exec.encryption.key_check"
local logical_relation = require "moonshard.catalog.logical_relation"
local protected_columns = require "moonshard.plan.analysis.protected_columns"

local function check_stored(rule, relation, fault)
  for _, stored in ipairs(rule.stored) do
    if not relation.column_named[stored.column] then
      return fault(rule, ('%s has no column "%s", in which !ENCRYPT stores "%s"'):format(rule.table, stored.column,
        rule.name))
    end
  end
end

---@return boolean exists
local function check_table(dispatcher, rules, tag, list, fault)
  local stored = introspect.catalog(dispatcher, rules, catalog.new()):get(list.schema, list.table)
  if not stored then return false end
  local encrypted = rules:encrypted_columns(list.schema, list.table)
  local logical = encrypted and logical_relation(encrypted, stored) or stored
  for _, rule in ipairs(list) do
    if not logical.column_named[rule.name] then
      fault(rule, protected_columns.no_such_column(tag, rule, logical))
    elseif rule.cipher then
      check_stored(rule, stored, fault)
    end
  end
  if list == encrypted then key_check.table(dispatcher, rules, list.schema, list.table) end
  return true
end

local function check_rule(dispatcher, rules, tag, all, fault)
  -- A name with capitals has two lists, which share their lines.
  local missing, found = {}, {}
  for _, list in pairs(all) do
    local ok, outcome = pcall(check_table, dispatcher, rules, tag, list, fault)
    if not ok then
      local _, message, sqlstate = errors.report(outcome)
      -- Other checks report a source that cannot be reached, and a missing table that a rule places.
      if not sqlstate:find "^08" then fault(list[1], message) end
    end
    local key = list[1].line .. " " .. list.table:lower()
    found[key] = found[key] or outcome or not rules:table(list.schema, list.table).implicit
    missing[key] = list
  end
  for key, list in pairs(missing) do
    if not found[key] then fault(list[1], ('%s names the table "%s", which does not exist'):format(tag, list.table)) end
  end
end

---@param engine moonshard.Engine
---@return { severity: string, line: integer, message: string }[]
return function(engine)
  local dispatcher, rules, findings = dispatchers.new(engine.pools), engine.rules, {}
  local function fault(rule, message)
    findings[#findings + 1] = { severity = "error", line = rule.line, message = message }
  end
  check_rule(dispatcher, rules, "!ENCRYPT", rules.encrypted, fault)
  check_rule(dispatcher, rules, "!MASK", rules.masked, fault)
  dispatcher:close()
  table.sort(findings, function(a, b) return a.line < b.line or a.line == b.line and a.message < b.message end)
  return findings
end
