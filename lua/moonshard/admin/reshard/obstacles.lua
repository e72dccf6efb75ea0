-- Finds what a resharding could not keep, before it changes anything.
local canonical = require "moonshard.key.canonical"
local collections = require "moonshard.util.collections"
local default_source = require "moonshard.admin.reshard.default_source"
local definition = require "moonshard.admin.reshard.definition"
local directory = require "moonshard.topology.directory"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local foreign_keys = require "moonshard.admin.reshard.foreign_keys"
local hints = require "moonshard.admin.reshard.hints"
local later_tables = require "moonshard.admin.reshard.later_tables"
local objects = require "moonshard.admin.reshard.objects"
local partitions = require "moonshard.admin.reshard.partitions"
local physical = require "moonshard.topology.physical"
local placement = require "moonshard.topology.placement"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local refused_code = require "moonshard.admin.refused_code"
local sequences = require "moonshard.admin.reshard.sequences"
local shared_objects = require "moonshard.admin.reshard.shared_objects"
local stage = require "moonshard.admin.reshard.stage"

local obstacles = {}

-- What would go on using the old table after the switch. Views are pointed at its successor, if $2 says there is one.
local DEPENDANTS = [[
SELECT DISTINCT CASE rulename WHEN '_RETURN' THEN pg_describe_object(v.tableoid, v.oid, 0)
  ELSE pg_describe_object(classid, objid, objsubid) END AS name, nspname AS view_schema, v.relname AS view
FROM pg_class c LEFT JOIN pg_type t ON t.oid = c.reltype JOIN pg_depend d ON deptype IN ('n', 'a')
  AND (refclassid = c.tableoid AND refobjid = c.oid OR refclassid = t.tableoid AND refobjid IN (t.oid, t.typarray))
LEFT JOIN pg_rewrite r ON classid = r.tableoid AND objid = r.oid
LEFT JOIN pg_class v ON v.oid = ev_class LEFT JOIN pg_namespace n ON n.oid = v.relnamespace
WHERE c.oid = to_regclass($1) AND CASE classid
  WHEN 'pg_rewrite'::regclass THEN NOT (v.relkind = 'v' AND rulename = '_RETURN' AND $2 AND refclassid = c.tableoid)
  WHEN 'pg_class'::regclass THEN refclassid = t.tableoid
  WHEN 'pg_policy'::regclass THEN (SELECT polrelid <> c.oid FROM pg_policy WHERE oid = objid)
  WHEN 'pg_statistic_ext'::regclass THEN (SELECT stxname !~ '^moonshard_shell_' FROM pg_statistic_ext WHERE oid = objid)
  ELSE classid NOT IN ('pg_constraint'::regclass, 'pg_attrdef'::regclass, 'pg_trigger'::regclass) END ORDER BY 1]]
local IS_OWNER = "SELECT pg_catalog.pg_has_role(relowner, 'USAGE') FROM pg_catalog.pg_class "
  .. "WHERE oid = pg_catalog.to_regclass($1)"
local NOT_PLAIN = "%s cannot be moved, since it is not an ordinary table, or has inheritance: keep it where it is, "
  .. "if need be by naming it under !SINGLE, or put its rows in an ordinary table first"

local function check_sharding(move, refuse)
  local found, columns = move.definition, placement.of(move.new).columns
  if not hints.can_follow(move, plan.root_of(move)) then
    refuse("hints are not stored, so the new nodes of its rows cannot be worked out: keep the hint strategy as it is, "
      .. "or shard by a column")
  end
  for _, name in ipairs(columns) do
    local column = definition.column(found, name)
    if not (column and canonical.family(column.key_type)) then
      refuse("its sharding column %s is missing, or has a type that cannot place rows", name)
    elseif column.inexact then
      refuse("its sharding column %s has a nondeterministic collation, which cannot place rows", name)
    elseif column.generated and not collections.index_of(placement.of(move.old).columns, name) then
      refuse("its sharding column %s is generated, so no row could be inserted: shard by an ordinary column", name)
    end
  end
  for _, trigger in ipairs(move.new.nodes[2] and found.triggers or {}) do
    if not trigger.per_row then refuse("statement trigger %s would fire on each node: drop it", trigger.name) end
  end
  for _, part in ipairs(move.new.nodes[2] and found.parts or {}) do
    if part.kind == "x" and not collections.all(columns, function(name)
      return part.sql:find("[( ]" .. quote.name(name):gsub("%p", "%%%0") .. " WITH =")
    end) then
      refuse("exclusion constraint %s would hold only within a node: add the sharding columns to it", part.name)
    end
  end
