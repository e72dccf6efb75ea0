-- `ALTER TABLE t ADD c timestamptz DEFAULT now()` gives all existing rows one value, but each node has its own clock.
-- So one server evaluates such a default, and every node gets the result as a constant.
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local null = require "moonshard.util.null"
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

local function ask(dispatcher, source, sql, params)
  local value = result.first_column(dispatcher:run({ { source = source, sql = sql, params = params } })[1])[1]
  return value ~= null and value or nil
end

-- A column's default can be swapped for a constant and restored in one ALTER TABLE. A domain's default cannot.
local function check_domain(dispatcher, filling)
  local logical = filling.table
  local column = { default = ask(dispatcher, logical.nodes[1].source, DOMAIN_DEFAULT, { filling.type_name }) }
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
    local is_new = not (filling.unless_in and ask(dispatcher, home, HAS_COLUMN, { filling.unless_in, filling.column }))
    if is_new and filling.default then
      -- A transaction's time is that of the first source to join it.
      local first = dispatcher.transaction and dispatcher.transaction.branches[1]
      call.state[filling] = ask(dispatcher, first and first.source or home, AS_CONSTANT:format(filling.default))
    elseif is_new then
      check_domain(dispatcher, filling)
    end
  end
  return render.units(plan.template, call, plan.places)
end

return add_column
