-- Keeps sequences through the switch, when they move or the table that owns them is replaced. See docs/sequences.md.
local adopt = require "moonshard.exec.sequences.adopt"
local collections = require "moonshard.util.collections"
local common_sql = require "moonshard.admin.common_sql"
local ddl = require "moonshard.admin.reshard.ddl"
local definition = require "moonshard.admin.reshard.definition"
local objects = require "moonshard.admin.reshard.objects"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local sequences = {}

-- The sequence that a column has, and whether the name $3 is taken.
local OWNED = "SELECT coalesce(pg_catalog.pg_get_serial_sequence($1, $2), ''), pg_catalog.to_regclass($3) IS NOT NULL"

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

local function position_of(source, name)
  return { source = source, sql = "SELECT last_value, is_called FROM " .. name }
end

local function set_position(name, position)
  return ("SELECT pg_catalog.setval(%s, %s, '%s')"):format(quote.string(name), position[1], position[2])
end

local function give_to(holder, column, name)
  return ("ALTER SEQUENCE %s OWNED BY %s.%s"):format(name, holder.sql, quote.name(column.name))
end

-- The new holder gets a sequence like the old one's, or has its own made so.
---@param owned string[] the answer to OWNED
---@return string name
---@return string[] statements
local function successor(move, column, owned)
  local new, sequence, list = move.new_holder, column.sequence, {}
  local name, kept = owned[1], quote.qualified(new.schema, sequence.name)
  if name == "" then
    local default = column.default or ""
    local first, last = default:find(quote.string(sequence.sql), 1, true)
    local drawing = first and default:sub(1, first - 1) .. quote.string(kept) .. default:sub(last + 1)
    return kept, {
      ("CREATE SEQUENCE %s AS %s %s"):format(kept, sequence.type, sequence.options),
      ("ALTER SEQUENCE %s OWNER TO %s"):format(kept, move.definition.owner), give_to(new, column, kept),
      drawing and set_default(new, column.name, drawing).sql,
    }
  end
  if new.is_staged then return name, list end
  -- ALTER SEQUENCE has reached only the sequence that was in use, and not this node's own.
  list[1] = ("ALTER SEQUENCE %s AS %s %s %s RESTART"):format(name, sequence.type, sequence.options,
    sequence.options:find "CYCLE" and "" or "NO CYCLE")
  if owned[2] == "t" then return name, list end
  return kept, collections.add(list, ("ALTER SEQUENCE %s RENAME TO %s"):format(name, quote.name(sequence.name)))
end

local function continue(move, column, owned, position)
  local sequence, name, list = column.sequence, successor(move, column, owned)
  collections.add(list, set_position(name, position), ddl.revoke_all(name),
    sequence.comment and ("COMMENT ON SEQUENCE %s IS %s"):format(name, quote.string(sequence.comment)))
  for _, grant in ipairs(sequence.grants) do
    local privilege, role = grant:match "^(%u+) (.*)$"
    list[#list + 1] = ("GRANT %s ON SEQUENCE %s %s"):format(privilege, name, role)
  end
  return name, list
end

local function each_owned(job, fn)
  for _, move in ipairs(job.moves) do
    for _, column in ipairs(move.holder_definition.columns) do
      if column.sequence then fn(move, column) end
    end
  end
end

-- Gives the first row of each query, by its key. Statements are held meanwhile, so all go in one round trip.
local function ask_all(dispatcher, queries)
  local keys, units, rows = {}, {}, {}
  for key, unit in pairs(queries) do keys[#keys + 1], units[#units + 1] = key, unit end
  for i, answer in ipairs(units[1] and dispatcher:run(units, true) or {}) do
    rows[keys[i]] = result.raw(answer).rows[1]
  end
  return rows
end

---Call in the switch's transaction, once the tables have changed places.
---@param job moonshard.ReshardJob
---@param dispatcher moonshard.Dispatcher
---@param retired_schema fun(source: string, schema: string): string
---@param creation moonshard.SourceSql[] makes the views and free sequences that move; a view may name any sequence
function sequences.carry(job, dispatcher, retired_schema, creation)
  local queries, units, marks = {}, {}, {}
  local free = collections.filter(job.objects, function(object) return object.kind == "S" end)
  each_owned(job, function(move, column)
    if not is_replaced(move) or is_handed_over(move, column) then return end
    local old, new, sequence = move.old_holder, move.new_holder, column.sequence
    queries[column] = { source = new.source, sql = OWNED,
      params = { new.sql, column.name, quote.qualified(new.schema, sequence.name) } }
    queries[sequence] = position_of(old.source,
      plan.is_retired(old) and quote.qualified(retired_schema(old.source, old.schema), sequence.name) or sequence.sql)
  end)
  for _, each in ipairs(free) do
    queries[each] = position_of(each.source, quote.qualified(retired_schema(each.source, each.stored), each.name))
  end
  local found = ask_all(dispatcher, queries)
  each_owned(job, function(move, column)
    local new, name, list = move.new_holder, column.sequence.sql, {}
    if found[column] then
      name, list = continue(move, column, found[column], found[column.sequence])
    elseif is_replaced(move) then
      list[1] = give_to(new, column, name)
    end
    for _, sql in ipairs(list) do units[#units + 1] = { source = new.source, sql = sql } end
    marks[#marks + 1] = new.node and move.new.nodes[2] and { source = new.source, name = name }
  end)
  collections.add_all(units, creation)
  for _, each in ipairs(free) do
    units[#units + 1] = { source = each.destination, sql = set_position(each.sql, found[each]) }
  end
  if units[1] then dispatcher:run(units, true) end
  for _, each in ipairs(marks) do adopt.mark(dispatcher, each.source, each.name) end
end

return sequences
