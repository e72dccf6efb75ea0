-- Plans the statements that apply to many kinds of object: DROP, COMMENT, GRANT, RENAME, SET SCHEMA and OWNER TO.
local columns = require "moonshard.plan.ddl.columns"
local ddl_spans = require "moonshard.sql.ddl_spans"
local errors = require "moonshard.util.errors"
local functions = require "moonshard.plan.ddl.functions"
local index_uses = require "moonshard.plan.ddl.index_uses"
local quote = require "moonshard.sql.quote"
local refusals = require "moonshard.plan.ddl.refusals"
local sequences = require "moonshard.plan.ddl.sequences"
local tree = require "moonshard.sql.tree"

local objects = {}

-- A "member" is written as `name ON table`. Every source has each "shared" object.
local CLASS_OF = { OBJECT_INDEX = "index", OBJECT_COLUMN = "column" }
for class, kinds in pairs {
  relation = "TABLE VIEW MATVIEW SEQUENCE",
  member = "TRIGGER POLICY RULE TABCONSTRAINT",
  shared = [[AGGREGATE ATTRIBUTE CAST COLLATION CONVERSION DOMAIN DOMCONSTRAINT EXTENSION FUNCTION LANGUAGE OPCLASS
    OPERATOR OPFAMILY PROCEDURE ROUTINE SCHEMA TSCONFIGURATION TSDICTIONARY TSPARSER TSTEMPLATE TYPE]],
} do
  for kind in kinds:gmatch "%S+" do CLASS_OF["OBJECT_" .. kind] = class end
end

local function class_of(draft, node, kind)
  return CLASS_OF[kind] or refusals.statement(draft, node)
end

