-- `moonshard reshard`: takes the databases from the previous rules to the new ones, beside live traffic.
--
-- It stages the new nodes, logs changes on the old ones, copies, catches up, compares and switches. Each step finds in
-- the databases how far it had got, so a run may be killed anywhere. docs/resharding.md is the user's view.
local adopt = require "moonshard.exec.sequences.adopt"
local backfill = require "moonshard.admin.reshard.backfill"
local changes = require "moonshard.admin.reshard.changes"
local checksums = require "moonshard.admin.reshard.checksums"
local collections = require "moonshard.util.collections"
local default_source = require "moonshard.admin.reshard.default_source"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local estimate = require "moonshard.admin.reshard.estimate"
local fingerprint = require "moonshard.topology.fingerprint"
local generation = require "moonshard.generation"
local inventory = require "moonshard.admin.reshard.inventory"
local key_check = require "moonshard.exec.encryption.key_check"
local lookup_indexes = require "moonshard.admin.lookup_indexes"
local obstacles = require "moonshard.admin.reshard.obstacles"
local partitions = require "moonshard.admin.reshard.partitions"
local plan = require "moonshard.admin.reshard.plan"
local planner = require "moonshard.admin.reshard.planner"
local pools = require "moonshard.exec.pools"
local records = require "moonshard.admin.records"
local reshard_connection = require "moonshard.admin.reshard.connection"
local resharding = require "moonshard.exec.record.resharding"
local shared_objects = require "moonshard.admin.reshard.shared_objects"
local shells = require "moonshard.exec.catalog.shells"
local stage = require "moonshard.admin.reshard.stage"
local switch = require "moonshard.admin.reshard.switch"

local reshard = {}

---@class moonshard.ReshardOptions
---@field say fun(line: string)
---@field progress fun(label: string, done: number, total: number) in rows; the total is an estimate
---@field max_rate? number rows a second
---@field pg_dump? string the program that reads types, functions and views for their new data source
---@field no_switch? boolean stop when the copy has caught up and is compared

local PLAN_TRIES = 5
local LOCK = "SELECT pg_catalog.pg_%sadvisory_lock(pg_catalog.hashtextextended('moonshard reshard ' || $1, 0))"
local RETIRED = "SELECT c.oid::regclass::text AS sql FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
  .. "WHERE nspname = ANY ($1::name[]) AND relkind::text = ANY ($2::text[])"

-- The lock is held by the connection that writes, so a killed run's last statement ends before the next run starts.
local function connect(job)
  local by_name = {}
  for _, source in ipairs(job.rules.all_sources) do by_name[source.name] = source end
  for _, name in ipairs(collections.sorted_keys(by_name)) do
    if by_name[name].pgbouncer then
      errors.refuse('data source "%s" is behind PgBouncer: run this with rules that connect directly', name)
    end
    job.readers[name] = reshard_connection.open(by_name[name], job.pools.host)
    job.writers[name] = reshard_connection.open(by_name[name], job.pools.host)
    if job.writers[name]:value(LOCK:format "try_", name) ~= "t" then
      job.options.say "waiting for another run to end"
      job.writers[name]:value(LOCK:format "", name)
    end
  end
end

local function with_job(engine, options, fn)
  local pair = engine.current.switchover
  local rules = pair and pair.new.rules or engine.rules
  local job = { rules = rules, old = rules.previous, options = options, readers = {}, writers = {}, moves = {} }
  job.pools = pools.new(rules, engine.pools.host)
  -- Even under `defaultType: LOCAL`: a switch that committed on only some sources could not be finished.
  job.pools.best_effort = false
  local ok, answer = pcall(function()
    connect(job)
    switch.await_earlier(job)
    return fn(job)
  end)
  for _, by_source in ipairs { job.readers, job.writers } do
    for _, on in pairs(by_source) do on.connection:close() end
  end
  job.pools:close()
  if not ok then error(answer, 0) end
  return answer
end

