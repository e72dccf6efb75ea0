-- Plans what every data source needs for itself: schemas, types, functions, extensions and the like.
local errors = require "moonshard.util.errors"
local functions = require "moonshard.plan.ddl.functions"
local neighbours = require "moonshard.plan.ddl.neighbours"
local placement = require "moonshard.topology.placement"
local routines = require "moonshard.plan.analysis.routines"

local shared = {}

local EVERYWHERE = [[AlterCollationStmt AlterDefaultPrivilegesStmt AlterDomainStmt AlterExtensionStmt
  AlterOperatorStmt AlterOpFamilyStmt AlterTSConfigurationStmt AlterTSDictionaryStmt AlterTypeStmt
  CompositeTypeStmt CreateCastStmt CreateConversionStmt CreateDomainStmt CreateEnumStmt CreateExtensionStmt
  CreateOpClassStmt CreateOpFamilyStmt CreatePLangStmt CreateRangeStmt DefineStmt]]

local function everywhere(draft)
  draft:on_every_source()
end

for tag in EVERYWHERE:gmatch "%S+" do shared[tag] = everywhere end

-- Rows are placed by their labels. Types are compared by bare name, which can only refuse too much.
function shared.AlterEnumStmt(draft, node)
  local type_name = node.typeName[#node.typeName].sval
  for _, logical in ipairs(node.oldVal and draft.rules.spellings or {}) do
    local keys = logical.kind == "sharded" and placement.of(logical).columns or {}
    local relation = keys[1] and draft.catalog:get(logical.schema, logical.name)
    for _, name in ipairs(relation and keys or {}) do
      local column = relation.column_named[name]
      if column and column.enum and column.type:match "[^.]*$" == type_name then
        errors.refuse("a label of %s cannot be renamed, because %s.%s places rows by it", type_name, logical.name, name)
      end
    end
  end
  everywhere(draft)
end

function shared.CreateSchemaStmt(draft, node)
  if node.schemaElts then errors.refuse("CREATE SCHEMA cannot hold other statements: send them one by one") end
  draft:on_every_source()
end

function shared.CreateFunctionStmt(draft, node)
  local name = node.funcname[#node.funcname].sval
  if node.funcname[2] and node.funcname[#node.funcname - 1].sval == "pg_temp" then
    errors.refuse('"%s" cannot be temporary: a session has no connection of its own', name)
  end
  functions.place_new(draft, node)
  neighbours.check_queries(draft, node, ('function "%s"'):format(name))
end

function shared.AlterFunctionStmt(draft, node)
  functions.where_found(draft, node.objtype, { node.func })
end

function shared.DoStmt(draft, node)
  draft.places[1] = { source = routines.source_of_block(draft, node) }
end

shared.CallStmt = shared.DoStmt

return shared
