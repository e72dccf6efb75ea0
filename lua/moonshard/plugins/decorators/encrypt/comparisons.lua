-- Rewrites the tests that ciphertext can answer: equality, membership, NULL tests and counts.
local columns = require "moonshard.plugins.decorators.encrypt.columns"

local comparisons = {}

local EQUALITY = { ["="] = true, ["<>"] = true }
local BINARY = { AEXPR_OP = true, AEXPR_DISTINCT = true, AEXPR_NOT_DISTINCT = true }
local LISTS = { AEXPR_IN = true, AEXPR_OP_ANY = true, AEXPR_OP_ALL = true }

local function against_constant(statement, side, other)
  local stored, read = statement:comparable(side)[1], statement.ctx:constant(other)
  if not stored or not read or other.ival or other.fval or other.boolval then return end
  statement:point_at(side, stored)
  statement.ctx:replace(other, statement.ctx:hole(function(call)
    return columns.encode(stored, read(call))
  end, { after = "::text" }))
end

local function against_column(statement, left, right)
  for _, ours in ipairs(statement:comparable(left)) do
    for _, theirs in ipairs(statement:comparable(right)) do
      if ours.encryptor == theirs.encryptor then
        statement:point_at(left, ours)
        statement:point_at(right, theirs)
        return true
      end
    end
  end
end

local function encoded_array(rule, stored, read)
  return function(call)
    local encoded = {}
    for i, text in ipairs(read(call) or columns.refuse(rule, "an array that is not a flat list")) do
      encoded[i] = columns.encode(stored, text)
    end
    return encoded
  end
end

local function against_list(statement, node)
  local ctx, choices, rule = statement.ctx, statement:comparable(node.lexpr)
  local stored = choices[1]
  local list = stored and ctx:list(node)
  local read = list and (list.array and ctx:elements(list) or not list.array and ctx:cells(list, 1))
  if not list or not read then return end
  statement:point_at(node.lexpr, stored)
  if list.array then return ctx:replace(list.span, ctx:hole(encoded_array(rule, stored, read))) end
  ctx:edit(list).cells[1] = function(call, i)
    return columns.encode(stored, read(call, i))
  end
end

local function is_selected_plainly(query)
  local node, output = query.node, query.outputs[1]
  return output and output.expression and not (node.groupClause or node.distinctClause or node.sortClause)
end

local function against_subquery(statement, node)
  local query, theirs = node.query, statement.traced:output(node.query, 1)
  if is_selected_plainly(query) then
    statement.settled[query] = against_column(statement, node.testexpr, query.outputs[1].expression)
    return
  end
  for _, ours in ipairs(theirs and statement:comparable(node.testexpr) or {}) do
    if ours.encryptor == theirs.cipher.encryptor and not statement.settled[query] then
      statement:point_at(node.testexpr, ours)
      statement.settled[query] = true
    end
  end
end

local function operator_of(node)
  local name = node.name or node.operName
  return name and #name == 1 and name[1].sval or (node.query and not name and "=")
end

---@param statement moonshard.EncryptedStatement
---@param node moonshard.Node
function comparisons.rewrite(statement, node)
  local traced = statement.traced
  if node.tag == "A_Expr" and EQUALITY[operator_of(node)] then
    local left, right = traced:expression(node.lexpr), traced:expression(node.rexpr)
    if BINARY[node.kind] and left and right then
      against_column(statement, node.lexpr, node.rexpr)
    elseif BINARY[node.kind] and (left or right) then
      against_constant(statement, left and node.lexpr or node.rexpr, left and node.rexpr or node.lexpr)
    elseif LISTS[node.kind] and left then
      against_list(statement, node)
    end
  elseif node.testexpr and EQUALITY[operator_of(node)] and traced:expression(node.testexpr) then
    against_subquery(statement, node)
  elseif node.tag == "NullTest" or (node.funcname and node.funcname[#node.funcname].sval == "count") then
    local argument = node.arg or (node.args and node.args[1])
    local rule = traced:expression(argument)
    local stored = rule and rule.cipher
    if rule and node.agg_distinct then stored = statement:comparable(argument)[1] end
    if stored then statement:point_at(argument, stored) end
  end
end

return comparisons
