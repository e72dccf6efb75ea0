-- Records the SNOWFLAKE epoch of each key column, and refuses a later one. An id holds the time since the epoch, so
-- raising that by a day would make yesterday's ids again.
local errors = require "moonshard.util.errors"
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"
local quote = require "moonshard.sql.quote"

local key_epochs = {}

---@type moonshard.MetadataTable
local TABLE = {
  name = "key_epoch_v1", privileges = "SELECT, INSERT, UPDATE", needed_by = "making snowflake ids",
  columns = "table_name text, column_name text, epoch_ms bigint NOT NULL, PRIMARY KEY (table_name, column_name)",
}

-- It gives the columns whose recorded epoch is earlier than the one in $1.
local RECORD = [[
WITH given AS (
  SELECT e->>0 AS table_name, e->>1 AS column_name, (e->>2)::bigint AS epoch_ms FROM json_array_elements($1) e
), stored AS (
  INSERT INTO %s AS known SELECT * FROM given ORDER BY 1, 2
  ON CONFLICT (table_name, column_name) DO UPDATE SET epoch_ms = least(known.epoch_ms, excluded.epoch_ms)
  RETURNING *
)
SELECT table_name, column_name, stored.epoch_ms, given.epoch_ms FROM stored JOIN given USING (table_name, column_name)
WHERE stored.epoch_ms < given.epoch_ms]]

---@param rules moonshard.Rules
---@return string? epochs each key column with its epoch, as JSON; nil if no generator has one
function key_epochs.of(rules)
  local list = {}
  for _, logical in ipairs(rules.tables) do
    local key = logical.key
    local epoch = key and key.generator.epoch
    if key and type(epoch) == "number" then list[#list + 1] = { logical.name, key.column, ("%d"):format(epoch) } end
  end
  return list[1] and json.encode(list)
end

---Raises 0A000 if a column has had an earlier epoch.
---@param control moonshard.ControlConnection to the default source
---@param epochs string from `of`
function key_epochs.check(control, epochs)
  local location = metadata.create(control, TABLE)
  local raised = metadata.query(control, TABLE, location, RECORD, { epochs }).rows[1]
  if not raised then return end
  local name, column, recorded, given = unpack(raised)
  errors.refuse("the ids of %s.%s count from the epoch %s, so with %s they would repeat: set `epoch` back, or if none "
    .. 'of those ids is left, run DELETE FROM %s WHERE table_name = %s on data source "%s"',
    name, column, recorded, given, location.table, quote.string(name), control.source.name)
end

return key_epochs
