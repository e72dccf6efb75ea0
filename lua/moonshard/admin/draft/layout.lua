-- Decides, for one sharding key, which tables are sharded, children, broadcast or single.
local collections = require "moonshard.util.collections"
local keys = require "moonshard.admin.draft.keys"
local tables = require "moonshard.admin.draft.tables"

local layout = {}

local CASCADE = "c"
local IS_TENANT_WORD = collections.word_set [[tenant org organization organisation company workspace team merchant shop
  customer client]]

---@class moonshard.DraftTable
---@field table moonshard.SchemaTable
---@field kind "sharded"|"child"|"broadcast"|"single"
---@field holder? moonshard.KeyHolder its column that holds the key, whether or not it is sharded by that
---@field reference? moonshard.SchemaReference a child's to its parent, or the one that needs a broadcast table
---@field relative? moonshard.SchemaTable the broadcast table that it shares partitioning or inheritance with
---@field keyless moonshard.SchemaReference[] of a sharded table: those to others that leave the key out
---@field is_bound? boolean

---@class moonshard.DraftLayout
---@field key moonshard.DraftKey
---@field is_isolated boolean a row refers only to rows with the same key, as a tenant's do
---@field entries moonshard.DraftTable[] in the schema's order
---@field entry_of table<moonshard.SchemaTable, moonshard.DraftTable>

-- A schema does not say whether a row may refer to one of another key. A user's comment is on another user's post, but
-- a tenant's order is never for another tenant's product. So the key's name has to serve as the default.
local function names_a_tenant(key)
  local holder = key.holders[1]
  local name = holder.column.name:lower() == "id" and holder.table.name or holder.column.name
  for word in name:gsub("(%l)(%u)", "%1_%2"):lower():gmatch "%l+" do
    if IS_TENANT_WORD[word:gsub("ies$", "y"):gsub("s$", "")] then return true end
  end
  return false
end

local function can_be_split(own)
  return own.is_nameable and not tables.is_partitioned_or_inherited(own)
end

local function is_split(entry)
  return entry.kind == "sharded" or entry.kind == "child"
end

local function choose_holders(self)
  for _, holder in ipairs(self.key.holders) do
    local entry = self.entry_of[holder.table]
    local rival = entry.holder
    local is_better = rival and not rival.is_named and holder.column.not_null and not rival.column.not_null
    if not rival or holder.is_chosen or is_better then
      entry.holder, entry.kind = holder, can_be_split(holder.table) and "sharded" or "single"
    end
  end
end

local function refers_to_key(self, reference)
  local to = self.entry_of[reference.to]
  return to.kind == "sharded" and collections.index_of(reference.referenced, to.holder.column.name) ~= nil
end

local function keyless_references(self, own)
  return collections.filter(own.references, function(reference)
    return reference.to ~= own and is_split(self.entry_of[reference.to]) and not refers_to_key(self, reference)
  end)
end

local function descends_from(self, own, ancestor)
  local entry = self.entry_of[own]
  return own == ancestor or entry.kind == "child" and descends_from(self, entry.reference.to, ancestor)
end

-- The signs that a row belongs to the one that it refers to, as an item does to its order and not to its product.
local function ownership(reference)
  local own, column = reference.from, reference.columns[1]
  local stem = reference.to.name:gsub("s$", "")
  return (own.column_named[column].not_null and 8 or 0) + (own.name:sub(1, #stem) == stem and 4 or 0)
    + (reference.constraint.fk_del_action == CASCADE and 2 or 0)
    + ((own.relation.primary_key or {})[1] == column and 1 or 0)
end

local function best_parent(self, own, references)
  local best
  for _, reference in ipairs(references) do
    local fits = not reference.columns[2] and keys.can_place(reference)
      and tables.fits_in_rules(reference.columns[1]) and tables.fits_in_rules(reference.referenced[1])
      and is_split(self.entry_of[reference.to]) and not descends_from(self, reference.to, own)
    if fits and (not best or ownership(reference) > ownership(best)) then best = reference end
  end
  return best
end

local function is_mandatory(reference)
  return reference.from.column_named[reference.columns[1]].not_null
end

-- Tables without the key follow a parent. Each round adds one generation, so a nearer parent wins.
local function adopt_children(self)
  repeat
    local adopted = {}
    for _, entry in ipairs(self.entries) do
      local own = entry.table
      local reference = entry.kind == "single" and can_be_split(own) and best_parent(self, own, own.references)
      if reference then adopted[#adopted + 1] = { entry, reference } end
    end
    for _, pair in ipairs(adopted) do pair[1].kind, pair[1].reference = "child", pair[2] end
  until not adopted[1]
end

-- comments(user_id, post_id) cannot lie both with its user and with its post. It goes with the post, unless the user
-- has named its column with its table.
local function follow_owners(self)
  for _, entry in ipairs(self.entries) do
    local own, holder = entry.table, entry.holder
    if entry.kind == "sharded" and holder and not holder.is_referenced and not holder.is_chosen then
      local reference = best_parent(self, own, collections.filter(keyless_references(self, own), is_mandatory))
      if reference then entry.kind, entry.reference = "child", reference end
    end
  end
end

-- A foreign key needs the referenced rows on its own data source.
local function broadcast_referenced(self)
  local everywhere = collections.filter(self.entries, is_split)
  local function broadcast(own, reference, relative)
    local entry = self.entry_of[own]
    if entry.kind ~= "single" or not own.is_nameable then return end
    entry.kind, entry.reference, entry.relative = "broadcast", reference, relative
    everywhere[#everywhere + 1] = entry
  end
  for _, entry in ipairs(everywhere) do
    for _, reference in ipairs(entry.table.references) do broadcast(reference.to, reference) end
    for _, relative in ipairs(entry.table.relatives) do broadcast(relative, nil, entry.table) end
  end
end

---@param all moonshard.SchemaTable[]
---@param key moonshard.DraftKey
---@param is_isolated? boolean by default, whether the key is named like a tenant
---@return moonshard.DraftLayout
function layout.new(all, key, is_isolated)
  if is_isolated == nil then is_isolated = names_a_tenant(key) end
  local self = { key = key, is_isolated = is_isolated, entries = {}, entry_of = {} }
  for i, own in ipairs(all) do
    self.entries[i] = { table = own, kind = "single", keyless = {} }
    self.entry_of[own] = self.entries[i]
  end
  choose_holders(self)
  adopt_children(self)
  if not is_isolated then follow_owners(self) end
  broadcast_referenced(self)
  for _, entry in ipairs(layout.of_kind(self, "sharded")) do
    entry.keyless = collections.filter(keyless_references(self, entry.table), function(reference)
      return self.entry_of[reference.to].kind == "sharded"
    end)
    -- Between bound tables such a foreign key is accepted, and then rejects a row whose target is on another source.
    entry.is_bound = is_isolated or not entry.keyless[1]
  end
  return self
end

---@param self moonshard.DraftLayout
---@param kind string
---@return moonshard.DraftTable[]
function layout.of_kind(self, kind)
  return collections.filter(self.entries, function(entry) return entry.kind == kind end)
end

return layout
