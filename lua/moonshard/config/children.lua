-- The childTables key: tables whose rows lie on the data source of their parent row.
local collections = require "moonshard.util.collections"
local form = require "moonshard.config.form"
local layout = require "moonshard.topology.layout"
local names = require "moonshard.topology.names"
local placement = require "moonshard.topology.placement"
local suggest = require "moonshard.util.suggest"

local children = {}

---Links a child table to its parent. If `parent_key` decides the parent's source, the child gets the same strategy.
---@class moonshard.ParentLink
---@field parent moonshard.Table
---@field child moonshard.Table
---@field parent_key string
---@field join_key string
---@field looked_up boolean only the parent's row tells where a key lies
---@field rule table shared by the links between the spellings of two names
---@field other_spelling? moonshard.ParentLink to the parent's other spelling, for when this one does not exist

---@param unique_keys moonshard.Form
---@param key_strategy moonshard.Form
---@return moonshard.Form
function children.form(unique_keys, key_strategy)
  return form.map(form.record {
    parent = form.required(form.string),
    joinKey = form.required(form.string),
    parentKey = form.required(form.string),
    lookupIndexes = form.list(form.string),
    uniqueKeys = unique_keys,
    keyGenerateStrategy = key_strategy,
  })
end

-- A parent with only a table strategy, where each physical name is on one source: ds_0.t_0, ds_1.t_1.
-- The child's database strategy picks the parent's table, and answers with the source that has it.
local function through_table_names(parent)
  local within, derived = parent.table, collections.copy(parent.table)
  derived.targets = parent.sources
  local function source_of(name)
    return name and parent.nodes_named[name][1].source
  end
  function derived.exact(key, type_name)
    return source_of(within.exact(key, type_name))
  end
  derived.attempt = within.attempt and function(key, type_name)
    return source_of(within.attempt(key, type_name))
  end
  derived.by_residue = within.by_residue and {}
  for residue, name in pairs(within.by_residue or {}) do derived.by_residue[residue] = source_of(name) end
  function derived.range(low, high, type_name)
    local spanned = within.range(low, high, type_name)
    if not spanned then return nil end
    local nodes = collections.map(spanned, function(name) return parent.nodes_named[name][1] end)
    return layout.distinct(nodes, "source")
  end
  return derived
end

local function derived_strategy(parent, parent_key, join_key)
  local key = (parent.database or parent.table) and placement.of(parent).source_key
  if not key or key.columns[2] or key.columns[1] ~= parent_key then return nil end
  local derived = parent.database and collections.copy(parent.database) or through_table_names(parent)
  derived.columns, derived.signature = { join_key }, key.signature
  return derived
end

local function link(child, parent, record)
  local found = { child = child.table, parent = parent.table, rule = record }
  found.join_key = names.column(record.joinKey, child.spell)
  found.parent_key = names.column(record.parentKey, parent.spell)
  local derived = derived_strategy(parent.table, found.parent_key, found.join_key)
  found.looked_up = not derived and parent.table.sources[2] ~= nil
  if found.looked_up then
    parent.table.child_links = parent.table.child_links or {}
    table.insert(parent.table.child_links, found)
  end
  return found, derived
end

local Hierarchy = {}
Hierarchy.__index = Hierarchy

function Hierarchy:parent_of(entry)
  local written, line = entry.value.parent, entry.value.lines.parent
  local member = self.named[names.fold(written)]
  if not member then
    return self.report:problem(line, 'the parent of "%s", "%s", is neither a sharded table nor a child table%s',
      entry.name, written, suggest.advice(written, self.known))
  end
  if member.adding then
    return self.report:problem(line, 'child table "%s" is its own ancestor', entry.name)
  end
  if member.entry then self:add(member) end
  return member.spellings
end

function Hierarchy:add(member)
  local entry, record = member.entry, member.entry.value
  member.entry, member.adding = nil, true
  local parents = record and record.parent and self:parent_of(entry)
  member.adding = nil
  if not parents or not record.joinKey or not record.parentKey then return end
  local parent = parents[1].table
  local parent_key = names.column(record.parentKey, parents[1].spell)
  if parent.dynamic and parent.sources[2] and not (parent.database and derived_strategy(parent, parent_key, "")) then
    self.report:problem(entry.line, '"%s" would have to follow the later tables of "%s": give that a datetime-upper, '
      .. "or a database strategy on the parentKey", entry.name, parent.name)
  end
  local sources = parent.sources
  if not self.rules:reserve_nodes(#sources, entry.line, self.report) then return end
  local places = layout.everywhere(sources, select(2, names.split(entry.name)))
  member.spellings = self.rules:add_table({ kind = "sharded", name = entry.name, line = entry.line, places = places },
    self.report)
  -- A name with capitals has two spellings. Each prefers the same spelling of the other table.
  for i, child in ipairs(member.spellings) do
    child.table.parent_link, child.table.database = link(child, parents[i] or parents[1], record)
    if parents[2] then child.table.parent_link.other_spelling = link(child, parents[3 - i], record) end
  end
  self.finish(record, member.spellings)
end

---Adds the child tables, parents first. Call it once the sharded tables are bound.
---@param entries { name: string, line: integer, value: moonshard.Record? }[]
---@param sharded { name: string, spellings: table[]|nil }[] no spellings after a problem
---@param loader { rules: moonshard.Builder, report: moonshard.Report }
---@param finish fun(record: moonshard.Record, spellings: table[]) applies the keys that all tables share
function children.apply(entries, sharded, loader, finish)
  local hierarchy = setmetatable({ named = {}, known = {}, rules = loader.rules, report = loader.report }, Hierarchy)
  local members = table.move(sharded, 1, #sharded, 1, {})
  hierarchy.finish = finish
  for _, entry in ipairs(entries) do members[#members + 1] = { name = entry.name, entry = entry } end
  for i, member in ipairs(members) do
    local name = names.fold(member.name)
    hierarchy.named[name], hierarchy.known[i] = hierarchy.named[name] or member, member.name
  end
  for _, member in ipairs(members) do
    if member.entry then hierarchy:add(member) end
  end
end

return children
