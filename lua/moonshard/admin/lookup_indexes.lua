-- `moonshard index`: makes the lookup indexes in the databases those that the rules list, beside live traffic.
--
-- The order of a build is what makes it safe. Creating a node's triggers waits for the writers that are under way, and
-- all later ones write their own entries. Then the existing rows get theirs. Only then is the index marked complete.
local analysis = require "moonshard.plan.analysis.lookup_indexes"
local ask = require "moonshard.exec.ask"
local attempt = require "moonshard.exec.locks.attempt"
local catalog = require "moonshard.catalog"
local control_pool = require "moonshard.pg.control_pool"
local entries = require "moonshard.exec.lookup_index.entries"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local metadata = require "moonshard.pg.metadata"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local triggers = require "moonshard.exec.lookup_index.triggers"

local lookup_indexes = {}

local BATCH_ROWS = 5000
-- Writers queue behind a request for a table lock, so it is given up soon, and made again after a pause.
local LOCK_MILLISECONDS, PAUSE_SECONDS, LOCK_TRIES = 200, 0.3, 600

local TAKE_LOCK = "SELECT pg_try_advisory_lock(hashtextextended('moonshard index', 0)) AS is_taken"
local TRIGGERS = [[
SELECT tgname, tgenabled FROM pg_catalog.pg_trigger
WHERE tgrelid = pg_catalog.to_regclass($1) AND pg_catalog.starts_with(tgname, $2)]]
local UNUSED_FUNCTIONS = [[
SELECT proname FROM pg_catalog.pg_proc p WHERE pronamespace = $1::pg_catalog.regnamespace
  AND pg_catalog.starts_with(proname, $2) AND NOT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgfoid = p.oid)]]

local function alter(dispatcher, node, statements)
  local units = {}
  for i, sql in ipairs(statements) do units[i] = { source = node.source, sql = sql } end
  for try = 1, units[1] and LOCK_TRIES or 0 do
    local ok, failure = pcall(dispatcher.atomically, dispatcher,
      attempt.run, dispatcher, units, true, LOCK_MILLISECONDS)
    if ok then return end
    if not attempt.is_lock_timeout(failure) then error(failure, 0) end
    if try == LOCK_TRIES then
      errors.raise("wrong_state", "a long transaction keeps %s.%s locked: run this again when it has ended",
        node.source, node.table)
    end
    dispatcher.pools.host.sleep(PAUSE_SECONDS)
  end
end

---@return table<string, string> states `pg_trigger.tgenabled` by name
local function triggers_on(dispatcher, schema, node)
  local states, name = {}, quote.qualified(schema, node.table)
  for _, row in ipairs(ask.rows(dispatcher, node.source, TRIGGERS, { name, triggers.PREFIX })) do
    states[row[1]] = row[2]
  end
  return states
end

---@param dispatcher moonshard.Dispatcher
---@param index moonshard.StoredIndex
---@param is_building? boolean leave out the trigger that marks it complete
---@return integer working how many nodes have all its triggers, enabled
---@return integer marked how many say that it is complete
function lookup_indexes.state(dispatcher, index, is_building)
  local working, marked = 0, 0
  for _, node in ipairs(index.rule.table.nodes) do
    local states, marker, works = triggers_on(dispatcher, index.schema, node), triggers.marker(index, node.source), true
    for _, name in ipairs(triggers.names(index, node.source)) do
      works = works and (states[name] == "A" or is_building == true and name == marker)
    end
    working, marked = working + (works and 1 or 0), marked + (states[marker] == "A" and 1 or 0)
  end
  return working, marked
end

local function read_batch(dispatcher, source, sql, params)
  -- A policy must not hide rows silently.
  local unfiltered = { source = source, sql = "SET LOCAL row_security TO off" }
  return result.raw(dispatcher:run({ unfiltered, { source = source, sql = sql, params = params } })[2]).rows
end

