-- A short hash of where a rule puts a table's rows. It is stored (docs/metadata.md), so its input must never change.
local cipher = require "moonshard.ffi.cipher"
local sorted_keys = require("moonshard.util.collections").sorted_keys

local fingerprint = {}

---@class moonshard.TableName
---@field schema? string
---@field name string "" stands for the tables that are in no rule

-- A plugin's props may hold a secret. So short a hash cannot confirm a guess of it.
local BYTES = 4
-- An encryptor's props are a secret, and may be a password: this leaves one wrong guess in 65,536 standing.
local KEY_DIGITS = 4

local function hash(parts)
  return cipher.to_hex(assert(cipher.digest("SHA256", table.concat(parts, "\0"))):sub(1, BYTES))
end

local function add_props(parts, props)
  for _, name in ipairs(sorted_keys(props)) do
    local value = props[name]
    parts[#parts + 1] = name .. "=" .. (type(value) == "number" and ("%.17g"):format(value) or tostring(value))
  end
end

local function add_strategy(parts, level, rule)
  parts[#parts + 1] = table.concat({ level, rule.definition.plugin.name, unpack(rule.columns) }, "\0")
  add_props(parts, rule.definition.props)
end

---@param stored moonshard.BackingColumn
---@return string text its encryptor and key in full, so never to be stored or shown; "" for a plain column
function fingerprint.encryptor(stored)
  local definition = stored.definition
  if not definition then return "" end
  local parts = { definition.plugin.name }
  add_props(parts, definition.props)
  return table.concat(parts, "\0")
end

---@param stored moonshard.BackingColumn
---@return string
function fingerprint.of_key(stored)
  return hash { fingerprint.encryptor(stored) }:sub(1, KEY_DIGITS)
end

local function with_keys(placement, encrypted)
  local parts = {}
  for _, rule in ipairs(encrypted) do
    for _, stored in ipairs { rule.cipher, rule.assisted } do
      parts[#parts + 1] = stored.column .. "=" .. fingerprint.of_key(stored)
    end
  end
  table.sort(parts)
  return hash { placement, unpack(parts) }
end

---@param logical moonshard.Table
---@return string
function fingerprint.of(logical)
  local parts, link = { logical.kind }, logical.parent_link
  for _, node in ipairs(logical.nodes) do
    parts[#parts + 1] = not node.dynamic and node.source .. "." .. node.table or nil
  end
  if link then
    parts[#parts + 1] = table.concat({ fingerprint.of(link.parent), link.parent_key, link.join_key }, "\0")
  end
  for _, level in ipairs(link and {} or { "database", "table" }) do
    if logical[level] then add_strategy(parts, level, logical[level].rule) end
  end
  return hash(parts)
end

---Also covers the table's encryption keys, since a new key rewrites its rows as a new placement does.
---@param rules moonshard.Rules
---@param wanted moonshard.TableName
---@return string
function fingerprint.in_rules(rules, wanted)
  local own = fingerprint.of(rules:table(wanted.schema, wanted.name))
  local encrypted = rules:encrypted_columns(wanted.schema, wanted.name)
  if encrypted then return with_keys(own, encrypted) end
  return wanted.name == "" and hash { own, rules.default_source } or own
end

---@param old moonshard.Rules
---@param new moonshard.Rules
---@return moonshard.TableName[] tables those of either file that the two place or encrypt differently
function fingerprint.changed(old, new)
  local changed, seen = {}, {}
  local function compare(schema, name)
    local key, each = (schema or "") .. "\0" .. name, { schema = schema, name = name }
    if not seen[key] and fingerprint.in_rules(old, each) ~= fingerprint.in_rules(new, each) then
      changed[#changed + 1] = each
    end
    seen[key] = true
  end
  for _, rules in ipairs { new, old } do
    for _, logical in ipairs(rules.tables) do compare(logical.schema, logical.name) end
    for _, scope in ipairs(sorted_keys(rules.homes)) do
      if scope ~= rules.ANY and scope ~= rules.UNQUALIFIED then compare(scope, "") end
    end
  end
  for _, rules in ipairs { new, old } do
    local is_compared = {}
    for _, each in ipairs(changed) do is_compared[rules:encrypted_columns(each.schema, each.name) or each] = true end
    for _, key in ipairs(sorted_keys(rules.encrypted)) do
      local encrypted = rules.encrypted[key]
      if not is_compared[encrypted] then compare(encrypted.schema, encrypted.table) end
    end
  end
  compare(nil, "")
  return changed
end

return fingerprint
