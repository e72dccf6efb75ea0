-- The !SINGLE rule: tables that live whole on one data source.
local Rules = require "moonshard.topology.rules"
local form = require "moonshard.config.form"
local names = require "moonshard.topology.names"

local single = { tag = "!SINGLE" }

single.form = form.record { tables = form.list(form.string), defaultDataSource = form.string }

---Splits `source.schema.table` or `source.table`; the latter stands for any schema.
local function split(text, rules)
  local source, name = text:match "^(.+)%.([^.]+)$"
  if not source or rules.source_named[source] then return source, "*", name end
  local shorter, schema = source:match "^(.+)%.([^.]+)$"
  return shorter or source, schema or "*", name
end

---Whether a bare name on that source means this schema.
local function is_default_schema(source, schema)
  return names.fold(schema) == names.fold((source.options.currentSchema or "public"):match "[^,]*")
end

local function add_table(source, schema, name, line, rules, report)
  if not rules:reserve_nodes(1, line, report) then return end
  local spellings = rules:add_table({
    kind = "single", name = schema == "*" and name or schema .. "." .. name, line = line,
    places = { { source = source, table = name } },
  }, report)
  if not is_default_schema(rules.source_named[source], schema) then return end
  for _, spelling in ipairs(spellings) do rules:cover(Rules.UNQUALIFIED, spelling.table, line, report) end
end

local function warn_undiscovered(item, source, report)
  report:warn(item.line, '"%s" does not say which data source holds a table, so "%s" is assumed; '
    .. "list the tables that are elsewhere by name", item.value, source)
end

---Loading opens no connection, so `ds_1.*.*` cannot list tables. It says where to look for a table that has no rule.
local function add_wildcard(source, schema, item, rules, report)
  local scopes = schema == "*" and { Rules.ANY } or { schema, names.fold(schema) }
  if is_default_schema(rules.source_named[source], schema) then scopes[#scopes + 1] = Rules.UNQUALIFIED end
  for _, scope in ipairs(scopes) do
    local rival = rules.homes[scope]
    if not rival or source == rules.default_source then rules.homes[scope] = source end
    if rival and rival ~= source then warn_undiscovered(item, rules.homes[scope], report) end
  end
end

local function add_item(item, rules, report)
  local source, schema, name = split(item.value, rules)
  if not source then
    return report:problem(item.line, '"%s" must be written source.schema.table or source.table', item.value)
  end
  if source == "*" then
    if #rules.sources > 1 then warn_undiscovered(item, rules.default_source, report) end
  elseif not rules:check_source(source, item.line, report) then
    return
  elseif name == "*" then
    add_wildcard(source, schema, item, rules, report)
  else
    add_table(source, schema, name, item.line, rules, report)
  end
end

---@param section moonshard.Record
---@param rules moonshard.Builder
---@param report moonshard.Report
function single.apply(section, rules, report)
  local default = rules.group_of[section.defaultDataSource] or section.defaultDataSource
  if default and rules:check_source(default, section.lines.defaultDataSource, report) then
    rules.default_source = default
  end
  for _, item in ipairs(section.tables or {}) do
    for _, text in ipairs(names.comma_separated(item.value)) do
      add_item({ line = item.line, value = text }, rules, report)
    end
  end
end

return single
