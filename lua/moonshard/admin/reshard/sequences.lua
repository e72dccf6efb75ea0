-- Keeps sequences through the switch, when they move or the table that owns them is replaced. See docs/sequences.md.
local adopt = require "moonshard.exec.sequences.adopt"
local common_sql = require "moonshard.admin.common_sql"
local ddl = require "moonshard.admin.reshard.ddl"
local definition = require "moonshard.admin.reshard.definition"
local objects = require "moonshard.admin.reshard.objects"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local sequences = {}

local OWNED = "SELECT pg_catalog.pg_get_serial_sequence($1, $2)"

-- The defaults that draw from a sequence which their own table does not own.
local BORROWERS = [[
SELECT nspname AS schema, t.relname AS name, attname AS column, pg_get_expr(adbin, adrelid) AS default,
  (SELECT nspname FROM pg_namespace WHERE oid = s.relnamespace) AS sequence_schema, s.relname AS sequence,
  (SELECT relname FROM pg_class WHERE oid = owned.refobjid) AS owner
FROM pg_attrdef a JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
JOIN pg_class t ON t.oid = adrelid JOIN pg_namespace n ON n.oid = t.relnamespace
JOIN pg_depend d ON d.classid = a.tableoid AND d.objid = a.oid
JOIN pg_class s ON d.refclassid = s.tableoid AND d.refobjid = s.oid AND s.relkind = 'S'
LEFT JOIN pg_depend owned ON owned.classid = s.tableoid AND owned.objid = s.oid AND owned.refclassid = s.tableoid
WHERE t.relkind IN ('r', 'p') AND owned.refobjid IS DISTINCT FROM t.oid AND ]] .. common_sql.IS_USER_SCHEMA
  .. " ORDER BY 1, 2, 3"

local function set_default(place, column, default)
  return { source = place.source,
    sql = ("ALTER TABLE ONLY %s ALTER %s SET DEFAULT %s"):format(place.sql, quote.name(column), default) }
end

local function source_after(job, find, source, borrower)
  local object = objects.at(job, source, borrower.sequence_schema, borrower.sequence)
  if object then return object.destination end
  local place, move = find(source, borrower.sequence_schema, borrower.owner or borrower.sequence)
  return move and place == move.old_holder and move.new_holder.source or source
end

local function plan_borrower(job, find, source, borrower, found)
  local place, move = find(source, borrower.schema, borrower.name)
  if move and move.merged_into then return end
  local is_holder, home = not move or place == move.old_holder, move and move.new_holder.source or source
  if is_holder and home ~= source_after(job, find, source, borrower) then
    table.insert(found.refusals, ("%s: it and the sequence %s of its column %s would be on different data sources: "
      .. "give the sequence to the column with ALTER SEQUENCE ... OWNED BY"):format(borrower.name, borrower.sequence,
      borrower.column))
  end
  if not move then return end
  local held = definition.column(move.holder_definition, borrower.column) or {}
  if place ~= move.new_holder and not plan.is_retired(place) then
    table.insert(found.defaults, set_default(place, borrower.column, ddl.bind_late(held.default or borrower.default)))
  end
  if is_holder and home ~= source then
    table.insert(found.defaults, set_default(move.new_holder, borrower.column, borrower.default))
  end
end

---A table and the sequences of its defaults must end on one data source. Only that table may then depend on them.
---@param job moonshard.ReshardJob
---@return { defaults: moonshard.SourceSql[], refusals: string[] } plan the defaults are for the end of the switch
function sequences.plan(job)
  local find, found = plan.finder(job), { defaults = {}, refusals = {} }
  for _, source in ipairs(job.old.source_names) do
    for _, each in ipairs(job.readers[source]:catalog(BORROWERS)) do plan_borrower(job, find, source, each, found) end
  end
  return found
end

local function is_replaced(move)
  return move.old_holder ~= move.new_holder or move.new_holder.is_staged
end

-- A serial column's sequence stays as it is, with its grants and whatever else uses it. An identity's cannot be taken
-- from its table.
local function is_handed_over(move, column)
  return not column.identity and move.old_holder.source == move.new_holder.source
end

