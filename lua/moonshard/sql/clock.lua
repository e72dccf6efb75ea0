-- Recognises `now()` and its kin: the calls that have one value throughout a statement.
local clock = {}

local FUNCTIONS = { now = true, transaction_timestamp = true, statement_timestamp = true }
local TYPES = {
  CURRENT_TIMESTAMP = "timestamptz",
  LOCALTIMESTAMP = "timestamp",
  CURRENT_TIME = "timetz",
  LOCALTIME = "time",
  CURRENT_DATE = "date",
}

---@param node moonshard.Node
---@return string|false|nil name in lower case, if the node is such a call
---@return string type_name of its value
function clock.call_of(node)
  if node.tag == "SQLValueFunction" then
    local name = node.op:match("^SVFOP_(.-)_?N?$")
    return TYPES[name] and name:lower(), TYPES[name]
  end
  local parts = node.tag == "FuncCall" and not node.args and not node.over and node.funcname
  local name = parts and (#parts == 1 or parts[1].sval == "pg_catalog") and parts[#parts].sval
  return FUNCTIONS[name] and name, "timestamptz"
end

return clock
