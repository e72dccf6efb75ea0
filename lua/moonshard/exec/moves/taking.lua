-- Gets a row past the foreign key of the node that it is leaving.
--
-- `UPDATE comment SET post_id = 4` fails on the comment's old node if post 4 lies elsewhere. PostgreSQL checks a
-- foreign key when the statement ends, and skips a row that is gone by then. So a function in RETURNING *takes* each
-- updated row: it locks, reads and deletes the row and its child rows, by the queries that the mover would have sent.
-- The mover then only inserts them, which checks the foreign key on the new node.
local control_connection = require "moonshard.pg.control_connection"
local followers = require "moonshard.exec.moves.followers"
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"
local mover = require "moonshard.exec.moves.mover"
local quote = require "moonshard.sql.quote"
local stored_tables = require "moonshard.exec.moves.stored_tables"
local triggers = require "moonshard.exec.lookup_index.triggers"

local taking = {}

local STEPS_SETTING, LATER_SETTING = "moonshard.take_steps", "moonshard.take_changes"

-- The triggers of a lookup index fire for these deletes before they do for the UPDATE. The changes that they list are
-- set aside, and FINISH appends them after the UPDATE's.
local BODY = ([[
DECLARE
  steps pg_catalog.json := pg_catalog.current_setting('{steps}')::pg_catalog.json
    -> (SELECT relname::pg_catalog.text FROM pg_catalog.pg_class WHERE oid = table_id);
  changes pg_catalog.text := pg_catalog.current_setting('{changes}', true);
  ctids pg_catalog.text[] := ARRAY[ARRAY[row_id]::pg_catalog.text];
  taken pg_catalog.json[];
  step record;
BEGIN
  FOR i IN 1 .. pg_catalog.json_array_length(steps) LOOP
    EXECUTE steps -> (i - 1) ->> 'read' INTO step
      USING ctids[(steps -> (i - 1) ->> 'follows')::pg_catalog.int4 + 1]::pg_catalog.tid[];
    ctids[i + 1] := step.ctids;
    taken[i] := step.contents;
  END LOOP;
  PERFORM pg_catalog.set_config('{changes}', pg_catalog.current_setting('{later}'), true);
  FOR i IN REVERSE pg_catalog.json_array_length(steps) .. 1 LOOP
    CONTINUE WHEN ctids[i + 1] IS NULL OR steps -> (i - 1) ->> 'delete' IS NULL;
    EXECUTE steps -> (i - 1) ->> 'delete' USING ctids[i + 1]::pg_catalog.tid[];
  END LOOP;
  PERFORM pg_catalog.set_config('{later}', pg_catalog.current_setting('{changes}'), true),
    pg_catalog.set_config('{changes}', COALESCE(changes, ''), true);
  RETURN pg_catalog.to_json(taken);
END]]):gsub("{(%a+)}", { steps = STEPS_SETTING, later = LATER_SETTING, changes = triggers.CHANGES_SETTING })

---@type moonshard.MetadataTable
local FUNCTION = {
  name = "take_row_v1", needed_by = "moving a row that has a foreign key",
  functions = { "%s.take_row_v1(table_id pg_catalog.oid, row_id pg_catalog.tid) RETURNS pg_catalog.json "
    .. "LANGUAGE plpgsql SET DateStyle = ISO SET extra_float_digits = 3 AS " .. quote.string(BODY) },
}

local BEGIN = ("SELECT pg_catalog.set_config('%s', $1, true) IS NULL, pg_catalog.set_config('%s', '', true)")
  :format(STEPS_SETTING, LATER_SETTING)
local FINISH = ("SELECT pg_catalog.set_config('%s', pg_catalog.concat(pg_catalog.current_setting('%s', true), "
  .. "pg_catalog.current_setting('%s')), true) IS NULL")
  :format(triggers.CHANGES_SETTING, triggers.CHANGES_SETTING, LATER_SETTING)
local READ = "SELECT pg_catalog.array_agg(id)::pg_catalog.text AS ctids, pg_catalog.json_agg(cells) AS contents "
  .. "FROM (SELECT t.ctid, ARRAY[%s] FROM %s AS t WHERE %s FOR UPDATE OF t) AS found (id, cells)"
-- Unlike a cast, concat gives the text that a client would get.
local AS_TEXT = "CASE WHEN pg_catalog.num_nulls(t.%s) = 0 THEN pg_catalog.concat(t.%s) END"

---@type table<moonshard.Pool, string> the function's name, where it is known to exist
local function_on = setmetatable({}, { __mode = "k" })

