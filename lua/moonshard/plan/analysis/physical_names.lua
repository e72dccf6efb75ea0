-- Refuses statements that name a physical table. `INSERT INTO t_order_0` could put a row where no query finds it, and
-- `SELECT * FROM t_account_0` would show what a mask hides. A source hint allows it on a table with no such columns.
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local tree = require "moonshard.sql.tree"

local physical_names = {}

local NODE_OF = "%s is a physical table of %s: "
local NEEDS_HINT = NODE_OF .. "use that name, or choose a data source with a hint"

---@param statement moonshard.Statement resolved
---@param rules moonshard.Rules
---@return string? refusal for a call without a source hint, if the statement names a physical table, or one that
---is in no rule and on several sources
function physical_names.check_query(statement, rules)
  local refusal
  for _, item in ipairs(statement.tables) do
    local schema, name = item.node.schemaname, item.node.relname
    local owner = physical.owner(rules, schema, name)
    if owner and (rules:masked_columns(schema, owner.name) or rules:encrypted_columns(schema, owner.name)) then
      errors.refuse(NODE_OF .. "use that name, which masks or decrypts its columns", name, owner.name)
    end
    refusal = refusal or owner and NEEDS_HINT:format(name, owner.name) or item.relation and item.relation.needs_hint
      or nil
  end
  return refusal
end

-- DROP and COMMENT give a table as a list of names. The number is how many parts follow the table's.
local PARTS_AFTER = {
  OBJECT_TABLE = 0, OBJECT_COLUMN = 1, OBJECT_TRIGGER = 1, OBJECT_POLICY = 1, OBJECT_RULE = 1, OBJECT_TABCONSTRAINT = 1,
}

local function tables_named(context)
  local root, found = context.statement.root, context:relations_named()
  local after = (root.tag == "DropStmt" or root.tag == "CommentStmt") and PARTS_AFTER[root.removeType or root.objtype]
  for _, object in ipairs(after and (root.objects or { root.object }) or {}) do
    local path = tree.names(object.items)
    found[#found + 1] = path[#path - after] and { schemaname = path[#path - after - 1], relname = path[#path - after] }
  end
  return found
end

-- The rules do not list a dynamic node, so it is made and dropped by its own name:
-- CREATE TABLE t_event_202503 (LIKE t_event_202502).
local function manages_dynamic_node(rules, root, owner, name)
  if not owner.dynamic then return false end
  local is_listed = owner.nodes_named[name] and not owner.nodes_named[name][1].dynamic
  if root.removeType == "OBJECT_TABLE" then return not is_listed end
  return root.tag == "CreateStmt" and not root.inhRelations
    and physical.owner(rules, root.relation.schemaname, root.relation.relname) == owner
end

---@param context moonshard.Context of DDL or a maintenance statement
function physical_names.check_definition(context)
  local rules, root = context.rules, context.statement.root
  for _, named in ipairs(tables_named(context)) do
    local owner = physical.owner(rules, named.schemaname, named.relname)
    if owner and not manages_dynamic_node(rules, root, owner, named.relname) then
      errors.refuse(NODE_OF .. "use that name, which covers all its nodes", named.relname, owner.name)
    end
  end
end

return physical_names
