-- Tells whether a table can take one statement's rows in several statements, as COPY and INSERT ... SELECT send them.
-- A statement trigger would fire for each batch, and a foreign key to the table itself would miss a later batch's row.
local ask = require "moonshard.exec.ask"
local quote = require "moonshard.sql.quote"

local batches = {}

local KEY_TO_ITSELF = [[
SELECT pg_catalog.format('its foreign key %I to itself', conname) FROM pg_catalog.pg_constraint
WHERE conrelid = pg_catalog.to_regclass($1) AND confrelid = conrelid]]
-- In tgtype, 1 stands for FOR EACH ROW and 4 for INSERT.
local OBSTACLE = [[
SELECT pg_catalog.format('its statement trigger %I', tgname) FROM pg_catalog.pg_trigger
WHERE tgrelid = pg_catalog.to_regclass($1) AND tgtype & 5 = 4 AND tgenabled <> 'D' AND tgname !~ '^moonshard_'
UNION ALL
]] .. KEY_TO_ITSELF .. " AND NOT condeferred"

local function ask_first_node(dispatcher, logical, schema, sql)
  local node = logical.nodes[1]
  return ask.value(dispatcher, node.source, sql, { quote.qualified(schema, node.table) })
end

---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table
---@param schema string?
---@return string? obstacle such as "its statement trigger audit"
function batches.obstacle(dispatcher, logical, schema)
  return ask_first_node(dispatcher, logical, schema, OBSTACLE)
end

---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table
---@param schema string?
---@return boolean has_key it has a foreign key to itself, deferred or not
function batches.refers_to_itself(dispatcher, logical, schema)
  return ask_first_node(dispatcher, logical, schema, KEY_TO_ITSELF) ~= nil
end

return batches
