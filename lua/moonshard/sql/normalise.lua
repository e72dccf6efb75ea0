-- Gives the nodes of libpg_query 15, 16 and 17 one form, that of 15, and refuses those that the planner does not know.
local errors = require "moonshard.util.errors"
local word_set = require("moonshard.util.collections").word_set

local normalise = {}

local NONE = {}

-- Statements are not listed: each has a planner of its own, or is refused for lack of one.
local KNOWN = word_set [[A_ArrayExpr A_Const A_Expr A_Indices A_Indirection A_Star AccessPriv Alias AlterTableCmd
  BitString BoolExpr Boolean BooleanTest CTECycleClause CTESearchClause CaseExpr CaseWhen CoalesceExpr CollateClause
  ColumnDef ColumnRef CommonTableExpr Constraint CreateOpClassItem CurrentOfExpr DefElem Float FuncCall
  FunctionParameter GroupingFunc GroupingSet IndexElem InferClause Integer IntoClause JoinExpr List LockingClause
  MergeWhenClause MinMaxExpr MultiAssignRef NamedArgExpr NullTest ObjectWithArgs OnConflictClause ParamRef
  PartitionBoundSpec PartitionCmd PartitionElem PartitionSpec PublicationObjSpec PublicationTable RangeFunction
  RangeSubselect RangeTableFunc RangeTableFuncCol RangeTableSample RangeVar ResTarget RoleSpec RowExpr SQLValueFunction
  SetToDefault SortBy StatsElem String SubLink TableLikeClause TriggerTransition TypeCast TypeName VacuumRelation
  WindowDef WithClause XmlExpr XmlSerialize]]

-- How a user would name an unknown node, and what to write in its place.
local ADVICE = {
  JsonArrayQueryConstructor = "JSON_ARRAY(SELECT ...) is not supported: use json_agg in a subquery",
  JsonIsPredicate = "IS JSON is not supported: use pg_input_is_valid(value, 'json')",
  JsonTable = "JSON_TABLE is not supported: use jsonb_path_query or jsonb_to_recordset",
  MergeSupportFunc = "merge_action() is not supported",
}

-- Each changes a node's fields in place, or returns another tag and other fields.
---@type table<string, fun(fields: table): string?, table?>
local RULES = {}

-- The fields of the SQL/JSON nodes that lead to an expression, in the order of the text.
local OPERANDS = {
  "context_item", "pathspec", "passing", "exprs", "expr", "arg", "key", "value", "val", "raw_expr", "on_empty",
  "on_error",
}

local function add_operands(part, args)
  for _, name in ipairs(OPERANDS) do
    local field = part[name] or NONE
    for _, child in ipairs((field[1] or not next(field)) and field or { field }) do
      child = child.JsonValueExpr or child.JsonKeyValue or child.JsonArgument or child
      if next(child):find "^%u" then args[#args + 1] = child else add_operands(child, args) end
    end
  end
  return args
end

-- json_arrayagg(id ORDER BY id) has a node of its own since 16. To the planner it is a call like any other.
local function as_call(name, fields)
  local call, args = fields.constructor or fields, add_operands(fields, {})
  return "FuncCall", {
    funcname = { { String = { sval = name } } }, funcformat = "COERCE_EXPLICIT_CALL", args = args[1] and args or nil,
    agg_order = call.agg_order, agg_filter = call.agg_filter, over = call.over, location = call.location,
    returning = call.output and { TypeName = call.output.typeName },
  }
end

for tag, name in pairs {
  JsonArrayAgg = "json_arrayagg", JsonArrayConstructor = "json_array", JsonObjectAgg = "json_objectagg",
  JsonObjectConstructor = "json_object", JsonParseExpr = "json", JsonScalarExpr = "json_scalar",
  JsonSerializeExpr = "json_serialize",
} do
  RULES[tag] = function(fields) return as_call(name, fields) end
end

function RULES.JsonFuncExpr(fields)
  return as_call(fields.op:gsub("_OP$", ""):lower(), fields)
end

function RULES.FuncCall(fields)
  if fields.funcformat ~= "COERCE_SQL_SYNTAX" or not fields.args or fields.args[2] then return end
  if fields.funcname[#fields.funcname].String.sval == "timezone" then
    errors.refuse("AT LOCAL is not supported: write AT TIME ZONE current_setting('TimeZone')")
  end
end

function RULES.RangeSubselect(fields)
  if not fields.alias then errors.refuse("a subquery in FROM needs an alias: write (SELECT ...) AS name") end
end

function RULES.MergeStmt(fields)
  if fields.returningList then errors.refuse("MERGE ... RETURNING is not supported") end
end

function RULES.MergeWhenClause(fields)
  if fields.matchKind == "MERGE_WHEN_NOT_MATCHED_BY_SOURCE" then
    errors.refuse("MERGE ... WHEN NOT MATCHED BY SOURCE is not supported")
  end
  fields.matched, fields.matchKind = fields.matched or fields.matchKind == "MERGE_WHEN_MATCHED" or nil, nil
end

function RULES.AlterTableCmd(fields)
  if fields.subtype == "AT_SetExpression" then
    errors.refuse("ALTER COLUMN ... SET EXPRESSION is not supported: drop the column and add it again")
  end
end

function RULES.CreateStmt(fields)
  local spec = fields.partspec
  if spec then spec.strategy = spec.strategy:gsub("^PARTITION_STRATEGY_", ""):lower() end
end

function RULES.TransactionStmt(fields)
  fields.location = nil
end

RULES.DeallocateStmt = RULES.TransactionStmt

---@param tag string a node's type
---@param fields table its fields as libpg_query wrote them, which may be changed
---@return string tag
---@return table fields
function normalise.node(tag, fields)
  local rule = RULES[tag]
  if rule then
    local new_tag, new_fields = rule(fields)
    return new_tag or tag, new_fields or fields
  end
  if not KNOWN[tag] and not tag:find "Stmt$" then
    errors.refuse("%s", ADVICE[tag] or ("the statement uses syntax that moonshard does not know (%s)"):format(tag))
  end
  return tag, fields
end

return normalise
