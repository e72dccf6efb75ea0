-- Shows an encrypted table with its logical columns, and names the stored ones behind each.
local plugin = require "moonshard.plugin"

local columns = {}

---@param rule moonshard.EncryptedColumn
---@param use string
---@return any never so that it can stand after `or`
function columns.refuse(rule, use)
  return plugin.refuse("%s cannot use the encrypted column %s.%s", use, rule.table, rule.name)
end

---@param rule moonshard.EncryptedColumn
---@return moonshard.StoredColumn[] stored the cipher column first
function columns.stored(rule)
  local list = { rule.cipher }
  list[#list + 1] = rule.assisted
  list[#list + 1] = rule.plain
  return list
end

---@param rule moonshard.EncryptedColumn
---@return moonshard.StoredColumn stored the one that a query reads
function columns.read(rule)
  return rule.reads_plain and rule.plain or rule.cipher
end

---@param rule moonshard.EncryptedColumn
---@return moonshard.StoredColumn? stored the one that equality is tested on, if any can be
function columns.lookup(rule)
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

---Refuses the name of a stored column, which would read ciphertext, or write to one stored column alone.
---@param rules moonshard.EncryptedColumns
---@param name string?
function columns.check_logical(rules, name)
  for _, rule in ipairs(name and not rules.named[name] and rules or {}) do
    for _, stored in ipairs(columns.stored(rule)) do
      if stored.column == name then plugin.refuse("%s stores %s.%s: use that name", name, rule.table, rule.name) end
    end
  end
end

local function logical_names(list, logical_of)
  local names = {}
  for i, name in ipairs(list) do
    names[i] = logical_of[name] or name
  end
  return names
end

---Each logical column stands where its cipher column does.
---@param rules moonshard.EncryptedColumn[]
---@param relation moonshard.Relation
---@return moonshard.Relation
function columns.logical_relation(rules, relation)
  local logical_of, shown_as = {}, {}
  for _, rule in ipairs(rules) do
    for _, stored in ipairs(columns.stored(rule)) do
      logical_of[stored.column] = rule.name
    end
    shown_as[rule.cipher.column] = rule.name
  end
  local logical = setmetatable({ columns = {}, column_named = {}, indexes = {} }, { __index = relation })
  for _, definition in ipairs(relation.columns) do
    local name = shown_as[definition.name] or (not logical_of[definition.name] and definition.name)
    if name then
      logical.column_named[name] = setmetatable({ name = name }, { __index = definition })
      table.insert(logical.columns, logical.column_named[name])
    end
  end
  logical.stored_key = relation.primary_key
  logical.primary_key = relation.primary_key and logical_names(relation.primary_key, logical_of)
  return logical
end

return columns
