-- `ALTER TABLE t ADD c timestamptz DEFAULT now()` gives all existing rows one value, but each node has its own clock.
-- So one server evaluates such a default, and every node gets the result as a constant.
-- A new serial column has the opposite need: each node numbers its rows from 1, and no two rows may get one value.
local ask = require "moonshard.exec.ask"
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"

local add_column = {}

local HAS_COLUMN = [[
SELECT true FROM pg_catalog.pg_attribute WHERE attrelid = pg_catalog.to_regclass($1) AND attname = $2]]
local DOMAIN_DEFAULT = "SELECT typdefault FROM pg_catalog.pg_type WHERE oid = pg_catalog.to_regtype($1)"
-- JSON has a time's offset whatever DateStyle says.
local AS_CONSTANT = [[
SELECT CASE WHEN pg_catalog.pg_typeof(v) = 'pg_catalog.timestamptz'::pg_catalog.regtype
  THEN pg_catalog.quote_nullable(pg_catalog.to_json(v) #>> '{}') ELSE pg_catalog.format('%%L', v) END
  || '::' || pg_catalog.format_type(pg_catalog.pg_typeof(v), -1)
FROM (SELECT %s OFFSET 0) AS evaluated(v)]]

-- The sequence of the column $2 of the table $1, how many values it has given, and the column's type.
local SEQUENCE = [[
SELECT s, coalesce(pg_catalog.pg_sequence_last_value(s::pg_catalog.regclass), 0), pg_catalog.format_type(atttypid, -1)
FROM pg_catalog.pg_attribute, pg_catalog.pg_get_serial_sequence($1, attname) AS s
WHERE attrelid = pg_catalog.to_regclass($1) AND attname = $2 AND s IS NOT NULL]]
-- Unlike UPDATE, this fires no trigger and obeys no policy.
local SHIFT = "ALTER TABLE %s ALTER COLUMN %s TYPE %s USING %s + %d"
-- Unlike setval, this leaves currval alone.
local RESTART = "ALTER SEQUENCE %s RESTART %d"

-- A column's default can be swapped for a constant and restored in one ALTER TABLE. A domain's default cannot.
local function check_domain(dispatcher, filling)
  local logical = filling.table
  local column = { default = ask.value(dispatcher, logical.nodes[1].source, DOMAIN_DEFAULT, { filling.type_name }) }
  if (logical.kind == "broadcast" and defaults.varies or defaults.reads_clock)(column) then
    errors.refuse('the default of domain %s would fill column "%s" differently on each node of "%s": '
      .. "give the column a DEFAULT of its own", filling.type_name, filling.column, logical.name)
  end
end

---@param route moonshard.Route of an ALTER TABLE with `fillings`
---@return moonshard.Unit[] units with the values written in
function add_column.units(route)
  local call, plan = route.call, route.plan --[[@as moonshard.DdlPlan]]
  local dispatcher = assert(call.session).dispatcher
  for _, filling in ipairs(plan.fillings) do
    local home = filling.table.nodes[1].source
    local is_new = not (filling.unless_in
      and ask.value(dispatcher, home, HAS_COLUMN, { filling.unless_in, filling.column }))
    if filling.numbered then
      call.state[filling] = is_new
    elseif is_new and filling.default then
      -- A transaction's time is that of the first source to join it.
      local first = dispatcher.transaction and dispatcher.transaction.branches[1]
      call.state[filling] = ask.value(dispatcher, first and first.source or home, AS_CONSTANT:format(filling.default))
    elseif is_new then
      check_domain(dispatcher, filling)
    end
  end
  return render.units(plan.template, call, plan.places)
end

local function renumber(session, places, filling)
  local dispatcher, item, column = session.dispatcher, filling.numbered, quote.name(filling.column)
  local function sequence_of(source, name)
    local unit = { source = source, sql = SEQUENCE, params = { name, filling.column } }
    return result.raw(dispatcher:run({ unit })[1]).rows[1]
  end
  local units, total, home = {}, 0, session.generation.rules.default_source
  for _, place in ipairs(places) do
    local name = quote.qualified(item.schema, place[item.index].table)
    local own = sequence_of(place.source, name)
    local count = own and tonumber(own[2]) or 0
    if own and count > 0 and total > 0 then
      units[#units + 1] = { source = place.source, sql = SHIFT:format(name, column, own[3], column, total) }
    end
    total = total + count
  end
  -- A table that has no shell gets its one sequence at its first INSERT.
  local shared = total > 0 and sequence_of(home, quote.qualified(item.schema, item.name))
  if shared then units[#units + 1] = { source = home, sql = RESTART:format(shared[1], total + 1) } end
  if units[1] then dispatcher:run(units, true) end
end

---Makes the values of new serial columns run on from node to node. Call it in the transaction that added them.
---@param route moonshard.Route
function add_column.renumber(route)
  local call, plan = route.call, route.plan --[[@as moonshard.DdlPlan]]
  for _, filling in ipairs(plan.fillings or {}) do
    if filling.numbered and call.state[filling] then renumber(call.session, plan.places, filling) end
  end
end

return add_column
