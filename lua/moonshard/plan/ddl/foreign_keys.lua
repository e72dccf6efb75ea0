-- Points a foreign key at the physical table that holds the referenced rows, or refuses it.
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local neighbours = require "moonshard.plan.ddl.neighbours"
local placement = require "moonshard.topology.placement"
local tree = require "moonshard.sql.tree"

local foreign_keys = {}

local CASCADE = "c"
local OVERWRITES = { n = true, d = true }

local function declared_primary_key(root)
  local found
  tree.walk(root, function(node)
    for _, constraint in ipairs(node.tag == "ColumnDef" and node.constraints or {}) do
      if constraint.contype == "CONSTR_PRIMARY" then found = { node.colname } end
    end
    if node.contype == "CONSTR_PRIMARY" and node.keys then found = tree.names(node.keys) end
  end)
  return found
end

local function referenced_columns(draft, subject, target, constraint)
  if constraint.pk_attrs then return tree.names(constraint.pk_attrs) end
  local declared = subject.table == target.table and declared_primary_key(draft.statement.root)
  return declared or (draft.catalog:get(target.schema, target.name) or {}).primary_key or {}
end

-- Whether the foreign key pairs own[1] with theirs[1], own[2] with theirs[2], and so on.
local function equates(key, own, theirs)
  for i, name in ipairs(own) do
    if not theirs[i] or key.referenced[index_of(key.columns, name)] ~= theirs[i] then return false end
  end
  return own[1] ~= nil
end

-- Bound tables keep related rows together, unless the key says otherwise: (buyer_id) REFERENCES t_order (user_id).
local function agrees_with_binding(key, own, theirs)
  for i, name in ipairs(theirs) do
    local column = key.columns[index_of(key.referenced, name)]
    if column and own[i] and column ~= own[i] then return false end
  end
  return true
end

local function follows_link(subject, target, key)
  local link = subject.parent_link
  if link and link.parent ~= target then link = link.other_spelling end
  return link ~= nil and link.parent == target and equates(key, { link.join_key }, { link.parent_key })
end

local function finds_its_rows(subject, target, key)
  if target.kind ~= "sharded" or not target.nodes[2] then return true end
  if subject.kind ~= "sharded" then return false end
  local own, theirs = placement.of(subject), placement.of(target)
  if subject == target then return equates(key, own.columns, own.columns) end
  if subject.binding == target.binding then return agrees_with_binding(key, own.columns, theirs.columns) end
  if follows_link(subject, target, key) then return not theirs.by_node end
  local from, to = own.source_key, theirs.source_key
  if theirs.by_node or not from or not to or from.signature ~= to.signature then return false end
  return from.by_value and to.by_value and equates(key, from.columns, to.columns)
end

local function check_actions(subject, target, constraint, key)
  local cleared = constraint.fk_del_set_cols and tree.names(constraint.fk_del_set_cols) or key.columns
  for _, link in ipairs(subject.table.child_links or {}) do
    local changes = constraint.fk_upd_action == CASCADE or OVERWRITES[constraint.fk_upd_action]
    if (changes and index_of(key.columns, link.parent_key))
      or (OVERWRITES[constraint.fk_del_action] and index_of(cleared, link.parent_key)) then
      errors.refuse('the foreign key\'s action would change "%s", the parent key of "%s"',
        link.parent_key, link.child.name)
    end
  end
  for _, name in ipairs(placement.of(subject.table).columns) do
    local position = index_of(key.columns, name)
    -- If the referenced row moves to another node, this row follows it, so cascading its new key cannot misplace it.
    local stays = target.table.nodes[2] and index_of(placement.of(target.table).columns, key.referenced[position])
      or follows_link(subject.table, target.table, key)
    local on_update = OVERWRITES[constraint.fk_upd_action] or (constraint.fk_upd_action == CASCADE and not stays)
    if position and (on_update or (OVERWRITES[constraint.fk_del_action] and index_of(cleared, name))) then
      errors.refuse('the foreign key\'s action would change the sharding column "%s" of "%s"', name, subject.name)
    end
  end
end

---Refuses a foreign key that the nodes cannot enforce.
---@param subject { table: moonshard.Table, name: string }
---@param target { table: moonshard.Table, name: string }
---@param constraint table with the parser's fields for its actions
---@param key { columns: string[], referenced: string[] }
function foreign_keys.check(subject, target, constraint, key)
  if not finds_its_rows(subject.table, target.table, key) then
    if follows_link(subject.table, target.table, key) then
      errors.refuse('a foreign key from "%s" cannot refer to "%s", which has several tables on one data source',
        subject.name, target.name)
    end
    local way_out = subject.table.kind == "sharded" and "bind the tables and match their sharding columns"
      or ('shard "%s" by the same key and bind the tables'):format(subject.name)
    errors.refuse('a foreign key from "%s" to "%s" may refer to rows on another node: '
      .. "%s, or broadcast the referenced table, or do without the key", subject.name, target.name, way_out)
  end
  check_actions(subject, target, constraint, key)
end

---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param constraint moonshard.Node
---@param column? string the column whose definition holds the constraint
function foreign_keys.plan(draft, subject, constraint, column)
  local target = draft:rewrite(draft:table_use(constraint.pktable))
  local key = { columns = column and { column } or tree.names(constraint.fk_attrs) }
  key.referenced = target.table.kind == "sharded" and referenced_columns(draft, subject, target, constraint) or {}
  foreign_keys.check(subject, target, constraint, key)
  neighbours.pair(draft, subject, target, "a foreign key")
end

return foreign_keys
