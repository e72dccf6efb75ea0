-- Takes `verify` through the tables, each in a read-only transaction of its own.
local catalog = require "moonshard.catalog"
local checks = require "moonshard.admin.verify.checks"
local collections = require "moonshard.util.collections"
local common_sql = require "moonshard.admin.common_sql"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local lookup_indexes = require "moonshard.admin.verify.lookup_indexes"
local names = require "moonshard.topology.names"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local tables = {}

---@return moonshard.Inspected?
---@return moonshard.DataNode[] missing
local function inspect_spelling(dispatcher, live, logical)
  local later = logical.dynamic and live:dynamic_nodes(logical.schema, logical) or {}
  local wanted, units = {}, {}
  for _, node in ipairs(logical.nodes) do
    if not node.dynamic or later[node] then
      wanted[#wanted + 1] = node
      local name = quote.qualified(logical.schema, node.table)
      units[#wanted] = { source = node.source, sql = common_sql.ESTIMATE_ROWS, params = { name } }
    end
  end
  local inspected, missing = { table = logical, nodes = {}, estimate = 0 }, {}
  for i, cursor in ipairs(dispatcher:run(units)) do
    local row = result.keyed(cursor)[1]
    table.insert(row and inspected.nodes or missing, wanted[i])
    inspected.estimate = inspected.estimate + (row and row.rows or 0)
  end
  inspected.relation = inspected.nodes[1] and live:get(logical.schema, logical.name)
  return inspected.nodes[1] and inspected, missing
end

-- A name with capitals may have been created folded or as written.
local function inspect(dispatcher, rules, logical)
  local live, first_missing = introspect.catalog(dispatcher, rules, catalog.new()), nil
  local schema, name = names.fold(logical.schema or ""), names.fold(logical.name)
  for _, spelling in ipairs(rules.spellings) do
    if names.fold(spelling.name) == name and names.fold(spelling.schema or "") == schema then
      local inspected, missing = inspect_spelling(dispatcher, live, spelling)
      if inspected then return inspected.relation and inspected, missing end
      first_missing = first_missing or missing
    end
  end
  return nil, first_missing or {}
end

local function root_key_type(dispatcher, rules, link)
  local parent = inspect(dispatcher, rules, link.parent)
  if not parent then return nil end
  if parent.table.parent_link then return root_key_type(dispatcher, rules, parent.table.parent_link) end
  local existing = parent.table == link.parent and link or link.other_spelling
  return (parent.relation.column_named[existing.parent_key] or {}).type
end

local function passes_for(dispatcher, rules, inspected, report)
  local logical, passes = inspected.table, {}
  if logical.kind == "broadcast" then return { checks.copies(inspected, report) } end
  local link = logical.parent_link
  passes[1] = checks.placement(inspected, report, link and logical.database and root_key_type(dispatcher, rules, link))
  for _, key in ipairs(inspected.nodes[2] and checks.unique_keys(inspected.relation) or {}) do
    passes[#passes + 1] = checks.uniqueness(inspected, key, report)
  end
  for _, rule in ipairs(logical.lookup_indexes or {}) do
    passes[#passes + 1] = lookup_indexes.pass(inspected, rule, report)
  end
  local parent = link and inspect(dispatcher, rules, link.parent)
  if link and parent then
    local existing = parent.table == link.parent and link or link.other_spelling
    passes[#passes + 1] = checks.parentage(inspected, parent, existing, report)
  elseif link then
    report:note(("its parent, %s, is missing, so orphans cannot be found"):format(link.parent.name))
  end
  return passes
end

local function verify(dispatcher, rules, logical, report)
  local units, wanted = {}, {}
  for i, source in ipairs(logical.sources) do
    units[i] = { source = source, sql = common_sql.SET_FORMATS }
    wanted[i] = { source = source, pool = dispatcher:pool_for(source), is_needed = true }
  end
  -- With snapshots of one moment, a write that is under way on several sources does not show as a finding.
  dispatcher.transaction:reserve(wanted)
  dispatcher:run(units)
  local inspected, missing = inspect(dispatcher, rules, logical)
  for _, node in ipairs(missing) do report:find("missing", ("there is no %s.%s"):format(node.source, node.table)) end
  if not inspected then return report:note "its rows cannot be checked without its first node" end
  local passes = passes_for(dispatcher, rules, inspected, report)
  report:expect(inspected.estimate * #passes)
  for _, pass in ipairs(passes) do pass(dispatcher) end
end

---@param engine moonshard.Engine
---@param logical moonshard.Table
---@return boolean absent the search path leads to none of its nodes
function tables.is_absent(engine, logical)
  local session = engine:session()
  local ok, is_absent = errors.try(function()
    local inspected, missing = inspect(session.dispatcher, engine.rules, logical)
    local fixed = collections.filter(logical.nodes, function(node) return not node.dynamic end)
    return not inspected and #missing >= #fixed
  end)
  session:close()
  return ok and is_absent
end

---A failure in one table is a finding, and the others are still read.
---@param engine moonshard.Engine
---@param logical moonshard.Table
---@param report moonshard.VerifyReport
---@param schema? string where to look for it, in place of the search path
function tables.verify(engine, logical, report, schema)
  local session = engine:session()
  schema = logical.schema or schema
  report:begin_table((schema and schema .. "." or "") .. logical.name, not logical.schema and schema or nil)
  if schema and not logical.schema then assert(session:raw("SET search_path = " .. quote.name(schema))) end
  assert(session:raw "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
  local ok, failure = pcall(verify, session.dispatcher, engine.rules, logical, report)
  session:close()
  if not ok then report:find("unreadable", (select(2, errors.report(failure)))) end
  report:end_table()
end

return tables
