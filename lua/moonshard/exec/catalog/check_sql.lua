-- Writes the queries that fail when a table or a function is no longer as the catalog has it.
local bit = require "bit"
local index_of = require("moonshard.util.collections").index_of
local on_change = require "moonshard.pg.on_change"
local placement = require "moonshard.topology.placement"
local queries = require "moonshard.exec.catalog.introspect_sql"
local quote = require "moonshard.sql.quote"
local stamps = require "moonshard.exec.catalog.stamps"
local stored_code = require "moonshard.exec.catalog.stored_code"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local check_sql = {}

-- The parts of a table that a check can cover, as bits. COLUMNS includes KEYS, and MODIFIERS includes both.
-- KEYS and COLUMNS look only at the row type: they scan nothing, and no snapshot hides a change from them.
local KEYS, COLUMNS, MODIFIERS, TRIGGERS, DEFAULTS, KEY_DEFAULTS, VIEW = 1, 3, 7, 8, 16, 32, 64
check_sql.parts = {
  KEYS = KEYS, COLUMNS = COLUMNS, MODIFIERS = MODIFIERS, TRIGGERS = TRIGGERS, DEFAULTS = DEFAULTS,
  KEY_DEFAULTS = KEY_DEFAULTS, VIEW = VIEW,
}

check_sql.MARK = "moonshard: changed definition"
-- The name of the checked row. It shows in the server's error if a column has gone.
local ROW = "moonshard_checked"
check_sql.ROW = ROW

local VERDICT = "WHERE (CASE WHEN %s THEN 'f' ELSE '" .. check_sql.MARK .. "' END)::pg_catalog.bool"
-- The WITH query is never run, but parsing it locks the table until the transaction ends.
local OF_TABLE = "WITH locked AS (SELECT FROM %s) SELECT FROM (SELECT (NULL::%s).*) " .. ROW .. " "
local COLLATABLE = { text = true, varchar = true, bpchar = true }

---A check of one physical table, or of functions on one data source.
---Columns and trigger events must be the same on all nodes. A default or a function's body need not be: think of
---a `shard_id()` that returns another constant on each source. Those are in `stamp`, whose value may differ by node.
---@class moonshard.Check
---@field sql string
---@field on_change? string the same check, but once prepared it does its work only after the table has changed
---@field reads_catalog? boolean what it finds depends on the snapshot
---@field lock? string to be parsed or bound ahead of `sql`, and never run
---@field table? string the physical table's quoted name
---@field relation? moonshard.Relation
---@field stamp? string an SQL expression
---@field expect fun(value: string) makes `sql` want this value of `stamp`

local function joined(expressions)
  return ([[pg_catalog.array_to_string(ARRAY[%s]::pg_catalog.text[], ',')]]):format(table.concat(expressions, ", "))
end

local function equals(expression, value)
  return ([[%s = %s COLLATE pg_catalog."C"]]):format(expression, quote.string(value))
end

local function types_are(relation, names)
  local found, expected = {}, {}
  for _, name in ipairs(names) do
    local column, value = relation.column_named[name], ROW .. "." .. quote.name(name)
    if column then
      table.insert(found, ("pg_catalog.pg_typeof(%s)"):format(value))
      table.insert(expected, relation.declared_types[name])
    end
    if column and COLLATABLE[column.type] then
      -- The cast keeps the collation. Without it, a new type that has none would fail the check with another error.
      table.insert(found, ("pg_catalog.pg_collation_for(%s::pg_catalog.text)"):format(value))
      table.insert(expected, column.collation or '"default"')
    end
  end
  return equals(joined(found), table.concat(expected, ","))
end

local function has(parts, part)
  return bit.band(parts, part) == part
end

local function row_type_is(use, parts)
  local relation, names = use.relation, {}
  if not has(parts, COLUMNS) then return types_are(relation, placement.of(use.table).columns) end
  for i, column in ipairs(relation.columns) do names[i] = column.name end
  return types_are(relation, names)
    .. " AND pg_catalog.row_to_json(" .. ROW .. ".*)::pg_catalog.text = " .. quote.string(relation.null_row)
end

