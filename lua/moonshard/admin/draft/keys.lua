-- Finds the columns that hold one sharding key, such as users.id, posts.author_id and comments.user_id.
local canonical = require "moonshard.key.canonical"
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local names = require "moonshard.topology.names"
local suggest = require "moonshard.util.suggest"
local tables = require "moonshard.admin.draft.tables"

local keys = {}

local ALGORITHM_OF = {
  integer = "JUMP_HASH", text = "JUMP_HASH", citext = "JUMP_HASH", uuid = "JUMP_HASH", bytea = "JUMP_HASH",
  numeric = "HASH_MOD", bpchar = "HASH_MOD",
}
local OVERWRITES = { n = true, d = true }

---@class moonshard.KeyHolder a column that holds the key
---@field table moonshard.SchemaTable
---@field column moonshard.StoredColumn
---@field is_named? boolean the user named it
---@field is_chosen? boolean and did so with its table
---@field via? moonshard.KeyHolder the one that a foreign key equates it with
---@field is_referenced? boolean that foreign key refers to this column

---@class moonshard.DraftKey
---@field written string[] as the user named it
---@field algorithm string
---@field holders moonshard.KeyHolder[] nearest to the named columns first

local function family_of(column)
  local family = column.deterministic and not column.generated and canonical.family(column.type)
  return ALGORITHM_OF[family] and tables.fits_in_rules(column.name) and family or nil
end

---Whether a row may be placed by the row that it refers to. SET NULL and SET DEFAULT would take its place away. And of
---two tables that refer to each other, the one with the optional column only points, as users.pinned_post_id does.
---@param reference moonshard.SchemaReference
---@return boolean
function keys.can_place(reference)
  local from, actions = reference.from, reference.constraint
  if OVERWRITES[actions.fk_del_action] or OVERWRITES[actions.fk_upd_action] then return false end
  if from == reference.to then return false end
  return collections.all(reference.columns, function(name) return from.column_named[name].not_null end)
    or not collections.any(reference.to.references, function(back) return back.to == from end)
end

local function columns_named(all, written)
  local text, exact, folded = written:gsub('"', ""), {}, {}
  for _, own in ipairs(all) do
    for _, column in ipairs(own.relation.columns) do
      local name = column.name
      for _, form in ipairs { name, own.name .. "." .. name, own.schema .. "." .. own.name .. "." .. name } do
        if names.fold(form) == names.fold(text) then
          local holder = { table = own, column = column, is_named = true, is_chosen = form ~= name }
          table.insert(form == text and exact or folded, holder)
        end
      end
    end
  end
  return exact[1] and exact or folded
end

local function fail(format, ...)
  errors.raise("bad_parameter", format, ...)
end

local function named_holders(all, written)
  local found, known = columns_named(all, written), {}
  for _, own in ipairs(found[1] and {} or all) do
    for _, column in ipairs(own.relation.columns) do
      known[(written:find "%." and own.label .. "." or "") .. column.name] = true
    end
  end
  if not found[1] then
    fail('the schema has no column "%s"%s', written, suggest.advice(written, collections.sorted_keys(known)))
  end
  if found[2] and names.fold(written) == "id" then
    fail('several tables have an "id" of their own: name one, as in --key %s.id', found[1].table.label)
  end
  local usable = collections.filter(found, function(holder) return family_of(holder.column) end)
  if not usable[1] then
    fail('cannot draft rules for "%s" (%s): choose a stored column of an integer, numeric, text, uuid or bytea type. '
      .. "To shard by a time or a list of values, write an INTERVAL or LIST rule", written, found[1].column.type_sql)
  end
  return usable
end

-- Calls `add` for the columns that a foreign key equates with this one, in both directions.
local function follow(holder, add)
  local own, name = holder.table, holder.column.name
  for _, reference in ipairs(own.references) do
    local other = reference.referenced[collections.index_of(reference.columns, name)]
    if other and reference.to ~= own then add(reference.to, other, holder, true) end
  end
  for _, reference in ipairs(own.referrers) do
    local other = reference.columns[collections.index_of(reference.referenced, name)]
    if other and keys.can_place(reference) then add(reference.from, other, holder) end
  end
end

local function has_foreign_key(own, name)
  return collections.any(own.references, function(reference) return collections.index_of(reference.columns, name) end)
end

---Raises if a name is no column, or no column that rules can be drafted for.
---@param all moonshard.SchemaTable[]
---@param written string[] each `column`, `table.column` or `schema.table.column`
---@return moonshard.DraftKey
function keys.find(all, written)
  local holders, seen, spread = {}, {}, { id = true }
  for _, text in ipairs(written) do
    for _, holder in ipairs(named_holders(all, text)) do holders[#holders + 1] = holder end
  end
  -- Equal values of different types, such as 7 and '7', have different hashes.
  local family = family_of(holders[1].column)
  holders = collections.filter(holders, function(holder) return family_of(holder.column) == family end)
  for _, holder in ipairs(holders) do seen[holder.column] = true end

  local function add(own, name, via, is_referenced)
    local column = own.column_named[name]
    if not column or seen[column] or family_of(column) ~= family then return end
    seen[column] = true
    holders[#holders + 1] = { table = own, column = column, via = via, is_referenced = is_referenced }
  end
  for _, holder in ipairs(holders) do
    follow(holder, add)
    -- Many schemas declare only some of their foreign keys, so a column of the same name with none counts too.
    local name = holder.column.name
    if not spread[names.fold(name)] and has_foreign_key(holder.table, name) then
      spread[names.fold(name)] = true
      for _, own in ipairs(all) do
        if not has_foreign_key(own, name) then add(own, name) end
      end
    end
  end
  return { written = written, algorithm = ALGORITHM_OF[family], holders = holders }
end

---@param all moonshard.SchemaTable[]
---@return string[] candidates for `find`: columns such as `tenant_id`, then referenced columns and primary keys
function keys.candidates(all)
  local shared, count, unique = {}, {}, {}
  for _, own in ipairs(all) do
    local listed = {}
    for _, reference in ipairs(own.referrers) do
      if not reference.referenced[2] then listed[reference.referenced[1]] = true end
    end
    listed[(own.relation.primary_key or {})[1] or ""] = true
    for _, column in ipairs(collections.filter(own.relation.columns, family_of)) do
      local name = column.name
      count[name] = (count[name] or 0) + 1
      if count[name] == 2 and (name:find "._id$" or name:find "%lI[dD]$") then shared[#shared + 1] = name end
      if listed[name] and own.is_nameable then unique[#unique + 1] = own.label .. "." .. name end
    end
  end
  return table.move(unique, 1, #unique, #shared + 1, shared)
end

return keys
