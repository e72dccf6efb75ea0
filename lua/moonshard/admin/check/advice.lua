-- Finds what is legal in a rules file but likely a mistake, by trying keys on it.
local locator = require "moonshard.admin.locator"
local sample = require "moonshard.admin.sample"
local wording = require "moonshard.admin.wording"

local TOO_NARROW = { int2 = true, int4 = true, float4 = true, float8 = true }

local function first_failure(found, rows)
  local ok, failure = pcall(found.node, found, rows[1])
  return not ok and tostring(failure) or nil
end

local function check_reachable(found, warn)
  local logical, reached, sources, names = found.table, {}, {}, {}
  local count, suffices = sample.size(logical)
  local typical = sample.typical({ found }, count)
  for _, rows in ipairs { typical, sample.unusual({ found }, count) } do
    for _, row in ipairs(rows) do
      local node = found:try(row)
      if node then reached[node], sources[node.source], names[node.table] = true, true, true end
    end
  end
  if not next(reached) then
    local failure = found.columns[1].type and first_failure(found, typical)
    return failure and warn("no sample key has a node: %s", failure)
  end
  local unreached, skewed = {}, {}
  for _, node in ipairs(suffices and logical.nodes or {}) do
    if not (reached[node] or node.dynamic) then
      local is_skew = logical.database and logical.table and sources[node.source] and names[node.table]
      table.insert(is_skew and skewed or unreached, wording.node(node))
    end
  end
  if unreached[1] then warn("no key that was tried reaches %s", wording.list(unreached)) end
  if skewed[1] then
    warn("skew: the database and table strategies choose in step, so no key reaches %s", wording.list(skewed))
  end
end

local function check_schema(engine, found, warn)
  local logical = found.table
  local relation = engine.current.offline():get(logical.schema, logical.name)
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

---@param engine moonshard.Engine
---@return { line: integer, message: string }[]
return function(engine)
  local findings = {}
  for _, logical in ipairs(engine.rules.tables) do
    local function warn(format, ...)
      local message = ('table "%s": %s'):format(wording.table(logical), format:format(...))
      findings[#findings + 1] = { line = engine.rules:line(logical), message = message }
    end
    local found = locator.new(engine, logical)
    check_schema(engine, found, warn)
    if not locator.obstacle(logical) then check_reachable(found, warn) end
  end
  return findings
end