local function status(job)
  if job.old then return resharding.status(job.pools, job.rules) end
  errors.raise("wrong_state", "%s has no `previous`: put `previous: OLD.yaml` at its top, and deploy it first",
    job.rules.path)
end

-- Refuses previous rules that are not those which placed the rows. Tables from release 0.1.0 get their one sequence.
local function prepare_old(job, engine)
  local old = generation.new(job.old, job.pools.host, engine.current.options, engine.current.meter)
  local dispatcher = dispatchers.new(old.pools)
  local ok, failure = pcall(function()
    for _, move in ipairs(job.moves) do
      old.records:check(dispatcher, move.old, move.schema)
      if job.old:encrypted_columns(move.schema, move.name) then
        key_check.table(dispatcher, job.old, move.schema, move.name)
      end
      if move.old.kind ~= "single" and shells.ensure(dispatcher, job.old, move.schema, move.name) then
        dispatcher:atomically(adopt.run, dispatcher, job.old, move.schema, move.name)
      end
    end
  end)
  old.pools:close()
  if not ok then error(failure, 0) end
end

local function roll_back(job)
  for _, by_source in ipairs { job.readers, job.writers } do
    for _, on in pairs(by_source) do on:rollback() end
  end
end

local function copy_table(job, move, state)
  stage.create(job, move)
  changes.capture(job, move)
  changes.despite_conflicts(function(try)
    -- An old node that has appeared since the indexes were added may have taken a row that is staged already.
    if try > 1 then
      roll_back(job)
      stage.restart(job, move)
    end
    backfill.run(job, move)
  end)
  state.is_copied[move] = true
  changes.despite_conflicts(function(try)
    if try > 1 then changes.catch_up(job, move) end
    stage.add_indexes(job, move)
  end)
end

