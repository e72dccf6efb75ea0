-- Lets COPY FROM name the stored columns of an encrypted column, as the output of `moonshard dump` does.
--   COPY t (id, card_cipher, card_lookup) FROM STDIN  ->  INSERT INTO t (id, card) VALUES (1, <decrypted>)
-- The value is decrypted in this process and stored like any other. That proves the key, and routes by the clear value.
local errors = require "moonshard.util.errors"

local copy_ciphertext = {}

---A column of the INSERT, and the column of the input that gives its value.
---@class moonshard.RestoredColumn
---@field name string
---@field position integer
---@field decrypt? fun(text: string): string

local function restored(rule, stored, position)
  local decrypt = stored == rule.cipher and rule.cipher.encryptor.decrypt or nil
  if stored == rule.cipher and not decrypt then
    errors.refuse('COPY cannot load "%s", since its encryptor is one-way: load the dump under rules that do not '
      .. "encrypt it, and then add that rule", stored.column)
  end
  return { name = rule.name, position = position, decrypt = decrypt }
end

---@param encrypted moonshard.EncryptedColumns?
---@param names string[] the columns that the COPY lists
---@return moonshard.RestoredColumn[]? columns nil unless it lists stored columns
function copy_ciphertext.columns(encrypted, names)
  local rule_of, source_of, position_of, columns, is_stored = {}, {}, {}, {}, false
  for i, name in ipairs(names) do position_of[name] = i end
  for _, rule in ipairs(encrypted or {}) do
    local source = rule.plain and (rule.reads_plain or not rule.cipher.encryptor.decrypt) and rule.plain or rule.cipher
    -- A stored column may have the logical name, so only the whole set of them is taken for a dump's.
    local is_whole = rule.stored[2] ~= nil or rule.cipher.column ~= rule.name
    for _, stored in ipairs(rule.stored) do is_whole = is_whole and position_of[stored.column] ~= nil end
    for _, stored in ipairs(is_whole and rule.stored or {}) do rule_of[stored.column] = rule end
    source_of[rule], is_stored = source, is_stored or is_whole
  end
  for i, name in ipairs(is_stored and names or {}) do
    local rule = rule_of[name]
    if not rule then
      columns[#columns + 1] = { name = name, position = i }
    elseif source_of[rule].column == name then
      columns[#columns + 1] = restored(rule, source_of[rule], i)
    end
  end
  return is_stored and columns or nil
end

---@param columns moonshard.RestoredColumn[]
---@param row (string|false)[] of the input
---@return (string|false)[] row of the INSERT
function copy_ciphertext.restore(columns, row)
  local values = {}
  for i, column in ipairs(columns) do
    values[i] = row[column.position]
    if values[i] and column.decrypt then
      local ok, clear = pcall(column.decrypt, values[i])
      if not (ok and type(clear) == "string") then
        errors.raise("plugin_failed", 'a stored value of "%s" does not decrypt: use the key of the dump', column.name)
      end
      values[i] = clear
    end
  end
  return values
end

return copy_ciphertext
