-- Finds columns that a data source records as encrypted, in tables that have no !ENCRYPT rule.
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local key_records = require "moonshard.exec.encryption.key_records"
local quote = require "moonshard.sql.quote"

local function has_rule(rules, source, schema, name)
  for _, logical in ipairs(rules.spellings) do
    local is_node = logical.kind == "sharded" and (logical.node_at[source] or {})[name]
    if is_node and (rules:encrypted_columns(nil, logical.name) or rules:encrypted_columns(schema, logical.name)) then
      return true
    end
  end
  return rules:encrypted_columns(nil, name) or rules:encrypted_columns(schema, name)
end

---@param engine moonshard.Engine
---@return { severity: string, message: string }[]
return function(engine)
  local rules, findings = engine.rules, {}
  for _, source in ipairs(rules.sources) do
    local ok, answer = pcall(control_connection.run, source, engine.pools.host, key_records.tables)
    -- Other checks report a source that cannot be reached or logged in to.
    if not (ok or errors.is(answer)) then error(answer, 0) end
    for _, found in ipairs(ok and answer or {}) do
      if not has_rule(rules, source.name, found.schema, found.name) then
        local message = ('table "%s.%s" on "%s" has encrypted columns but no !ENCRYPT rule, so reads would give '
          .. "ciphertext and writes would store clear text: restore its rule; or, if you have decrypted it, run there: "
          .. "DELETE FROM %s WHERE table_name = %s AND table_oid = %s;")
          :format(found.schema, found.name, source.name, found.records, quote.string(found.name), found.oid)
        findings[#findings + 1] = { severity = "warning", message = message }
      end
    end
  end
  return findings
end