---Reads a node's rows in batches, by primary key.
---@param dispatcher moonshard.Dispatcher
---@param index moonshard.StoredIndex
---@param primary_key string[]
---@param node moonshard.DataNode
---@param visit fun(rows: string[][]) each row has `triggers.entry_columns`, and then its primary key
function lookup_indexes.scan(dispatcher, index, primary_key, node, visit)
  local names, params = {}, {}
  for i, name in ipairs(primary_key) do names[i], params[i] = "t." .. quote.name(name), "$" .. i end
  local key = table.concat(names, ", ")
  local head = ("SELECT %s, %s FROM %s t WHERE t.%s IS NOT NULL"):format(triggers.entry_columns(index, primary_key),
    key, quote.qualified(index.schema, node.table), quote.name(index.rule.column))
  local after, last = (" AND (%s) > (%s)"):format(key, table.concat(params, ", ")), nil
  repeat
    local sql = ("%s%s ORDER BY %s LIMIT %d"):format(head, last and after or "", key, BATCH_ROWS)
    local rows = dispatcher:atomically(read_batch, dispatcher, node.source, sql, last)
    if rows[1] then visit(rows) end
    last = rows[BATCH_ROWS] and { unpack(rows[BATCH_ROWS], 3) }
  until not last
end

---@param rule moonshard.LookupIndex
---@param relation moonshard.Relation
---@return string? reason why the index cannot be built
function lookup_indexes.obstacle(rule, relation)
  local definition = relation.column_named[rule.column]
  if not definition then return "the table has no such column" end
  if not analysis.can_index(definition) then
    return "the column must be an integer, a uuid, or text with a deterministic collation"
  end
  if not relation.primary_key then return "the table needs a primary key" end
  if relation.kind ~= "r" or relation.relatives then return "the table must have no partitions and no inheritance" end
end

local function create_table(dispatcher, source)
  local controls = control_pool.new(dispatcher.pools, dispatcher.deadline, {})
  controls:run(controls.on_source, controls, source, metadata.create, entries.TABLE)
  return entries.locate(dispatcher, source, true)
end

---@return integer rows
local function build(dispatcher, index, primary_key)
  local logical, schema_on, count = index.rule.table, {}, 0
  for _, source in ipairs(logical.sources) do
    schema_on[source] = create_table(dispatcher, source).schema
    local sql = triggers.create_function(index, primary_key, source, schema_on[source])
    dispatcher:run({ { source = source, sql = sql } }, true)
  end
  for _, node in ipairs(logical.nodes) do
    alter(dispatcher, node, triggers.create(index, node, schema_on[node.source]))
  end
  for _, node in ipairs(logical.nodes) do
    lookup_indexes.scan(dispatcher, index, primary_key, node, function(rows)
      entries.write(dispatcher, entries.add_units({}, dispatcher, "add", index, node, rows))
      count = count + #rows
    end)
  end
  if lookup_indexes.state(dispatcher, index, true) < #logical.nodes then
    errors.raise("wrong_state", "the triggers of %s were changed during the build: run this again", logical.name)
  end
  for _, node in ipairs(logical.nodes) do
    alter(dispatcher, node, { triggers.enable_always(index, node, triggers.marker(index, node.source)) })
  end
  return count
end

