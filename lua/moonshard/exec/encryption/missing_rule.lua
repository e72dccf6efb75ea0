-- Finds columns that a data source records as encrypted, but that no !ENCRYPT rule names. Without the rule,
-- `SELECT card FROM acct` would return ciphertext, and `INSERT INTO acct (card) ...` would store clear text.
local key_records = require "moonshard.exec.encryption.key_records"
local physical = require "moonshard.topology.physical"
local quote = require "moonshard.sql.quote"

local missing_rule = {}

local MESSAGE = 'table "%s.%s" on "%s" has encrypted columns but no !ENCRYPT rule, so reads would give ciphertext and '
  .. "writes would store clear text: restore its rule; or, if you have decrypted it, run there: "
  .. "DELETE FROM %s WHERE table_name = %s AND table_oid = %s;"
local COLUMN_MESSAGE = 'column "%s" of "%s.%s" on "%s" is encrypted, but the table\'s !ENCRYPT rule leaves it out: '
  .. "restore it in the rule; or, if you no longer use it, run there: "
  .. "DELETE FROM %s WHERE table_name = %s AND table_oid = %s AND column_name = %s;"

---@return table<string, true> stored the columns in which the rules store a physical table's encrypted ones
local function ruled_columns(rules, source, schema, name)
  local names, stored = { name }, {}
  for i, owner in ipairs(physical.owners_on(rules, source, name)) do names[i + 1] = owner.name end
  for _, each in ipairs(names) do
    for _, rule in ipairs(rules:encrypted_columns(schema, each) or rules:encrypted_columns(nil, each) or {}) do
      for _, backing in ipairs(rule.stored) do stored[backing.column] = true end
    end
  end
  return stored
end

---@param control moonshard.ControlConnection
---@param rules moonshard.Rules
---@param source string
---@param database moonshard.Database
---@param only? { names: string[], path: string[] } physical tables, and the schemas to look for them in
---@return string[] messages one for each table with no rule and each column left out of one, with the way out
function missing_rule.find(control, rules, source, database, only)
  local messages, location, is_told = {}, database.key_table, {}
  for _, found in ipairs(key_records.columns(control, location, only)) do
    local stored, name = ruled_columns(rules, source, found.schema, found.name), quote.string(found.name)
    if not (next(stored) or is_told[found.oid]) then
      messages[#messages + 1] = MESSAGE:format(found.schema, found.name, source, location.table, name, found.oid)
      is_told[found.oid] = true
    elseif next(stored) and not stored[found.column] then
      messages[#messages + 1] = COLUMN_MESSAGE:format(found.column, found.schema, found.name, source, location.table,
        name, found.oid, quote.string(found.column))
    end
  end
  return messages
end

return missing_rule
