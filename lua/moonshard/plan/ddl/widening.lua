-- Tells whether ALTER COLUMN ... TYPE only makes room in a key column, so that every row stays on its node.
local index_of = require("moonshard.util.collections").index_of
local registry = require "moonshard.registry"
local tree = require "moonshard.sql.tree"

local widening = {}

---A key column whose rows stay on their nodes unless it has a negative value.
---@class moonshard.WidenedKey
---@field table moonshard.Table
---@field schema? string
---@field column string

local INTEGER_BYTES = { int2 = 2, int4 = 4, int8 = 8 }
local IS_TEXT = { varchar = true, text = true }

-- `USING id` and `USING id::bigint` say what PostgreSQL would do anyway.
local function keeps_value(command, new_type)
  local using = command.def.raw_default
  if using and using.tag == "TypeCast" and tree.builtin_name(using.typeName.names) == new_type
    and not using.typeName.typmods then
    using = using.arg
  end
  return not using or using.tag == "ColumnRef" and not using.fields[2] and using.fields[1].sval == command.name
end

local function is_longer_text(old, type_name, new_type)
  if not (IS_TEXT[old.type] and IS_TEXT[new_type]) then return false end
  local length = type_name.typmods and type_name.typmods[1].ival
  -- The modifier of varchar(n) is n + 4.
  return not type_name.typmods or length and old.typmod >= 0 and (length.ival or 0) + 4 >= old.typmod
end

local function all_strategies(logical, name, test)
  for _, level in ipairs { "database", "table" } do
    local strategy = logical[level]
    if strategy and index_of(strategy.columns, name) and not test(strategy) then return false end
  end
  return true
end

local function ignores_width(strategy)
  return strategy.by_value
end

-- A user's algorithm is told the type's name, and might act on it.
local function is_built_in(strategy)
  return registry.is_built_in(strategy.rule.definition.plugin)
end

local function ignores_width_unless_negative(strategy)
  return strategy.by_value or strategy.rule and is_built_in(strategy)
    and strategy.rule.definition.plugin.name == "HASH_MOD"
end

-- A child table is placed by the type of its parent's key, so its rows are checked too.
---@return boolean possible false if row security may hide rows from the check, or not all nodes need exist
local function check_when_run(draft, logical, schema, column)
  local relation = draft.catalog:get(schema, logical.name)
  if not relation then return true end
  if relation.row_security or logical.dynamic then return false end
  draft.facts.widened_keys = draft.facts.widened_keys or {}
  table.insert(draft.facts.widened_keys, { table = logical, schema = schema, column = column })
  for _, child in ipairs(draft.rules.spellings) do
    local link = child.parent_link
    if link and link.parent ~= logical then link = link.other_spelling end
    if link and link.parent == logical and link.parent_key == column and not link.looked_up
      and not check_when_run(draft, child, child.schema or schema, link.join_key) then
      return false
    end
  end
  return true
end

---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param command moonshard.Node an AlterTableCmd that changes a column's type
---@return boolean
function widening.moves_no_row(draft, subject, command)
  local relation, type_name = draft.catalog:get(subject.schema, subject.name), command.def.typeName
  local old, new_type = relation and relation.column_named[command.name], tree.builtin_name(type_name.names)
  if not old or old.collation or type_name.arrayBounds or command.def.collClause then return false end
  if not keeps_value(command, new_type) then return false end
  if INTEGER_BYTES[old.type] and INTEGER_BYTES[old.type] <= (INTEGER_BYTES[new_type] or 0) then
    return old.type == new_type or all_strategies(subject.table, command.name, ignores_width)
      or all_strategies(subject.table, command.name, ignores_width_unless_negative)
      and (new_type ~= "int8" or check_when_run(draft, subject.table, subject.schema, command.name))
  end
  return is_longer_text(old, type_name, new_type)
    and (old.type == new_type or all_strategies(subject.table, command.name, is_built_in))
end

return widening