-- Readers must stop on every node before any node stops writing entries, so the markers go first.
---@return table<string, true> ids of the dropped indexes
local function drop_triggers(dispatcher, logical, schema, is_kept)
  local dropped = {}
  for _, pattern in ipairs { "_ready_%d+$", "" } do
    for _, node in ipairs(logical.nodes) do
      local statements, on = {}, quote.qualified(schema, node.table)
      for name in pairs(node.dynamic and {} or triggers_on(dispatcher, schema, node)) do
        local id = name:match("^%x*", #triggers.PREFIX + 1)
        if name:find(pattern) and not is_kept[id] then
          dropped[id] = true
          table.insert(statements, ("DROP TRIGGER %s ON %s"):format(quote.name(name), on))
        end
      end
      alter(dispatcher, node, statements)
    end
  end
  return dropped
end

-- Removes the function and the entries of each index that has no triggers left, as after DROP TABLE.
local function drop_unused_entries(dispatcher, source)
  local location = entries.locate(dispatcher, source, true)
  local params = { location.schema, triggers.FUNCTION_PREFIX }
  for _, row in ipairs(location.oid and ask.rows(dispatcher, source, UNUSED_FUNCTIONS, params) or {}) do
    entries.write(dispatcher, {
      { source = source, sql = ("DELETE FROM %s WHERE index_id = $1"):format(location.table),
        params = { row[1]:sub(#triggers.FUNCTION_PREFIX + 1) } },
      { source = source, sql = ("DROP FUNCTION %s.%s()"):format(location.schema, quote.name(row[1])) },
    })
  end
end

---@class moonshard.IndexOptions
---@field rebuild? boolean also those that are complete
---@field schema? string where to look for the tables, in place of the search path
---@field more_schemas? string[] where to look for them afterwards
---@field say fun(line: string)

local function update_table(session, logical, relation, options)
  local dispatcher, is_kept, wanted, is_listed = session.dispatcher, {}, {}, {}
  for _, rule in ipairs(logical.lookup_indexes or {}) do
    local obstacle = lookup_indexes.obstacle(rule, relation)
    if obstacle then errors.refuse("%s.%s cannot have a lookup index: %s", logical.name, rule.column, obstacle) end
    -- Refuses rules under which rows would not be found.
    session.generation.records:check(dispatcher, logical, logical.schema or options.schema)
    local index = triggers.stored_index(rule, relation)
    is_listed[index.id] = true
    is_kept[index.id] = not options.rebuild and lookup_indexes.state(dispatcher, index) == #logical.nodes
    if is_kept[index.id] then options.say(("%s.%s: already built"):format(logical.name, rule.column)) end
    wanted[#wanted + 1] = not is_kept[index.id] and index or nil
  end
  for id in pairs(drop_triggers(dispatcher, logical, relation.schema, is_kept)) do
    if not is_listed[id] then options.say(("%s: dropped an index that the rules do not list"):format(logical.name)) end
  end
  for _, source in ipairs(logical.sources) do drop_unused_entries(dispatcher, source) end
  for _, index in ipairs(wanted) do
    local count = build(dispatcher, index, relation.primary_key)
    options.say(("%s.%s: built, with %d %s"):format(logical.name, index.rule.column, count,
      count == 1 and "entry" or "entries"))
  end
end

local function update_schema(session, options, exists)
  local rules = session.generation.rules
  if options.schema then assert(session:query("SET search_path = " .. quote.name(options.schema))) end
  local live = introspect.catalog(session.dispatcher, rules, catalog.new())
  -- A name with capitals may have been created folded or as written.
  for _, logical in ipairs(rules.spellings) do
    local relation = logical.kind == "sharded" and live:get(logical.schema, logical.name)
    if relation then
      exists[logical.name:lower()] = true
      update_table(session, logical, relation, options)
    end
  end
end

local function update_all(session, options)
  local rules, exists = session.generation.rules, {}
  local taken, message = session:query(TAKE_LOCK)
  if not (taken and taken[1].is_taken) then
    errors.raise("wrong_state", "%s", message or "another `moonshard index` is running on these databases")
  end
  update_schema(session, options, exists)
  for _, schema in ipairs(options.more_schemas or {}) do
    update_schema(session, { schema = schema, rebuild = options.rebuild, say = options.say }, exists)
  end
  for _, rule in ipairs(rules.lookup_indexes or {}) do
    if not exists[rule.table.name:lower()] then
      errors.raise("undefined_table", 'table "%s" does not exist: create it before its lookup index', rule.table.name)
    end
  end
end

---@param engine moonshard.Engine
---@param options moonshard.IndexOptions
---@return true? ok
---@return string? message
---@return string? sqlstate
function lookup_indexes.update(engine, options)
  local session = engine:session()
  local ok, failure = pcall(update_all, session, options)
  session:close()
  if ok then return true end
  return errors.report(failure)
end

return lookup_indexes
