-- Compares the data sources' tables and settings with the rules, and with one another. It changes nothing.
local collections = require "moonshard.util.collections"
local common_settings = require "moonshard.exec.common_settings"
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local json = require "cjson"
local names = require "moonshard.topology.names"
local placement = require "moonshard.topology.placement"
local queries = require "moonshard.exec.catalog.introspect_sql"
local quote = require "moonshard.sql.quote"
local records = require "moonshard.admin.records"
local wording = require "moonshard.admin.wording"

local SETTINGS = [[
SELECT current_setting('max_prepared_transactions'), pg_is_in_recovery(),
  current_setting('server_version_num')::int / 10000]]

-- A control connection's search path is only pg_catalog, so look for the tables on the user's own path.
local OWN_PATH = "SELECT reset_val FROM pg_settings WHERE name = 'search_path'"
local RESOLVED = "SELECT to_regclass($2)::oid FROM (SELECT set_config('search_path', $1, true) OFFSET 0) AS path"
local QUALIFIED = "SELECT $1::oid::regclass::text"

-- A rule's table may have been created folded or as written, and in any schema if the rule names none.
local function list_candidates(engine)
  local all, of_rule, schemas_of, own = {}, {}, records.other_schemas(engine), {}
  for _, logical in ipairs(engine.rules.spellings) do
    local name = names.fold(logical.name)
    -- The spelling with capitals comes right after the folded one.
    own = name == logical.name and {} or own
    of_rule[logical] = own
    for _, schema in ipairs { logical.schema or false, unpack(not logical.schema and schemas_of[name] or {}) } do
      all[#all + 1] = { logical = logical, schema = schema or nil, relations = {} }
      own[#own + 1] = all[#all]
    end
  end
  return all, of_rule
end

local function exists(candidate)
  return collections.any(candidate.logical.nodes, function(node) return candidate.relations[node] end)
end

local function relation_on(control, path, schema, node)
  local name = quote.qualified(schema, node.table)
  local oid = control:query(RESOLVED, { path, name }).rows[1][1]
  if type(oid) ~= "string" then return false end
  return json.decode(control:query(queries.relation, { control:query(QUALIFIED, { oid }).rows[1][1] }).rows[1][1])
end

local function read_server(control, candidates, name)
  local path = control:query(OWN_PATH).rows[1][1]
  for _, each in ipairs(candidates) do
    for _, node in ipairs(each.logical.nodes_on[name] or {}) do
      each.relations[node] = relation_on(control, path, each.schema, node)
    end
  end
  return control:query(SETTINGS).rows[1]
end

local function column_text(column)
  if not column then return "nothing" end
  local collation = column.collation and " COLLATE " .. column.collation or ""
  return ("%s %s%s%s"):format(column.name, column.type_sql, collation, column.not_null and " NOT NULL" or "")
end

local function difference(relation, model)
  for i = 1, math.max(#relation.columns, #model.columns) do
    local own, other = column_text(relation.columns[i]), column_text(model.columns[i])
    if own ~= other then return ("column %d is %s, not %s"):format(i, own, other) end
  end
  local own, other = table.concat(relation.primary_key or {}, ", "), table.concat(model.primary_key or {}, ", ")
  if own ~= other then return ("the primary key is (%s), not (%s)"):format(own, other) end
end

local function check_columns(engine, logical, node, relation, fault)
  local named, needed = {}, { unpack(placement.of(logical).columns) }
  local declared = engine.current.offline():get(logical.schema, logical.name)
  for _, column in ipairs(relation.columns) do named[column.name] = column end
  needed[#needed + 1] = logical.key and logical.key.column ~= needed[1] and logical.key.column ~= needed[2]
    and logical.key.column or nil
  for _, name in ipairs(needed) do
    local own, other = named[name], declared and declared.column_named[name]
    if not own then
      fault("%s has no column %s", wording.node(node), name)
    elseif other and own.type ~= other.type and not own.type:find "%." then
      fault("%s.%s is %s, but %s in the schema file", wording.node(node), name, own.type_sql, other.type_sql)
    end
  end
end

local function check_table(engine, logical, relations, fault)
  local missing, model = {}, nil
  for _, node in ipairs(logical.nodes) do
    local relation = relations[node]
    if relation == false and not node.dynamic then missing[#missing + 1] = wording.node(node) end
    local differs = relation and model and difference(relation, relations[model])
    if differs and model then fault("%s differs from %s: %s", wording.node(node), wording.node(model), differs) end
    if relation and not model then
      model = node
      check_columns(engine, logical, node, relation, fault)
    end
  end
  if missing[1] then fault("missing: %s", wording.list(missing)) end
end

local function check_settings(rules, reached, report)
  local first = reached[1]
  for _, source in ipairs(reached) do
    local can_prepare, is_standby, version = source[1] ~= "0", source[2] == "t", source[3]
    if is_standby then report("error", '"%s" is a standby, which takes no writes', source.name) end
    if not can_prepare and rules.sources[2] and not rules.commit.best_effort then
      report("error", '"%s" has max_prepared_transactions = 0, so writes to several data sources fail', source.name)
    end
    if version ~= first[3] then
      report("warning", 'the major version is %s on "%s", but %s on "%s"', version, source.name, first[3], first.name)
    end
  end
end

local function check_common_settings(rules, members, settings_of, report)
  local wanted = settings_of[rules.source_named[rules.default_source]]
  for _, member in ipairs(wanted and members or {}) do
    local own = settings_of[member]
    local conflict = own and common_settings.conflict(member, own, rules.default_source, wanted, {})
    if conflict then report("error", "%s", conflict) end
  end
end

---@param engine moonshard.Engine
---@return { severity: string, line: integer?, message: string }[]
return function(engine)
  local rules, findings, reached = engine.rules, {}, {}
  local candidates, of_rule = list_candidates(engine)
  local function report(severity, format, ...)
    findings[#findings + 1] = { severity = severity, message = format:format(...) }
  end
  local function attempt(source, ...)
    local ok, answer = pcall(control_connection.run, source, engine.pools.host, ...)
    if ok then return answer end
    local _, message = errors.report(answer)
    report("error", "%s", message)
  end
  local members, settings_of = {}, {}
  for _, source in ipairs(rules.sources) do
    local settings = attempt(source, read_server, candidates, source.name)
    if settings then
      reached[#reached + 1], members[#members + 1], settings.name = settings, source, source.name
    end
    local replicas = source.group and source.group.replicas or {}
    table.move(replicas, 1, #replicas, #members + 1, members)
  end
  for _, member in ipairs(members) do settings_of[member] = attempt(member, common_settings.read) end
  check_settings(rules, reached, report)
  check_common_settings(rules, members, settings_of, report)
  for _, logical in ipairs(rules.tables) do
    local found = collections.filter(of_rule[logical], exists)
    for _, each in ipairs(found[1] and found or { of_rule[logical][1] }) do
      local prefix = each.schema ~= each.logical.schema and each.schema .. "." or ""
      check_table(engine, each.logical, each.relations, function(format, ...)
        report("error", 'table "%s%s": %s', prefix, wording.table(each.logical), format:format(...))
        findings[#findings].line = rules:line(logical)
      end)
    end
  end
  return findings
end
