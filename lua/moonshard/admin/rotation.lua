-- Key rotation: a resharding encrypts a table's rows anew as it copies them to the new nodes.
-- So a node only ever holds one key's ciphertext, and equality tests and unique keys are exact throughout.
local collections = require "moonshard.util.collections"
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local fingerprint = require "moonshard.topology.fingerprint"
local key_records = require "moonshard.exec.encryption.key_records"

local rotation = {}

---A stored column that gets another encryptor.
---@class moonshard.RotatedColumn
---@field old moonshard.EncryptedColumn
---@field stored moonshard.BackingColumn under the new rules

---@class moonshard.Rotation
---@field columns table<string, moonshard.RotatedColumn> by stored name
local Rotation = {}
Rotation.__index = Rotation

local NULL = "\\N"
local UNESCAPED = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v", ["\\"] = "\\" }
local ESCAPED = { ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t", ["\\"] = "\\\\" }

local function layout_of(encrypted)
  local parts = collections.map(encrypted or {}, function(rule)
    return table.concat({ rule.name, rule.cipher.column, rule.assisted and rule.assisted.column or "" }, "\0")
  end)
  table.sort(parts)
  return table.concat(parts, "\0")
end

local function check_possible(old, new)
  if not old.cipher.encryptor.decrypt then
    errors.refuse("%s.%s cannot get another key, since its encryptor is one-way: keep its previous encryptors",
      old.table, old.name)
  end
  local is_searched = old.is_key or not old.assisted
  if is_searched and old.cipher.encryptor.deterministic and not new.cipher.encryptor.deterministic then
    errors.refuse("the new encryptor of %s.%s gives equal values different text, so its indexes and unique keys "
      .. "would stop working: keep the type of encryptor", old.table, old.name)
  end
end

---Refuses a change of encryption that is more than new encryptors for the same columns.
---@param rules moonshard.Rules with `previous`
---@param schema string?
---@param name string of a table that exists
---@return moonshard.Rotation? rotation nil if the table keeps its keys
function rotation.new(rules, schema, name)
  local before, after = assert(rules.previous):encrypted_columns(schema, name), rules:encrypted_columns(schema, name)
  if layout_of(before) ~= layout_of(after) then
    errors.refuse('the two rules files encrypt different columns of table "%s": give both the same cipher and '
      .. "assisted columns, and change only the encryptors", name)
  end
  local columns = {}
  for _, new in ipairs(after or {}) do
    local old = assert(before).named[new.name]
    for _, role in ipairs { "cipher", new.assisted and "assisted" } do
      if fingerprint.encryptor(old[role]) ~= fingerprint.encryptor(new[role]) then
        check_possible(old, new)
        columns[new[role].column] = { old = old, stored = new[role] }
      end
    end
  end
  return next(columns) and setmetatable({ columns = columns }, Rotation) or nil
end

---@param names string[] stored columns
---@return string[] names these, and then the cipher columns from which any of them must be worked out
function Rotation:with_ciphers(names)
  local all = table.move(names, 1, #names, 1, {})
  for _, name in ipairs(names) do
    local cipher = self.columns[name] and self.columns[name].old.cipher.column
    if cipher and not collections.index_of(all, cipher) then all[#all + 1] = cipher end
  end
  return all
end

local function encrypt_anew(column, field)
  local text, encryptor = column.old.cipher.encryptor.decrypt((field:gsub("\\(.)", UNESCAPED))), column.stored.encryptor
  local stored = encryptor.encrypt(text)
  -- Ciphertext cannot be compared between the old and new nodes, so each value is tested here.
  if encryptor.decrypt and encryptor.decrypt(stored) ~= text then
    error("the new encryptor does not give back what it was given", 0)
  end
  return (stored:gsub("[\n\r\t\\]", ESCAPED))
end

local function new_field(column, cipher_field)
  if cipher_field == NULL then return NULL end
  local ok, field = pcall(encrypt_anew, column, cipher_field)
  if ok then return field end
  errors.raise("plugin_failed", "cannot encrypt %s.%s anew: %s; check the key in the previous rules, or correct or "
    .. "delete the row", column.old.table, column.old.name, tostring(field))
end

---@param names string[] the columns of the rows, which `with_ciphers` adds nothing to
---@return fun(rows: string): string rewrite takes and gives whole rows, as COPY TO writes them in text format
function Rotation:rewriter(names)
  local cipher_at = {}
  for i, name in ipairs(names) do
    local column = self.columns[name]
    cipher_at[i] = column and assert(collections.index_of(names, column.old.cipher.column))
  end
  local old, new = {}, {}
  local function rewrite_row(line)
    local count = 0
    for field in line:gmatch "([^\t\n]*)[\t\n]" do
      count = count + 1
      old[count] = field
    end
    assert(count == #names)
    for i, name in ipairs(names) do
      new[i] = cipher_at[i] and new_field(self.columns[name], old[cipher_at[i]]) or old[i]
    end
    return table.concat(new, "\t") .. "\n"
  end
  return function(rows) return (rows:gsub("[^\n]*\n", rewrite_row)) end
end

local function add_key_units(control, units, each, node, encrypted)
  for _, rule in ipairs(encrypted) do
    for _, stored in ipairs { rule.cipher, rule.assisted } do
      units[#units + 1] = key_records.unit(control, each.schema, node.table, rule, stored)
    end
  end
end

---Gives the statements that record the new nodes' keys, for the end of the switch. Call it before the switch begins.
---@param pools moonshard.Pools
---@param rules moonshard.Rules
---@param tables moonshard.TableName[]
---@return moonshard.SourceSql[]
function rotation.key_units(pools, rules, tables)
  local units = {}
  for _, each in ipairs(tables) do
    local logical, encrypted = rules:table(each.schema, each.name), rules:encrypted_columns(each.schema, each.name)
    for _, source in ipairs(encrypted and logical.sources or {}) do
      control_connection.run(rules.source_named[source], pools.host, add_key_units, units, each,
        logical.nodes_on[source][1], encrypted)
    end
  end
  return units
end

return rotation
