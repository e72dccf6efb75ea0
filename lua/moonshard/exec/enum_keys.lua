-- An enum key is placed by its label, so RENAME VALUE would strand rows. A rule covers its table in every schema, also
-- off the search path, so only the servers know which tables use the type.
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local placement = require "moonshard.topology.placement"
local result = require "moonshard.pg.result"

local enum_keys = {}

local USES = [[
WITH RECURSIVE types (oid) AS (SELECT pg_catalog.to_regtype($1)::pg_catalog.oid
  UNION SELECT t.oid FROM pg_catalog.pg_type t JOIN types ON t.typbasetype = types.oid)
SELECT nspname, relname, attname FROM pg_catalog.pg_attribute
JOIN pg_catalog.pg_class c ON c.oid = attrelid JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE atttypid IN (TABLE types) AND relkind = 'r' AND NOT pg_catalog.starts_with(nspname, 'moonshard_old_')]]

---Refuses if the type places a table's rows.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param type_name string as SQL
function enum_keys.check(dispatcher, rules, type_name)
  local units = collections.map(rules.source_names, function(source)
    return { source = source, sql = USES, params = { type_name } }
  end)
  for _, answer in ipairs(dispatcher:run(units)) do
    for _, use in ipairs(result.keyed(answer)) do
      local logical = physical.owner(rules, use.nspname, use.relname) or rules:table(use.nspname, use.relname)
      if collections.index_of(placement.of(logical).columns, use.attname) then
        errors.refuse("a label of %s cannot be renamed, because %s.%s places rows by it", type_name, logical.name,
          use.attname)
      end
    end
  end
end

return enum_keys