local function table_stamps(use, oid, parts)
  local relation, found, expected = use.relation, {}, {}
  local function add(expression, value)
    found[#found + 1], expected[#found + 1] = expression, value
  end
  -- A table with no triggers needs no such stamp: CREATE TRIGGER would change its `trigger_events`.
  if has(parts, TRIGGERS) and relation.stamps.trigger_functions ~= "{}" then
    add(stamps.trigger_functions:format(oid), relation.stamps.trigger_functions)
  end
  if has(parts, TRIGGERS) and unique_keys.apply_to(use.table) then
    add(stamps.unique_indexes:format(oid), relation.stamps.unique_indexes)
  end
  if has(parts, DEFAULTS) then add(stamps.defaults:format(oid), relation.stamps.defaults) end
  for _, name in ipairs(has(parts, KEY_DEFAULTS) and placement.of(use.table).columns or {}) do
    local default = (relation.column_named[name] or {}).default or ""
    if not default:find("nextval(", 1, true) then add(stamps.default_of:format(oid, quote.string(name)), default) end
  end
  if has(parts, VIEW) then add(stamps.view:format(oid), relation.stamps.view) end
  return found[1] and joined(found), table.concat(expected, ",")
end

-- Whether all that a write's check reads belongs to the table itself. A trigger's function, a domain's default and the
-- roles that row security binds can change while the table does not.
local function is_self_contained(relation, parts)
  for _, column in ipairs(has(parts, DEFAULTS) and relation.columns or {}) do
    if column.domain then return false end
  end
  return has(parts, TRIGGERS) and relation.kind == "r" and relation.stamps.trigger_events == stamps.NO_TRIGGER_EVENTS
end

local function new_check(stamp, value, write, watched, reads_catalog)
  local check = { stamp = stamp, reads_catalog = reads_catalog }
  function check.expect(wanted)
    check.sql = write(stamp and equals(stamp, wanted) or "true")
    -- CREATE INDEX CONCURRENTLY ends with no change to the table, which `on_change` would not notice.
    local can_watch = watched and not check.sql:find(stamps.UNBUILT .. "[,}]")
    check.on_change = can_watch and on_change.sql(watched, check.sql, reads_catalog) or nil
  end
  check.expect(value)
  return check
end

local function table_check(use, node, parts)
  local relation = use.relation
  local name = quote.qualified(relation.schema, node.table)
  local oid = quote.string(name) .. "::pg_catalog.regclass"
  local stamp, value = table_stamps(use, oid, parts)
  local only_row_type = parts == COLUMNS and relation.kind == "r"
  local check = new_check(stamp, value, function(stamp_holds)
    local stored = { stamp and stamp_holds }
    if has(parts, MODIFIERS) then table.insert(stored, equals(queries.stamp:format(oid), relation.stamp)) end
    if has(parts, MODIFIERS) and not relation.row_security then
      table.insert(stored, ("NOT pg_catalog.row_security_active(%s)"):format(oid))
    end
    local is_plain = relation.stamps.trigger_events == stamps.NO_TRIGGER_EVENTS
    if has(parts, TRIGGERS) and not is_plain then
      table.insert(stored, equals(stamps.trigger_events:format(oid), relation.stamps.trigger_events))
    end
    if has(parts, KEY_DEFAULTS) then table.insert(stored, stamps.defaults_are_current:format(oid)) end
    local condition = row_type_is(use, parts)
    if has(parts, TRIGGERS) and is_plain then
      condition = condition .. " AND " .. stamps.has_no_trigger_events:format(oid, oid)
    end
    if stored[1] then
      -- A table that is newer than the transaction's snapshot is not in pg_class there. Its row type must do.
      condition = ("%s AND (%s OR NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = %s))"):format(
        condition, table.concat(stored, " AND "), oid)
    end
    return OF_TABLE:format(name, name) .. VERDICT:format(condition)
  end, (only_row_type or is_self_contained(relation, parts)) and name, not only_row_type)
  check.relation, check.table = relation, name
  -- CREATE TRIGGER does not wait for readers. Without a writer's lock, it could commit between check and write.
  if has(parts, TRIGGERS) and (relation.kind == "r" or relation.kind == "p") then
    check.lock = "DELETE FROM ONLY " .. name .. " AS moonshard_locked WHERE false"
  end
  return check
end

---@param use moonshard.TableUse
---@param node moonshard.DataNode
---@param parts integer
---@return moonshard.Check
function check_sql.of_table(use, node, parts)
  local relation = use.relation
  relation.checks = relation.checks or {}
  local made = relation.checks[parts] or {}
  relation.checks[parts], made[node] = made, made[node] or table_check(use, node, parts)
  return made[node]
end

---Checks a plan's functions, and the code of the tables that `of_table` does not cover.
---@param plan moonshard.Plan
---@param known moonshard.Catalog
---@param source string
---@return moonshard.Check
function check_sql.of_code(plan, known, source)
  local found, expected = {}, {}
  for _, entry in ipairs(plan.stamped_code or {}) do
    if index_of(entry.sources, source) then
      local name = quote.string(stored_code.relation_on(entry, source))
      table.insert(found, stamps.attached_code:format("pg_catalog.to_regclass(" .. name .. ")"))
      -- A source that has not been asked is expected to be like one that has.
      table.insert(expected, entry.stamps[source] or select(2, next(entry.stamps)))
    end
  end
  for name in pairs(plan.functions) do
    local routine = known:routine(name)
    table.insert(found, stamps.routine:format(quote.string(name)))
    table.insert(expected, routine and routine.stamp or "0")
  end
  return new_check(joined(found), table.concat(expected, ","), function(stamp_holds)
    return "SELECT " .. VERDICT:format(stamp_holds)
  end)
end

---@param condition string
---@return moonshard.Check
function check_sql.of_condition(condition)
  return new_check(nil, nil, function() return "SELECT " .. VERDICT:format(condition) end)
end

return check_sql
