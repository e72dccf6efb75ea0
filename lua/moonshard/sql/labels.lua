-- The name that PostgreSQL gives an output column that has no AS.
local labels = {}

local FIXED = {
  A_ArrayExpr = "array",
  RowExpr = "row",
  CoalesceExpr = "coalesce",
  GroupingFunc = "grouping",
  XmlSerialize = "xmlserialize",
}
local SUBLINKS = { EXISTS_SUBLINK = "exists", ARRAY_SUBLINK = "array" }

local function last_name(parts)
  for i = #parts, 1, -1 do
    if parts[i].sval then return parts[i].sval end
  end
end

local UNKNOWN = {}

-- Returns the name and, for a weak one that an enclosing cast or CASE overrides, the node that gave it.
local function figure(node)
  local tag = node.tag
  if FIXED[tag] then return FIXED[tag] end
  if tag == "ColumnRef" then return last_name(node.fields) end
  if tag == "FuncCall" then return last_name(node.funcname) end
  if tag == "CollateClause" then return figure(node.arg) end
  if tag == "A_Expr" and node.kind == "AEXPR_NULLIF" then return "nullif" end
  if tag == "MinMaxExpr" or (tag == "XmlExpr" and node.op ~= "IS_DOCUMENT") then return node.op:sub(4):lower() end
  if tag == "SQLValueFunction" then return (node.op:sub(7):gsub("_N$", ""):lower()) end
  if tag == "A_Indirection" then
    local field = last_name(node.indirection)
    if field then return field end
    return figure(node.arg)
  end
  if tag == "TypeCast" or tag == "CaseExpr" then
    local inner = tag == "TypeCast" and node.arg or node.defresult
    local name, weak
    if inner then name, weak = figure(inner) end
    if name and not weak then return name end
    return tag == "TypeCast" and last_name(node.typeName.names) or "case", node
  end
  if tag == "SubLink" then
    if node.subLinkType ~= "EXPR_SUBLINK" then return SUBLINKS[node.subLinkType] end
    local first = node.query and node.query.outputs[1]
    return node.query and node.query.open and UNKNOWN or first and first.name
  end
end

---@param target moonshard.Node a ResTarget
---@return string name
---@return boolean is_guess it comes from a subquery whose columns only a server knows
function labels.of(target)
  local name = target.name or figure(target.val)
  return type(name) == "string" and name or "?column?", name == UNKNOWN
end

---@param expression moonshard.Node
---@return moonshard.Node? type_name the type that the expression takes its name from
function labels.cast_named_by(expression)
  local _, weak = figure(expression)
  return weak and weak.typeName
end

return labels
