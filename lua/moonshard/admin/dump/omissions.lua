-- Finds what a data source holds that a dump has no place for.
local omissions = {}

local OBJECTS = [[
SELECT 'large objects' WHERE EXISTS (SELECT FROM pg_largeobject_metadata)
UNION ALL SELECT format('publication %I', pubname) FROM pg_publication
UNION ALL SELECT format('subscription %I', subname) FROM pg_subscription
  WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())]]
-- An extension names the tables, and the rows of them, that its users fill. CREATE EXTENSION makes the rest again.
local EXTENSION_TABLES = [[
SELECT c.oid::regclass, coalesce(condition, '')
FROM pg_extension, unnest(extconfig, extcondition) config (id, condition)
JOIN pg_class c ON c.oid = id WHERE relkind = 'r']]

---@param ask fun(sql: string): string[][]
---@return string[] descriptions
function omissions.find(ask)
  local found = {}
  for i, row in ipairs(ask(OBJECTS)) do found[i] = row[1] end
  for _, row in ipairs(ask(EXTENSION_TABLES)) do
    if ask(("SELECT FROM (SELECT FROM %s %s\n) own LIMIT 1"):format(row[1], row[2]))[1] then
      found[#found + 1] = "the rows of an extension's table " .. row[1]
    end
  end
  return found
end

return omissions
