-- Writes the SQL with which a resharding's switch stops the engines and records the new placement.
-- It runs in the switch's own transaction, so the tables and their records change at one moment.
local change = require "moonshard.exec.record.change"
local compare = require "moonshard.exec.record.compare"
local control_pool = require "moonshard.pg.control_pool"
local description = require "moonshard.exec.record.description"
local errors = require "moonshard.util.errors"
local json = require "cjson"
local names = require "moonshard.topology.names"
local reshard_store = require "moonshard.exec.record.reshard_store"
local source_state = require "moonshard.exec.record.source_state"
local store = require "moonshard.exec.record.store"
local update = require "moonshard.exec.record.update"

local switch = {}

---@class moonshard.SwitchUnits
---@field lock moonshard.SourceSql[] to run first: afterwards no engine is in the tables, or can enter them
---@field record moonshard.SourceSql[] to run last, when the new nodes have their names

local WRITE = [[
INSERT INTO %s AS stored SELECT $1::text, $2::text, 1, $3::jsonb, ARRAY(
  SELECT c.oid::pg_catalog.regclass FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
  WHERE n.nspname = $1::text AND $3::jsonb->'nodes' ? c.relname::text)
ON CONFLICT (schema_name, table_name) DO UPDATE
SET version = stored.version + 1, record = excluded.record, relations = excluded.relations]]
-- With no relations, a record counts as that of a dropped table.
local END_RECORD = "UPDATE %s SET version = version + 1, relations = '{}' WHERE schema_name = $1 AND table_name = $2"
local MARK = "UPDATE %s.%s SET state = 'switched', switched_at = pg_catalog.clock_timestamp(), tables = $2 "
  .. "WHERE id = $1"

local function read_source(control)
  local database = store.identify(control)
  store.prepare(control, database)
  local announced = reshard_store.announced(reshard_store.read(control))
  if not announced then
    errors.raise("wrong_state", 'data source "%s" has no announced resharding: another run has ended it',
      control.source.name)
  end
  return { database = database, announced = announced }
end

-- The new nodes do not have their names yet, so the table's columns are read from its old ones.
---@return moonshard.Comparison
local function describe_old(controls, rules, schema, name)
  local logical, states = rules.previous:table(schema, name), {}
  -- `source_state` does not look for a single table that has no record.
  local sought = logical.kind == "single" and setmetatable({ kind = "broadcast" }, { __index = logical }) or logical
  for i, source in ipairs(logical.sources) do
    states[i] = controls:on_source(source, source_state.read, source, sought, schema)
  end
  local old = { rules = rules.previous, logical = logical, states = states }
  function old.on_source(...) return controls:on_source(...) end
  compare.describe(old)
  return old
end

local function key_types(controls, rules, logical, schema, relation)
  local parent, parent_keys = logical.parent_link and logical.parent_link.parent, nil
  if parent then
    local parent_schema = parent.schema or schema
    local found = describe_old(controls, rules, parent_schema, parent.name).relation
    parent_keys = found and key_types(controls, rules, parent, parent_schema, found)
  end
  return description.key_types(logical, relation, parent_keys)
    or errors.refuse('a sharding column of table "%s" is missing, or cannot place rows', logical.name)
end

local function add_records(units, controls, rules, sites, each)
  local old, logical = describe_old(controls, rules, each.schema, each.name), rules:table(each.schema, each.name)
  if not old.relation then return end
  local schema_on, members, is_recorded = {}, {}, logical.kind ~= "single"
  for _, state in ipairs(old.states) do
    schema_on[state.source] = state.schema
    if state.record and not (is_recorded and logical.nodes_on[state.source]) then
      local sql = END_RECORD:format(sites[state.source].database.placement_table.table)
      table.insert(units, { source = state.source, sql = sql, params = { state.schema, state.name } })
    end
  end
  if not is_recorded then return end
  local keys = key_types(controls, rules, logical, each.schema, old.relation) or {}
  for i, source in ipairs(logical.sources) do members[i] = sites[source].database.id end
  table.sort(members)
  for _, source in ipairs(logical.sources) do
    local database, record = sites[source].database, description.of(logical, source, keys)
    if description.has_plugin(record) then change.add_trials(logical, record) end
    record.members, record.declared_with = members, update.ruled_names(rules)
    local schema = each.schema or schema_on[source] or database.search_path[1]
    table.insert(units, {
      source = source, sql = WRITE:format(database.placement_table.table),
      params = { schema, logical.name, json.encode(record) },
    })
  end
end

-- Once data sources have been renamed, only this tells the new default source from the old one.
local function listed_on(instance, rules, sites, announced)
  local is_new_default = instance == sites[rules.default_source].database.instance
    and instance ~= sites[rules.previous.default_source].database.instance
  for _, each in ipairs(announced.tables) do each.came_here = each.name == "" and is_new_default or nil end
  return json.encode(announced.tables)
end

local function build(controls, rules, tables)
  local units, sites, is_locked = { lock = {}, record = {} }, {}, {}
  for _, source in ipairs(rules.all_sources) do sites[source.name] = controls:on_source(source.name, read_source) end
  local is_added = {}
  for _, group in ipairs { tables, sites[rules.default_source].announced.tables } do
    for _, each in ipairs(group) do
      local key = names.key(each.schema, each.name)
      if each.name ~= "" and not is_added[key] then add_records(units.record, controls, rules, sites, each) end
      is_added[key] = true
    end
  end
  for _, source in ipairs(rules.all_sources) do
    local site = sites[source.name]
    local schema, instance = site.announced.schema, site.database.instance
    local fence = schema .. "." .. reshard_store.FENCE
    -- Two sources may be schemas of one database, where the second lock would wait for the first.
    if not is_locked[instance] then
      is_locked[instance] = true
      table.insert(units.lock, { source = source.name, sql = ("LOCK %s IN ACCESS EXCLUSIVE MODE"):format(fence) })
      table.insert(units.record, { source = source.name, sql = MARK:format(schema, reshard_store.TABLE.name),
        params = { site.announced.id, listed_on(instance, rules, sites, site.announced) } })
      table.insert(units.record, { source = source.name, sql = "DROP TABLE " .. fence })
    end
  end
  return units
end

---Call it before the switch's transaction begins.
---@param pools moonshard.Pools
---@param rules moonshard.Rules with `previous`
---@param tables moonshard.TableName[] all whose nodes change; the announced ones are added
---@return moonshard.SwitchUnits
function switch.units(pools, rules, tables)
  local controls = control_pool.new(pools, nil, {})
  return controls:run(build, controls, rules, tables)
end

return switch
