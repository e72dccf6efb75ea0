-- A single table on another source draws there, but its shell has a sequence of the same name on the default source.
-- This stops a call such as setval($1, 5), which planning sends to the default source, from reaching that unused one.
local any = require("moonshard.util.collections").any
local ask = require "moonshard.exec.ask"
local currval = require "moonshard.exec.sequences.currval"
local errors = require "moonshard.util.errors"
local shell_sql = require "moonshard.exec.catalog.shell_sql"

local unused = {}

local OF_SHELLS = [[
SELECT s.oid, s.relname, n.nspname, t.relname FROM pg_catalog.pg_class s
JOIN pg_catalog.pg_depend ON classid = s.tableoid AND objid = s.oid AND refclassid = classid
JOIN pg_catalog.pg_class t ON t.oid = refobjid JOIN pg_catalog.pg_namespace n ON n.oid = t.relnamespace
WHERE s.relkind = 'S' AND ]] .. shell_sql.is_shell:format "t.oid"

local function names_by_oid(session)
  local rules, names = session.generation.rules, {}
  for _, row in ipairs(ask.rows(session.dispatcher, rules.default_source, OF_SHELLS)) do
    local oid, sequence, schema, name = unpack(row --[[@as string[] ]])
    if rules:table(schema, name).kind == "single" and rules:table(nil, name).kind == "single" then
      names[oid] = sequence
    end
  end
  return names
end

local function may_use(route, source)
  return not route.units or any(route.units, function(unit) return unit.source == source end)
end

---Refuses a statement if one of these calls may name an unused sequence.
---@param route moonshard.Route
---@param uses moonshard.SequenceCall[] one without a `name` may name any
function unused.check(route, uses)
  local session = assert(route.call.session)
  if not may_use(route, session.generation.rules.default_source) then return end
  local names = names_by_oid(session)
  for _, use in ipairs(next(names) and uses or {}) do
    local name = names[use.name and currval.resolve(route.call, use) or next(names)]
    if name then
      errors.refuse('sequence "%s" is not on the default data source, where a computed name is looked up: '
        .. "write each sequence's name as a literal", name)
    end
  end
end

return unused
