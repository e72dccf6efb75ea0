-- Tells whether a table can take one statement's rows in several statements, as COPY and INSERT ... SELECT send them.
-- A statement trigger would fire for each batch, and a foreign key to the table itself would miss a later batch's row.
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local batches = {}

-- In tgtype, 1 stands for FOR EACH ROW and 4 for INSERT.
local OBSTACLE = [[
SELECT pg_catalog.format('its statement trigger %I', tgname) FROM pg_catalog.pg_trigger
WHERE tgrelid = pg_catalog.to_regclass($1) AND tgtype & 5 = 4 AND tgenabled <> 'D' AND tgname !~ '^moonshard_'
UNION ALL
SELECT pg_catalog.format('its foreign key %I to itself', conname) FROM pg_catalog.pg_constraint
WHERE conrelid = pg_catalog.to_regclass($1) AND confrelid = conrelid AND NOT condeferred]]

---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table
---@param schema string?
---@return string? obstacle such as "its statement trigger audit"
function batches.obstacle(dispatcher, logical, schema)
  local node = logical.nodes[1]
  local unit = { source = node.source, sql = OBSTACLE, params = { quote.qualified(schema, node.table) } }
  local row = result.raw(dispatcher:run({ unit })[1]).rows[1]
  return row and row[1] --[[@as string]]
end

return batches