-- `found` is from `ddl_spans.objects`. The parser lists a member's or a column's table first.
local function read_object(draft, class, object, found)
  local parts, path = found.parts, tree.names(object.items)
  local whole = { first = parts[1].first, last = parts[#parts].last }
  local at = (class == "member" or class == "column") and #path - 1 or #path
  if at == 0 then errors.raise("syntax", "column name must be qualified") end
  if class == "index" then return { whole = whole, use = draft:index_use(path[at - 1], path[at], parts[at]) } end
  return { whole = whole, use = { span = parts[at], item = draft:item(path[at - 1], path[at]) } }
end

-- What a column can depend on, with the field of a stored column that names it.
local USED_BY_COLUMNS = {
  OBJECT_DOMAIN = { catalog = "pg_type", field = "type_sql" },
  OBJECT_TYPE = { catalog = "pg_type", field = "type_sql" },
  OBJECT_COLLATION = { catalog = "pg_collation", field = "collation" },
  -- Through a domain's default.
  OBJECT_FUNCTION = { catalog = "pg_proc" },
  OBJECT_ROUTINE = { catalog = "pg_proc" },
  OBJECT_SCHEMA = { catalog = "pg_namespace" },
  OBJECT_EXTENSION = { catalog = "pg_extension" },
}

local function plan_cascade(draft, node, kind)
  local names = {}
  for i, object in ipairs(node.objects) do
    local path = object.sval and { object.sval } or tree.names(object.names or object.objname or object.items)
    if kind.field then columns.check_cascade(draft, kind.field, path[#path]) end
    names[i] = quote.qualified(path[#path - 1], path[#path])
  end
  draft.facts.changed_objects = { catalog = kind.catalog, names = names }
end

-- The sequence of a single table on another source has a twin on the default source, which the table's shell owns.
local function twin_of(draft, entry)
  local schema, name = entry.use.item.schema, entry.use.item.name
  local listed = draft.rules:table(schema, name)
  if listed.sources[1] == entry.use.item.table.sources[1] then return nil end
  local twin = draft:item(schema, name)
  twin.table = listed
  return { whole = entry.whole, use = { span = entry.use.span, item = twin } }
end

function objects.DropStmt(draft, node)
  local class, kind = class_of(draft, node, node.removeType), USED_BY_COLUMNS[node.removeType]
  if kind and node.behavior == "DROP_CASCADE" then plan_cascade(draft, node, kind) end
  if class == "shared" then return functions.where_found(draft, node.removeType, node.objects) end
  for _, object in ipairs(node.removeType == "OBJECT_SEQUENCE" and node.objects or {}) do
    if node.behavior == "DROP_CASCADE" then sequences.cascade(draft, tree.names(object.items)) end
  end
  draft.transactional = not node.concurrent
  if node.concurrent and node.objects[2] then
    errors.refuse("DROP INDEX CONCURRENTLY does not support dropping multiple objects")
  end
  local entries = {}
  for i, found in ipairs(ddl_spans.objects(draft.statement, node, class == "member")) do
    local entry = read_object(draft, class, node.objects[i], found)
    entries[#entries + 1] = entry
    entries[#entries + 1] = node.removeType == "OBJECT_SEQUENCE" and twin_of(draft, entry) or nil
  end
  draft:on_list(entries)
end

function objects.CommentStmt(draft, node)
  local class = class_of(draft, node, node.objtype)
  draft.changes_catalog = false
  if class == "shared" then return functions.where_found(draft, node.objtype, { node.object }) end
  local found = ddl_spans.objects(draft.statement, node, class == "member")[1]
  local subject = draft:on_nodes(read_object(draft, class, node.object, found).use)
  if node.objtype == "OBJECT_TABCONSTRAINT" then
    draft:constraint_name(subject, found.first, table.remove(tree.names(node.object.items)))
  end
end

function objects.GrantStmt(draft, node)
  local class = class_of(draft, node, node.objtype)
  if node.targtype == "ACL_TARGET_ALL_IN_SCHEMA" then return draft:on_every_source() end
  if class == "shared" then return functions.where_found(draft, node.objtype, node.objects) end
  draft:on_tables(node.objects)
end

local function check_new_name(draft, subject, schema, name)
  if not subject.table.implicit then
    errors.refuse('cannot rename or move "%s": the rules place it by its name', subject.name)
  end
  local home, source = draft.rules:table(schema, name), subject.table.sources[1]
  if home.kind ~= "single" or home.sources[1] ~= source then
    errors.refuse('cannot rename or move "%s": the rules would not look for it on data source "%s"',
      subject.name, source)
  end
end

local function check_schema_unruled(draft, schema)
  local ruled = draft.rules.homes[schema] ~= nil
  for _, logical in ipairs(draft.rules.tables) do ruled = ruled or logical.schema == schema end
  if ruled then errors.refuse('cannot rename a schema from or to "%s": the rules place tables by that name', schema) end
end

function objects.RenameStmt(draft, node)
  local class = class_of(draft, node, node.renameType)
  if node.renameType == "OBJECT_SCHEMA" then
    check_schema_unruled(draft, node.subname)
    check_schema_unruled(draft, node.newname)
  end
  if class == "shared" then return functions.where_found(draft, node.renameType, { node.object }) end
  local new_token, old_token = ddl_spans.renamed(draft.statement, node)
  if class == "index" then
    local use = index_uses.of(draft, node.relation)
    -- ALTER INDEX also renames a table of that name.
    local namesake = draft:item(node.relation.schemaname, node.relation.relname)
    if use.item.name == use.name and not namesake.table.implicit then check_new_name(draft, namesake) end
    index_uses.check_free(draft, draft:on_nodes(use), node.newname)
    return draft:index_name(use.item, new_token, node.newname, true)
  end
  local subject = draft:on_table(node.relation)
  if class == "relation" then
    check_new_name(draft, subject, subject.schema, node.newname)
    sequences.check_rename(draft, node.relation)
  elseif class == "column" then
    columns.check_change(subject, node.subname, "rename")
  elseif node.renameType == "OBJECT_TABCONSTRAINT" then
    draft:constraint_name(subject, old_token, node.subname)
    draft:constraint_name(subject, new_token, node.newname, true)
  end
end

function objects.AlterObjectSchemaStmt(draft, node)
  if class_of(draft, node, node.objectType) == "shared" then
    return functions.where_found(draft, node.objectType, { node.object })
  end
  local subject = draft:on_table(node.relation)
  check_new_name(draft, subject, node.newschema, subject.name)
end

function objects.AlterOwnerStmt(draft, node)
  if class_of(draft, node, node.objectType) ~= "shared" then refusals.statement(draft, node) end
  functions.where_found(draft, node.objectType, { node.object })
end

return objects
