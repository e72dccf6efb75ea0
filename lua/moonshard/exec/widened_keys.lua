-- Checks the rows after a key under HASH_MOD has become a bigint. Java hashes an Integer and a Long alike unless they
-- are negative, so a table without negative keys has every row in its place.
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local widened_keys = {}

local NEGATIVE = "SELECT true FROM %s WHERE %s < 0 LIMIT 1"

---Call in the transaction of the ALTER TABLE, whose locks keep new rows out.
---@param dispatcher moonshard.Dispatcher
---@param keys moonshard.WidenedKey[]
function widened_keys.check(dispatcher, keys)
  for _, key in ipairs(keys) do
    local units = {}
    for i, node in ipairs(key.table.nodes) do
      local sql = NEGATIVE:format(quote.qualified(key.schema, node.table), quote.name(key.column))
      units[i] = { source = node.source, sql = sql }
    end
    for _, answer in ipairs(dispatcher:run(units)) do
      if result.first_column(answer)[1] then
        errors.refuse("%s.%s has negative values, which HASH_MOD puts on other nodes as a bigint: "
          .. "delete those rows first, and insert them again afterwards", key.table.name, key.column)
      end
    end
  end
end

return widened_keys
