-- Works out which tables a resharding moves, and the physical tables that each has before and after.
local collections = require "moonshard.util.collections"
local common_sql = require "moonshard.admin.common_sql"
local default_source = require "moonshard.admin.reshard.default_source"
local definition = require "moonshard.admin.reshard.definition"
local errors = require "moonshard.util.errors"
local fingerprint = require "moonshard.topology.fingerprint"
local inventory = require "moonshard.admin.reshard.inventory"
local later_tables = require "moonshard.admin.reshard.later_tables"
local partitions = require "moonshard.admin.reshard.partitions"
local physical = require "moonshard.topology.physical"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local rotation = require "moonshard.admin.rotation"
local shell = require "moonshard.topology.shell"

local planner = {}

-- A rule with no schema covers the tables of that name in every schema.
local function schemas_of(job, each)
  local first, found = job.old:table(each.schema, each.name).nodes[1], {}
  for _, relation in ipairs(job.relations[first.source]) do
    if relation.name == first.table and (each.schema or relation.stored) == relation.stored then
      found[#found + 1] = { stored = relation.stored, schema = each.schema or relation.schema, relation = relation }
    end
  end
  return found
end

local function is_listed(node)
  return not node.dynamic
end

local function add_places(job, move, stored_schema)
  local first, place_at = move.old.nodes[1], {}
  local is_default = not move.schema and job.readers[first.source].current_schema == stored_schema
  function move.schema_on(source) return is_default and job.readers[source].current_schema or stored_schema end
  local function place(source, name)
    local key = source .. "\0" .. name
    if not place_at[key] then
      local schema = move.schema_on(source)
      local staging = plan.prefix("new", source) .. "_" .. plan.digest(schema)
      place_at[key] = {
        source = source, schema = schema, name = name, sql = quote.qualified(schema, name), staging = staging,
        staged_sql = quote.qualified(staging, name), is_old = false, is_new = false, is_staged = false,
        estimate = 0,
      }
      table.insert(move.places, place_at[key])
    end
    return place_at[key]
  end
  move.place_at = place
  local old_home, home = place(job.old.default_source, move.name), place(job.rules.default_source, move.name)
  local old_nodes = collections.filter(move.old.nodes, is_listed)
  for _, relation in ipairs(later_tables.existing(job, move, move.old)) do
    local suffix = assert(later_tables.suffix_of(move.old, relation.name))
    old_nodes[#old_nodes + 1] = later_tables.node(move.old, relation.source, suffix)
  end
  for _, node in ipairs(old_nodes) do
    local found = place(node.source, node.table)
    move.place_of[node], found.is_old, found.node = found, true, node
  end
  for _, node in ipairs(collections.filter(move.new.nodes, is_listed)) do
    local found = place(node.source, node.table)
    move.place_of[node], found.is_new, found.node = found, true, node
  end
  local had_shell, wants_shell = shell.is_wanted(job.old, move.old), shell.is_wanted(job.rules, move.new)
  if had_shell then old_home.is_old = (job.relations[old_home.source][old_home.sql] or {}).is_shell == true end
  if wants_shell then home.is_new, home.node = true, nil end
  -- A shell that gives its name to a node, or the reverse, is replaced.
  for _, each in ipairs { old_home, home } do
    each.is_staged = each.is_new and (had_shell and each == old_home) ~= (wants_shell and each == home)
  end
  move.old_holder = (move.old.kind == "single" or not old_home.is_old) and move.place_of[first] or old_home
  move.new_holder = move.new.kind == "single" and move.place_of[move.new.nodes[1]] or home
end

local function is_partitioned(move)
  return move.definition.partition_key ~= nil
end

-- A node that a sharded table has in both files is left alone until a row turns up that leaves or joins it.
local function choose_staged(job, move)
  local is_rebuilt = move.rotation ~= nil
    or move.new.kind == "sharded" and (move.old.kind == "broadcast" or move.is_read and is_partitioned(move))
    or move.new.kind ~= "sharded" and move.old.kind == "sharded"
  for _, place in ipairs(move.places) do
    local on = job.readers[place.source]
    place.estimate = tonumber(on:value(common_sql.ESTIMATE_ROWS, place.sql)) or 0
    place.is_staged = place.is_staged or place.is_new
      and (not place.is_old or place.node ~= nil and is_rebuilt
        or on:value(common_sql.ESTIMATE_ROWS, place.staged_sql) ~= nil)
  end
end

---@return moonshard.ReshardMove
local function new_move(job, name, found)
  local old, new = job.old:table(found.schema, name), job.rules:table(found.schema, name)
  local move = { schema = found.schema, name = name, old = old, new = new, places = {}, place_of = {}, children = {} }
  move.rotation = rotation.new(job.rules, found.schema, name)
  add_places(job, move, found.stored)
  move.model = move.place_of[shell.model(job.old, old)]
  local function read(place)
    return definition.read(job.readers[place.source], place.sql)
      or errors.raise("undefined_table", "there is no %s: run `moonshard verify` on the old rules", plan.title(place))
  end
  move.definition = read(move.model)
  move.holder_definition = move.old_holder == move.model and move.definition or read(move.old_holder)
  return move
end

-- A parent whose name has capitals may have been created folded or as written.
local function existing_link(job, logical)
  local link = logical.parent_link
  return link and link.other_spelling and not schemas_of(job, link.parent)[1] and link.other_spelling or link
end

local function parent_schema(link, found)
  local schema = link.parent.schema
  return schema and { stored = schema, schema = schema } or found
end

-- The int -1 and the bigint -1 hash apart, so a child's key is placed as its parent's is.
local function root_key_type(job, link, found)
  if link.parent.parent_link then return root_key_type(job, existing_link(job, link.parent), found) end
  local root = new_move(job, link.parent.name, parent_schema(link, found))
  return (definition.column(root.definition, link.parent_key) or {}).key_type
end

local function changed_names(job)
  local names = fingerprint.changed(job.old, job.rules)
  -- A name with capitals may have been created folded or as written.
  for _, rules in ipairs { job.rules, job.old } do
    for _, logical in ipairs(rules.spellings) do names[#names + 1] = logical end
  end
  return names
end

local function differs(job, schema, name)
  local wanted = { schema = schema, name = name }
  return fingerprint.in_rules(job.old, wanted) ~= fingerprint.in_rules(job.rules, wanted)
end

-- Each relation whose place changes, once or more. With another default source, every table's shell or sequences move.
local function affected(job)
  local list, has_new_default = {}, default_source.changes(job)
  for _, each in ipairs(changed_names(job)) do
    for _, found in ipairs(differs(job, each.schema, each.name) and schemas_of(job, each) or {}) do
      if differs(job, found.schema, each.name) then list[#list + 1], found.name = found, each.name end
    end
  end
  for _, source in ipairs(job.moves_unlisted and job.old.source_names or {}) do
    for _, relation in ipairs(job.relations[source]) do
      local schema, name, kind = relation.schema, relation.name, relation.kind
      local logical = physical.owner(job.old, schema, name) or job.old:table(schema, name)
      if logical.nodes[1].source == source and logical.nodes[1].table == name
        and (has_new_default and (kind == "r" or kind == "p") or differs(job, schema, logical.name)) then
        list[#list + 1] = { stored = relation.stored, schema = schema, name = logical.name, relation = relation }
      end
    end
  end
  return list
end

local function add_object(job, found)
  local object, key = collections.copy(found.relation), found.relation.source .. "." .. found.relation.sql
  object.destination = job.rules:table(found.schema, found.name).sources[1]
  if not job.objects[key] then job.objects[#job.objects + 1], job.objects[key] = object, object end
end

local function choose_origins(move)
  move.origins = (not move.is_read or is_partitioned(move)) and {} or move.old.kind == "broadcast" and { move.model }
    or plan.places_of(move, move.old.nodes)
end

local add_move

-- A partitioned table and its partitions move together.
local function add_relative(job, known, move, relative)
  local relation = job.relations[move.model.source][quote.qualified(relative.schema, relative.name)]
  if not relation then
    errors.raise("wrong_state", 'table "%s" has been altered meanwhile: run this again', move.name)
  end
  return add_move(job, known, relative.name, relation)
end

---@param known table<string, moonshard.ReshardMove> those that have been added, or are being added
---@return moonshard.ReshardMove
function add_move(job, known, name, found)
  local key = found.stored .. "\0" .. name
  if known[key] then return known[key] end
  local move = new_move(job, name, found)
  local link, has_relatives = existing_link(job, move.new), move.old.kind ~= "sharded"
  known[key] = move
  if link and link.looked_up then
    move.parent_link, move.parent = link, add_move(job, known, link.parent.name, parent_schema(link, found))
    table.insert(move.parent.children, move)
  elseif link and move.new.database and not move.new.database.by_value then
    move.placed_as = root_key_type(job, link, found)
  end
  local whole = has_relatives and move.definition.partition_of
  move.partition_of = whole and add_relative(job, known, move, whole) or nil
  table.insert(job.moves, move)
  for _, partition in ipairs(has_relatives and move.definition.partitions or {}) do
    add_relative(job, known, move, partition)
  end
  return move
end

-- A parent's rows place its children's, and a partitioned table moves with all its partitions.
local function choose_read(job)
  local function mark(move)
    if not move or move.is_read then return end
    move.is_read = true
    mark(move.parent)
    mark(move.partition_of)
  end
  for _, move in ipairs(job.moves) do
    if differs(job, move.schema, move.name) then mark(move) end
  end
  for _, move in ipairs(job.moves) do
    if move.partition_of and move.partition_of.is_read then mark(move) end
  end
end

---Reads the databases, changes nothing there, and fills in the job's `moves` and `objects`.
---@param job moonshard.ReshardJob
function planner.make(job)
  local moves, known = {}, {}
  job.relations, job.moves, job.objects = inventory.read(job), moves, {}
  job.moves_unlisted = collections.any(fingerprint.changed(job.old, job.rules), function(each)
    return each.name == ""
  end)
  for _, found in ipairs(affected(job)) do
    local is_object = (found.relation.kind == "v" or found.relation.kind == "S")
      and job.rules:table(found.schema, found.name).kind == "single"
    if is_object then add_object(job, found) else add_move(job, known, found.name, found) end
  end
  choose_read(job)
  for _, move in ipairs(moves) do choose_origins(move) end
  partitions.merge(moves)
  for _, move in ipairs(moves) do later_tables.plan(job, move, differs(job, move.schema, move.name)) end
  for _, move in ipairs(moves) do choose_staged(job, move) end
end

return planner