---For each node that the UPDATE runs on: a batch for its own rows, then one for each table that may follow them.
---They have no destination yet.
---@alias moonshard.TakeSteps table<moonshard.DataNode, moonshard.MoveBatch[]>

-- Rows that follow only by a foreign key are read but not deleted: ON UPDATE CASCADE has yet to give them the new key.
local function list_steps(session, level)
  local steps = {}
  while level[1] do
    mover.describe(session, level)
    local following = {}
    for _, batch in ipairs(level) do
      local root = batch.parent and batch.parent.root or batch.from
      steps[root], batch.root = steps[root] or {}, root
      if batch.origin then table.insert(steps[root], batch) end
      for _, follower in ipairs(batch.origin and not batch.refers and followers.of(session, batch) or {}) do
        following[#following + 1] = follower
      end
    end
    level = following
  end
  return steps
end

local function for_function(batches)
  local list, number_of = {}, {}
  for i, batch in ipairs(batches) do
    local origin, cells = batch.origin, {}
    for j, name in ipairs(origin.columns) do cells[j] = AS_TEXT:format(quote.name(name), quote.name(name)) end
    cells[#cells + 1] = ("t.ctid::pg_catalog.text, pg_catalog.concat(%s)"):format(batch.must_stay or "false")
    local may_delete = not (batch.refers or stored_tables.trigger_on(origin, "DELETE"))
    number_of[batch] = i
    list[i] = {
      read = READ:format(table.concat(cells, ", "), origin.sql, batch.condition or stored_tables.LISTED),
      delete = may_delete and ("DELETE FROM %s AS t WHERE %s"):format(origin.sql, stored_tables.LISTED) or nil,
      follows = batch.parent and number_of[batch.parent] or 0,
    }
  end
  return list
end

---Tells the function on each source what to take.
---@param session moonshard.Session in the UPDATE's transaction
---@param operator moonshard.MoveRows
---@param places moonshard.Place[]
---@return string? name of the function; nil if rows cannot be taken
---@return moonshard.TakeSteps? steps
function taking.begin(session, operator, places)
  local pools, roots, on_source, units, name = session.dispatcher.pools, {}, {}, {}, nil
  for i, place in ipairs(places) do
    roots[i] = { table = operator.target.table, schema = operator.schema, from = place[operator.target.index] }
  end
  local steps = list_steps(session, roots)
  for _, root in ipairs(roots) do
    mover.require_removable(root)
    -- An AFTER UPDATE trigger would find its row deleted.
    if stored_tables.trigger_on(root.origin, "UPDATE", true) then return nil end
    on_source[root.from.source] = on_source[root.from.source] or {}
    on_source[root.from.source][root.from.table] = for_function(steps[root.from])
  end
  for source, by_table in pairs(on_source) do
    local pool = pools:of(source)
    function_on[pool] = function_on[pool]
      or control_connection.run(pool.source, pools.host, metadata.create, FUNCTION).table
    -- One text goes to all the nodes.
    if name and name ~= function_on[pool] then return nil end
    name, units[#units + 1] = function_on[pool], { source = source, sql = BEGIN, params = { json.encode(by_table) } }
  end
  session.dispatcher:run(units)
  return name, steps
end

-- Gives a batch that has a destination its rows, and the batches that follow it.
local function fill(batch, steps, results)
  local batch_for = {}
  for i, step in ipairs(steps) do
    local own = i == 1 and batch or { table = step.table, schema = step.schema, from = step.from }
    batch_for[step], own.taken, own.followers = own, {}, {}
    if step.parent then
      own.parent = batch_for[step.parent]
      own.to = not step.refers and step.table.nodes_on[own.parent.to.source][1] or nil
      table.insert(own.parent.followers, own)
    end
    for _, taken in ipairs(results) do
      if type(taken[i]) == "table" then table.move(taken[i], 1, #taken[i], #own.taken + 1, own.taken) end
    end
  end
end

---Call after the UPDATE, and then hand the batches to the mover.
---@param dispatcher moonshard.Dispatcher
---@param steps moonshard.TakeSteps
---@param batches moonshard.MoveBatch[] that have, in place of each row's ctid, what the function gave for it
function taking.finish(dispatcher, steps, batches)
  local units, is_listed = {}, {}
  for _, batch in ipairs(batches) do
    local results, source = {}, batch.from.source
    for i, text in ipairs(batch.ctids) do results[i] = json.decode(text) end
    fill(batch, steps[batch.from], results)
    if not is_listed[source] then units[#units + 1], is_listed[source] = { source = source, sql = FINISH }, true end
  end
  if units[1] then dispatcher:run(units) end
end

return taking
