-- Finds what is legal in a rules file but likely a mistake, by trying keys on it.
local locator = require "moonshard.admin.locator"
local names = require "moonshard.topology.names"
local sample = require "moonshard.admin.sample"
local schema_file = require "moonshard.catalog.schema_file"
local wording = require "moonshard.admin.wording"

local TOO_NARROW = { int2 = true, int4 = true, float4 = true, float8 = true }

local function first_failure(found, rows)
  local ok, failure = pcall(found.node, found, rows[1])
  return not ok and tostring(failure) or nil
end

local function check_reachable(found, warn)
  local logical, reached, sources, tables = found.table, {}, {}, {}
  local count, suffices = sample.size(logical)
  local typical = sample.typical({ found }, count)
  for _, rows in ipairs { typical, sample.unusual({ found }, count) } do
    for _, row in ipairs(rows) do
      local node = found:try(row)
      if node then reached[node], sources[node.source], tables[node.table] = true, true, true end
    end
  end
  if not next(reached) then
    local failure = found.columns[1].type and first_failure(found, typical)
    return failure and warn("no sample key has a node: %s", failure)
  end
  local unreached, skewed = {}, {}
  for _, node in ipairs(suffices and logical.nodes or {}) do
    if not (reached[node] or node.dynamic) then
      local is_skew = logical.database and logical.table and sources[node.source] and tables[node.table]
      table.insert(is_skew and skewed or unreached, wording.node(node))
    end
  end
  if unreached[1] then warn("no key that was tried reaches %s", wording.list(unreached)) end
  if skewed[1] then
    warn("skew: the database and table strategies choose in step, so no key reaches %s", wording.list(skewed))
  end
end

local function check_schema(engine, found, warn)
  local logical, relation = found.table, found.relation
  if not relation then return engine.rules.schema_file and warn("the schema file does not create it") end
  for _, column in ipairs(found.columns) do
    if not column.type then warn("its sharding column %s is not in the schema file", column.name) end
  end
  local generated = logical.key and relation.column_named[logical.key.column]
  if logical.key and not generated then
    warn("its generated column %s is not in the schema file", logical.key.column)
  elseif generated and TOO_NARROW[generated.type] and logical.key_definition.plugin.name == "SNOWFLAKE" then
    warn("its generated column %s is of type %s, but SNOWFLAKE needs a bigint", generated.name, generated.type_sql)
  end
end

-- The rule `Users` covers `users`, `"Users"` and `sales.users`. The schema file shows which of them is meant.
local function locator_of(engine, logical, declared)
  local rules = engine.rules
  if rules.schema_file and not engine.current.offline():get(logical.schema, logical.name) then
    declared.tables = declared.tables or schema_file.tables(rules.schema_file)
    for _, definition in ipairs(declared.tables) do
      local covered = names.fold(definition.name) == logical.name and rules:table(definition.schema, definition.name)
      if covered and rules:line(covered) == rules:line(logical) then
        return locator.new(engine, covered, definition.schema)
      end
    end
  end
  return locator.new(engine, logical)
end

---@param engine moonshard.Engine
---@return { line: integer, message: string }[]
return function(engine)
  local findings, declared = {}, {}
  for _, logical in ipairs(engine.rules.tables) do
    local function warn(format, ...)
      local message = ('table "%s": %s'):format(wording.table(logical), format:format(...))
      findings[#findings + 1] = { line = engine.rules:line(logical), message = message }
    end
    local found = locator_of(engine, logical, declared)
    check_schema(engine, found, warn)
    if not locator.obstacle(logical) then check_reachable(found, warn) end
  end
  return findings
end
