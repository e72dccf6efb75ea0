-- Plans what every data source needs for itself: schemas, types, functions, extensions and the like.
local errors = require "moonshard.util.errors"
local functions = require "moonshard.plan.ddl.functions"
local neighbours = require "moonshard.plan.ddl.neighbours"
local quote = require "moonshard.sql.quote"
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

function shared.AlterEnumStmt(draft, node)
  if node.oldVal then
    local name = quote.qualified((node.typeName[#node.typeName - 1] or {}).sval, node.typeName[#node.typeName].sval)
    draft.facts.changed_objects = { catalog = "pg_type", names = { name }, relabels = true }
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
  local source, advisory_locks = routines.source_of_block(draft, node)
  draft.places[1], draft.facts.advisory_locks = { source = source }, advisory_locks
end

shared.CallStmt = shared.DoStmt

return shared
