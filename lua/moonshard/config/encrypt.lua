-- The !ENCRYPT rule: logical columns, and the stored columns behind each.
local Definitions = require "moonshard.config.definitions"
local column_rules = require "moonshard.config.column_rules"
local errors = require "moonshard.util.errors"
local form = require "moonshard.config.form"
local names = require "moonshard.topology.names"
local protection = require "moonshard.topology.protection"

local encrypt = { tag = "!ENCRYPT" }

---@class moonshard.BackingColumn
---@field column string
---@field encryptor? { encrypt: function, decrypt: function?, deterministic: boolean? } none for the plain column
---@field definition? moonshard.Definition of that encryptor

---@class moonshard.EncryptedColumn: moonshard.LogicalColumn
---@field table string
---@field name string
---@field line integer
---@field cipher moonshard.BackingColumn
---@field assisted? moonshard.BackingColumn
---@field plain? moonshard.BackingColumn
---@field stored moonshard.BackingColumn[] those three, as far as it has them
---@field reads_plain? boolean
---@field is_key? boolean it is a sharding column

---@class moonshard.EncryptedColumns
---@field [integer] moonshard.EncryptedColumn
---@field named table<string, moonshard.EncryptedColumn>
---@field schema? string
---@field table string

local STORED = form.record { name = form.required(form.string), encryptorName = form.string }
local LIKE = form.unsupported "a column for LIKE on ciphertext is"

local COLUMN = { cipher = STORED, assistedQuery = STORED, queryWithCipherColumn = form.boolean }
form.add(COLUMN, form.string, [[
  cipherColumn assistedQueryColumn plainColumn encryptorName encryptor assistedQueryEncryptorName
]])
form.add(COLUMN, LIKE, "likeQuery likeQueryColumn likeQueryEncryptorName")
form.add(COLUMN, form.ignored, "logicColumn name logicDataType cipherDataType plainDataType assistedQueryDataType")

encrypt.form = form.record {
  tables = form.map(form.record {
    columns = form.map(form.record(COLUMN)), queryWithCipherColumn = form.boolean, name = form.ignored,
  }),
  encryptors = Definitions.form,
  queryWithCipherColumn = form.boolean,
}

local function queries_cipher(levels)
  for _, level in ipairs(levels) do
    if level.queryWithCipherColumn ~= nil then return level.queryWithCipherColumn end
  end
  return true
end

local function builder(section, report)
  local encryptor_named = column_rules.instances("encryptor", "encrypt", section.encryptors, report)

  local function stored(entry, spell, nested, name, encryptor)
    name, encryptor = nested and nested.name or name, nested and nested.encryptorName or encryptor
    if name and not encryptor then report:problem(entry.line, 'the column "%s" names no encryptor', name) end
    if not (name and encryptor) then return nil end
    local instance, definition = encryptor_named(encryptor, entry.line)
    return instance and { column = names.column(name, spell), encryptor = instance, definition = definition }
  end

  return function(entry, owner, spell)
    local given = entry.value
    if not (given.cipher or given.cipherColumn) then
      report:problem(entry.line, '"%s" has no cipher column', entry.name)
    end
    local rule = {
      cipher = stored(entry, spell, given.cipher, given.cipherColumn, given.encryptorName or given.encryptor),
      assisted = stored(entry, spell, given.assistedQuery, given.assistedQueryColumn, given.assistedQueryEncryptorName),
      plain = given.plainColumn and { column = names.column(given.plainColumn, spell) },
    }
    rule.stored = { rule.cipher }
    rule.stored[#rule.stored + 1] = rule.assisted
    rule.stored[#rule.stored + 1] = rule.plain
    rule.reads_plain = rule.plain ~= nil and not queries_cipher({ given, owner, section })
    if rule.assisted and not rule.assisted.encryptor.deterministic then
      report:problem(entry.line, 'the encryptor of "%s" must give equal values equal text', rule.assisted.column)
    end
    return rule.cipher and rule
  end
end

-- Rows are placed by the clear value, as in ShardingSphere, but the router meets only the ciphertext.
local function on_ciphertext(strategy, rule)
  local decrypt = rule.cipher.encryptor.decrypt
  local function clear(key)
    local ok, text = pcall(decrypt, key)
    if not ok then errors.raise("plugin_failed", "cannot decrypt %s.%s: %s", rule.table, rule.name, tostring(text)) end
    return text
  end
  return setmetatable({
    clear = strategy,
    columns = { rule.cipher.column },
    signature = ("%s\0%p"):format(strategy.signature, rule.cipher.encryptor),
    exact = function(key, type_name) return (strategy.exact(clear(key), type_name)) end,
    attempt = function() return nil end,
    range = function() return nil end,
  }, { __index = strategy })
end

local function route_on_ciphertext(logical, encrypted, report)
  for _, level in ipairs({ "database", "table" }) do
    for _, name in ipairs(logical[level] and logical[level].columns or {}) do
      local rule = encrypted.named[name]
      if rule and (logical[level].columns[2] or not rule.cipher.encryptor.decrypt) then
        report:problem(rule.line, '"%s" places rows, so it must be a standard strategy\'s column and decryptable', name)
      elseif rule then
        rule.is_key, logical[level] = true, on_ciphertext(logical[level], rule)
      end
    end
  end
  local generated = logical.key and encrypted.named[logical.key.column]
  if generated then report:problem(generated.line, '"%s" cannot be both generated and encrypted', generated.name) end
end

local function check_link(rules, link, encrypted, report)
  local parent = rules:encrypted_columns(link.parent.schema, link.parent.name)
  local linked = encrypted and encrypted.named[link.join_key] or parent and parent.named[link.parent_key]
  if linked then report:problem(linked.line, '"%s" links a child table, and cannot be encrypted', linked.name) end
end

---@param section moonshard.Record
---@param rules moonshard.Rules
---@param report moonshard.Report
function encrypt.apply(section, rules, report)
  column_rules.add(rules.encrypted, section.tables, builder(section, report))
  for _, logical in ipairs(rules.spellings) do
    local encrypted = rules:encrypted_columns(logical.schema, logical.name)
    if logical.parent_link then check_link(rules, logical.parent_link, encrypted, report) end
    if encrypted then route_on_ciphertext(logical, encrypted, report) end
  end
  protection.note(rules)
end

return encrypt
