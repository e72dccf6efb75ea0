-- Finds tables that a data source records as encrypted, but that have no !ENCRYPT rule. Without the rule,
-- `SELECT card FROM acct` would return ciphertext, and `INSERT INTO acct (card) ...` would store clear text.
local key_records = require "moonshard.exec.encryption.key_records"
local quote = require "moonshard.sql.quote"

local missing_rule = {}

local MESSAGE = 'table "%s.%s" on "%s" has encrypted columns but no !ENCRYPT rule, so reads would give ciphertext and '
  .. "writes would store clear text: restore its rule; or, if you have decrypted it, run there: "
  .. "DELETE FROM %s WHERE table_name = %s AND table_oid = %s;"

local function has_rule(rules, source, schema, name)
  for _, logical in ipairs(rules.spellings) do
    local is_node = logical.kind == "sharded" and (logical.node_at[source] or {})[name]
    if is_node and (rules:encrypted_columns(nil, logical.name) or rules:encrypted_columns(schema, logical.name)) then
      return true
    end
  end
  return rules:encrypted_columns(nil, name) or rules:encrypted_columns(schema, name)
end

---@param control moonshard.ControlConnection
---@param rules moonshard.Rules
---@param source string
---@param database moonshard.Database
---@param only? { names: string[], path: string[] } physical tables, and the schemas to look for them in
---@return string[] messages one for each table, with the way out
function missing_rule.find(control, rules, source, database, only)
  local messages, location = {}, database.key_table
  for _, found in ipairs(key_records.tables(control, location, only)) do
    if not has_rule(rules, source, found.schema, found.name) then
      messages[#messages + 1] = MESSAGE:format(found.schema, found.name, source, location.table,
        quote.string(found.name), found.oid)
    end
  end
  return messages
end

return missing_rule