end

local function columns_text(found)
  local list = collections.map(found.columns, function(column) return column.name .. " " .. column.type end)
  table.sort(list)
  return table.concat(list, ", ")
end

-- New nodes are made like the model, but a partition or a later table may have been given more than that has.
local function check_extras(job, found, title, whole, refuse)
  local model = whole.definition
  local function lose(what) refuse("%s is only on %s: add it to %s, or drop it", what, title, whole.name) end
  local function has(list, field, each)
    return collections.any(list, function(other) return other[field] == each[field] and other.unique == each.unique end)
  end
  for _, part in ipairs(collections.filter(found.parts, function(each) return not has(model.parts, "sql", each) end)) do
    if part.kind == "index" and not part.unique then
      job.options.say(("warning: index %s is only on %s, so the new nodes of %s will not have it"):format(part.name,
        title, whole.name))
    else
      lose((part.kind == "index" and "index " or "constraint ") .. part.name)
    end
  end
  for _, column in ipairs(found.columns) do
    local same = definition.column(model, column.name)
    if same and column.not_null and not same.not_null then lose("NOT NULL on " .. column.name) end
  end
  for _, trigger in ipairs(found.triggers) do
    if not has(model.triggers, "name", trigger) then lose("trigger " .. trigger.name) end
  end
end

-- A view that moves is made afresh, and so needs nothing of the old relation.
local function check_dependants(job, relation, keeps_views, refuse, has_no_successor)
  for _, each in ipairs(job.readers[relation.source]:catalog(DEPENDANTS, relation.sql, keeps_views)) do
    if has_no_successor or not (each.view and objects.at(job, relation.source, each.view_schema, each.view)) then
      refuse("%s depends on %s: drop it, and create it again after the switch", each.name, plan.title(relation))
    end
  end
end

local function check_object(job, object, refuse)
  if job.readers[object.source]:value(IS_OWNER, object.sql) ~= "t" then refuse "only its owner can move it" end
  check_dependants(job, object, false, refuse)
  objects.check(job, object, refuse)
end

local function check_place(job, move, place, find, refuse)
  local on, title = job.readers[place.source], plan.title(place)
  if not place.is_old then
    -- A node may take the name of a partition whose rows it gets.
    local _, owner = find(place.source, place.schema, place.name)
    local is_taken = place.is_new and not (owner and owner.merged_into == move)
      and on:value("SELECT pg_catalog.to_regclass($1)", place.sql)
    return is_taken and refuse("%s exists already: drop or rename it", title)
  end
  local found = place == move.model and move.definition or place == move.old_holder and move.holder_definition
    or definition.read(on, place.sql)
  if not found then return refuse("there is no %s", title) end
  if move.is_read and not (found.is_plain or found.is_shell) then return refuse(NOT_PLAIN, title) end
  if move.is_read and move.old.kind == "sharded" and (found.partition_key or found.partition_of) then
    return refuse("its node %s has partitions or is one: leave its rule as in the previous rules", title)
  end
  if found.is_shell and place == move.model then
    return refuse("%s is the shell of a table that the previous rules lack: give it its rule in both files", title)
  end
  if on:value(IS_OWNER, place.sql) ~= "t" then refuse("only its owner, %s, can move %s", found.owner, title) end
  if not found.is_shell and columns_text(found) ~= columns_text(move.definition) then
    refuse("%s and %s have different columns: make them alike", title, plan.title(move.model))
  end
  if move.merged_into and place == move.model then
    check_extras(job, found, "this partition", move.merged_into, refuse)
  elseif move.is_read and place.node and later_tables.suffix_of(move.old, place.name) then
    check_extras(job, found, title, move, refuse)
  end
  if plan.is_retired(place) or move.is_read and place.node and move.new.kind == "sharded" then
    local keeps_views = place.name == move.name and place.source == job.rules.default_source and not move.merged_into
    check_dependants(job, place, keeps_views, refuse, move.merged_into ~= nil)
  end