local function copy_and_switch(job, id, state)
  for _, move in ipairs(job.moves) do changes.capture(job, move) end
  for _, move in ipairs(job.moves) do
    if not state.is_copied[move] then copy_table(job, move, state) end
  end
  reshard_connection.on_each(job.writers, function(on) partitions.attach(job, on) end)
  for _, move in ipairs(collections.filter(job.moves, function(each) return each.origins[1] end)) do
    changes.catch_up(job, move)
    local count = checksums.compare(job, move)
    job.options.say(("%s: copied to %d of %d nodes; the checksums of %d rows agree"):format(move.name,
      #plan.targets(move), #plan.places_of(move, move.new.nodes), count))
  end
  if job.options.no_switch then return end
  job.options.say(("switched, holding statements for %.2f s"):format(switch.run(job, id)))
end

-- Rows have turned up that leave or join nodes which were to be left alone, or that need more later tables.
local function stage_nodes(job, wanted, state)
  roll_back(job)
  for _, move in ipairs(job.moves) do
    if collections.any(move.places, function(place) return wanted[place] and place.is_old end) then
      stage.restart(job, move)
    end
    for _, place in ipairs(move.places) do
      if not place.is_staged and (wanted[place] or place.is_new and not place.is_old) then
        place.is_staged, state.is_copied[move] = true, nil
      end
    end
  end
end

local function plan_and_move(job, engine)
  planner.make(job)
  obstacles.check(job)
  prepare_old(job, engine)
  planner.make(job)
  shared_objects.create_everywhere(job)
  if not (job.moves[1] or fingerprint.changed(job.old, job.rules)[1]) then return job.options.say "no table moves" end
  local id, state = resharding.announce(job.pools, job.rules, job.moves), { is_copied = {} }
  repeat
    local ok, failure = errors.try(copy_and_switch, job, id, state)
    if not ok then stage_nodes(job, failure.nodes_to_stage or error(failure, 0), state) end
  until ok
end

-- A failure may have left a reader in the middle of a COPY.
local function find_change(job)
  for _, source in ipairs(job.rules.all_sources) do
    job.readers[source.name].connection:close()
    job.readers[source.name] = reshard_connection.open(source, job.pools.host)
  end
  roll_back(job)
  return inventory.find_change(job)
end

-- A step may fail for a table that was made after the plan, such as next month's. The next try goes on as a rerun does.
local function move_tables(job, engine)
  if default_source.changes(job) then
    job.options.say(("the default data source changes from %s to %s"):format(job.old.default_source,
      job.rules.default_source))
  end
  for try = 1, PLAN_TRIES do
    local ok, failure = errors.try(plan_and_move, job, engine)
    if ok then return end
    if failure.sqlstate ~= errors.sqlstate.wrong_state or try == PLAN_TRIES then error(failure, 0) end
    local is_asked, change = errors.try(find_change, job)
    if not (is_asked and change) then error(failure, 0) end
  end
end

-- This runs also if no table moves, and again in each later run.
local function build_lookup_indexes(engine, options)
  engine:follow_record()
  if not engine.rules.lookup_indexes then return end
  local schemas, schemas_of = {}, records.other_schemas(engine)
  for _, rule in ipairs(engine.rules.lookup_indexes) do
    for _, schema in ipairs(schemas_of[rule.table.name] or {}) do
      if not collections.index_of(schemas, schema) then schemas[#schemas + 1] = schema end
    end
  end
  local ok, message, sqlstate = lookup_indexes.update(engine, { say = options.say, more_schemas = schemas })
  if not ok then error(errors.new(sqlstate --[[@as string]], message --[[@as string]]), 0) end
end

---@param engine moonshard.Engine of the new rules
---@param options moonshard.ReshardOptions
function reshard.run(engine, options)
  with_job(engine, options, function(job)
    if status(job) == "switched" then options.say "already switched" else move_tables(job, engine) end
    if options.no_switch then return end
    for _, on in pairs(job.writers) do switch.validate(on) end
    build_lookup_indexes(engine, options)
  end)
end

---Changes nothing, and refuses what `run` would.
---@param engine moonshard.Engine
---@param options moonshard.ReshardOptions
---@return moonshard.ReshardFlow[]
function reshard.dry_run(engine, options)
  return with_job(engine, options, function(job)
    if status(job) == "switched" then return {} end
    planner.make(job)
    obstacles.check(job)
    return estimate.flows(job)
  end)
end

---Removes all that a run has made before its switch.
---@param engine moonshard.Engine
---@param options moonshard.ReshardOptions
function reshard.abandon(engine, options)
  with_job(engine, options, function(job)
    if status(job) == "switched" then
      errors.raise("wrong_state", "the switch has happened: to go back, reshard to the old rules")
    end
    -- The copies go before the logs, so that a kill cannot leave a copy that misses changes.
    for _, on in pairs(job.writers) do on:run(stage.removal(on)) end
    for _, on in pairs(job.writers) do changes.stop(on) end
    resharding.abandon(job.pools, job.rules)
  end)
end

-- Without CASCADE, so that nothing goes that someone has built on them since.
local function drop_all(on, schemas, what, kinds)
  local names = collections.map(schemas[1] and on:catalog(RETIRED, schemas, kinds) or {}, function(row)
    return row.sql
  end)
  if names[1] then on:run { ("DROP %s %s"):format(what, table.concat(names, ", ")) } end
  return #names
end

---Drops the old nodes that earlier switches have set aside.
---@param engine moonshard.Engine
---@param options moonshard.ReshardOptions
---@return integer count of tables
function reshard.drop_old(engine, options)
  return with_job(engine, options, function(job)
    local count = 0
    for _, on in pairs(job.writers) do
      switch.validate(on)
      local schemas = stage.schemas(on, "old")
      count = count + drop_all(on, schemas, "TABLE", "{r,p}")
      drop_all(on, schemas, "SEQUENCE", "{S}")
      for _, schema in ipairs(schemas) do on:run { "DROP SCHEMA " .. schema } end
    end
    return count
  end)
end

return reshard
