-- Chooses among the stored columns of an encrypted column: cipher, assisted (for equality tests) and plain.
local plugin = require "moonshard.plugin"

local columns = {}

---@param rule moonshard.EncryptedColumn
---@param use string
---@return any never so that it can stand after `or`
function columns.refuse(rule, use)
  return plugin.refuse("%s cannot use the encrypted column %s.%s", use, rule.table, rule.name)
end

---@param rule moonshard.EncryptedColumn
---@return moonshard.BackingColumn stored the one that a query reads
function columns.read(rule)
  return rule.reads_plain and rule.plain or rule.cipher
end

---@param rule moonshard.EncryptedColumn
---@return moonshard.BackingColumn? stored the one that equality is tested on, if any can be
function columns.searched(rule)
  if rule.reads_plain then return rule.plain end
  local cipher = rule.cipher.encryptor.deterministic and rule.cipher or nil
  -- The router can find a sharding key only from its ciphertext.
  return rule.is_key and cipher or rule.assisted or cipher
end

---@param encryptor table? nil for a plain column
---@param text string|lightuserdata|nil
---@return string|lightuserdata|nil
function columns.encode(encryptor, text)
  if type(text) ~= "string" or not encryptor then return text end
  return encryptor.encrypt(text)
end

---Refuses a stored column's name. SELECT card_cipher would show ciphertext, and SET card_cipher = ... would leave
---card_lookup out of date.
---@param rules moonshard.EncryptedColumns
---@param name string?
function columns.check_logical(rules, name)
  for _, rule in ipairs(name and not rules.named[name] and rules or {}) do
    for _, stored in ipairs(rule.stored) do
      if stored.column == name then plugin.refuse("%s stores %s.%s: use that name", name, rule.table, rule.name) end
    end
  end
end

return columns