end

local function check_move(job, move, find, refuse)
  if move.is_read and (job.relations[move.model.source][move.model.sql] or {}).kind == "m" then
    return refuse "a materialized view cannot be moved: drop it, and create it again after the switch"
  elseif move.is_read and not move.definition.is_plain then
    return refuse(NOT_PLAIN, plan.title(move.model))
  end
  local namesake = move.new.implicit and not move.merged_into and physical.owner(job.rules, move.schema, move.name)
  if namesake then refuse("it would count as a node of %s: rename it", namesake.name) end
  partitions.check(job, move, refuse)
  if move.is_read and move.new.kind == "sharded" then check_sharding(move, refuse) end
  for _, new in ipairs(job.rules.directories or {}) do
    -- Otherwise SQL could change its entries while rows are copied.
    local is_guarded = collections.any(job.old.directories or {}, function(old)
      return old.name == new.name and old.key_column == new.key_column and old.value_column == new.value_column
    end)
    if directory.routes(move.new, new) and not is_guarded then
      refuse('the previous rules lack the directory "%s": list each key where it is now, and run `moonshard adopt`',
        new.name)
    end
  end
  for _, place in ipairs(move.places) do check_place(job, move, place, find, refuse) end
  local holder = move.old_holder
  for _, column in ipairs(holder.source ~= move.new_holder.source and move.holder_definition.columns or {}) do
    local owned = column.sequence
    if owned then
      check_dependants(job, { source = holder.source, name = owned.name, sql = owned.sql }, false, refuse)
    end
  end
  for _, relation in ipairs(later_tables.existing(job, move, move.new)) do
    if not collections.any(move.places, function(place)
      return place.source == relation.source and place.sql == relation.sql
    end) then
      refuse("%s exists already, and would count as a node: drop or rename it", plan.title(relation))
    end
  end
end

-- A trigger that reads a table which is to be sharded would have every write refused from the switch on.
-- A function may never be called, so it gets only a warning.
local function check_code(job, found)
  local dispatcher, is_known = dispatchers.new(job.pools), {}
  for _, source in ipairs(job.old.source_names) do
    local later = refused_code(dispatcher, job.old, source, job.rules)
    for _, refusal in ipairs(later[1] and refused_code(dispatcher, job.old, source) or {}) do
      is_known[refusal.message] = true
    end
    for _, refusal in ipairs(later) do
      if refusal.kind ~= "view" and not is_known[refusal.message] then
        local text = "after the switch, this would be refused: " .. refusal.message
        if refusal.kind == "table" then found[#found + 1] = text else job.options.say("warning: " .. text) end
        is_known[refusal.message] = true
      end
    end
  end
end

local function rehearse(job, on)
  on:run { "BEGIN" }
  shared_objects.create(job, on)
  stage.rehearse(job, on)
end

---Raises an error that lists them all.
---@param job moonshard.ReshardJob
function obstacles.check(job)
  local found, find = {}, plan.finder(job)
  local function refusal_of(name)
    return function(format, ...) found[#found + 1] = name .. ": " .. format:format(...) end
  end
  if default_source.changes(job) then default_source.check(job, refusal_of "the default data source") end
  for _, move in ipairs(job.moves) do check_move(job, move, find, refusal_of(move.name)) end
  for _, object in ipairs(job.objects) do check_object(job, object, refusal_of(object.name)) end
  collections.add_all(found, sequences.plan(job).refusals)
  collections.add_all(found, foreign_keys.plan(job).refusals)
  check_code(job, found)
  for _, source in ipairs(found[1] and {} or job.rules.source_names) do
    local on = job.writers[source]
    local ok, failure = errors.try(rehearse, job, on)
    on:rollback()
    if not ok then
      found[#found + 1] = ('data source "%s" cannot take its tables: %s'):format(source, failure.message)
    end
    if job.rules.all_sources[2] and on:value "SHOW max_prepared_transactions" == "0" then
      found[#found + 1] = ('data source "%s" needs max_prepared_transactions above 0 for the switch'):format(source)
    end
  end
  if found[1] then errors.refuse("these rules cannot be reached:\n  %s", table.concat(found, "\n  ")) end
  -- A missing pg_dump shows now, and not after the copy.
  objects.creation(job)
end

return obstacles