---@param move moonshard.ReshardMove
---@return string[] statements for the old holder's source, before that table is moved
function sequences.release(move)
  local list = {}
  for _, column in ipairs(is_replaced(move) and move.holder_definition.columns or {}) do
    if column.sequence and is_handed_over(move, column) then
      list[#list + 1] = ("ALTER SEQUENCE %s OWNED BY NONE"):format(column.sequence.sql)
    end
  end
  return list
end

local function runner(dispatcher)
  return function(place, sql, ...)
    local answer = dispatcher:run({ { source = place.source, sql = sql, params = { ... } } }, true)[1]
    local value = sql:find "^SELECT" and result.first_column(answer)[1]
    return type(value) == "string" and value or nil
  end
end

local function copy_position(run, from, from_name, to, to_name)
  local last, is_called = run(from, "SELECT last_value || ' ' || is_called FROM " .. from_name):match "(.*) (.*)"
  run(to, "SELECT pg_catalog.setval($1, $2, $3)", to_name, last, is_called)
end

local function attach(run, move, column, name)
  local new, default = move.new_holder, column.default or ""
  local first, last = default:find(quote.string(column.sequence.sql), 1, true)
  run(new, ("ALTER SEQUENCE %s OWNED BY %s.%s"):format(name, new.sql, quote.name(column.name)))
  if not first then return end
  run(new, set_default(new, column.name, default:sub(1, first - 1) .. quote.string(name) .. default:sub(last + 1)).sql)
end

local function continue(run, move, column, retired_schema)
  local old, new, sequence = move.old_holder, move.new_holder, column.sequence
  local name = run(new, OWNED, new.sql, column.name)
  if not name then
    name = quote.qualified(new.schema, sequence.name)
    run(new, ("CREATE SEQUENCE %s AS %s %s"):format(name, sequence.type, sequence.options))
    run(new, ("ALTER SEQUENCE %s OWNER TO %s"):format(name, move.definition.owner))
    attach(run, move, column, name)
  elseif not new.is_staged then
    -- ALTER SEQUENCE has reached only the sequence that was in use, and not this node's own.
    run(new, ("ALTER SEQUENCE %s AS %s %s %s RESTART"):format(name, sequence.type, sequence.options,
      sequence.options:find "CYCLE" and "" or "NO CYCLE"))
    local kept = quote.qualified(new.schema, sequence.name)
    if not run(new, "SELECT pg_catalog.to_regclass($1)", kept) then
      run(new, ("ALTER SEQUENCE %s RENAME TO %s"):format(name, quote.name(sequence.name)))
      name = kept
    end
  end
  local old_name = plan.is_retired(old) and quote.qualified(retired_schema, sequence.name) or sequence.sql
  copy_position(run, old, old_name, new, name)
  if sequence.comment then run(new, ("COMMENT ON SEQUENCE %s IS %s"):format(name, quote.string(sequence.comment))) end
  run(new, ddl.revoke_all(name))
  for _, grant in ipairs(sequence.grants) do
    local privilege, role = grant:match "^(%u+) (.*)$"
    run(new, ("GRANT %s ON SEQUENCE %s %s"):format(privilege, name, role))
  end
end

---Call in the switch's transaction, once the tables have changed places.
---@param dispatcher moonshard.Dispatcher
---@param move moonshard.ReshardMove
---@param retired_schema string where the old holder is now, if it has been retired
function sequences.carry(dispatcher, move, retired_schema)
  local run, new = runner(dispatcher), move.new_holder
  for _, column in ipairs(move.holder_definition.columns) do
    local sequence = column.sequence
    if sequence and is_replaced(move) and is_handed_over(move, column) then
      run(new, ("ALTER SEQUENCE %s OWNED BY %s.%s"):format(sequence.sql, new.sql, quote.name(column.name)))
    elseif sequence and is_replaced(move) then
      continue(run, move, column, retired_schema)
    end
    if sequence and new.node and move.new.nodes[2] then
      adopt.mark(dispatcher, new.source, assert(run(new, OWNED, new.sql, column.name)))
    end
  end
end

---Like `carry`, for a sequence that no column owns, once it has been made on its new source.
---@param dispatcher moonshard.Dispatcher
---@param object moonshard.ReshardObject
---@param retired_schema string where the old one is now
function sequences.carry_object(dispatcher, object, retired_schema)
  copy_position(runner(dispatcher), object, quote.qualified(retired_schema, object.name),
    { source = object.destination }, object.sql)
end

return sequences
