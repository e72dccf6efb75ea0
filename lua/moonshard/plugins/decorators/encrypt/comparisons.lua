-- Rewrites the tests that ciphertext can answer: equality, membership, partitions, NULL tests and counts.
--   card IN ($1, $2)  ->  card_lookup IN (<$1, encrypted>, <$2, encrypted>)
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local forms = require "moonshard.plugins.decorators.encrypt.forms"
local null = require("moonshard.plugin").null

local comparisons = {}

local EQUALITY = { ["="] = true, ["<>"] = true }
local BINARY = { AEXPR_OP = true, AEXPR_DISTINCT = true, AEXPR_NOT_DISTINCT = true }
local LISTS = { AEXPR_IN = true, AEXPR_OP_ANY = true, AEXPR_OP_ALL = true }

local function cells_of(node)
  return node.tag == "RowExpr" and node.args or { node }
end

local function write_all(statement, nodes, encryptor)
  local found = {}
  for i, node in ipairs(nodes) do
    found[i] = forms.of(statement, node, encryptor)
    if not found[i] then return false end
  end
  for _, form in ipairs(found) do
    forms.write(statement, form)
  end
  return true
end

-- Writes all sides of a comparison under one encryptor. If none suits them all, encrypt.lua refuses the statement.
local function unify(statement, nodes)
  for _, node in ipairs(nodes) do
    for _, encryptor in ipairs(forms.comparable(statement, node)) do
      if write_all(statement, nodes, encryptor) then return encryptor end
    end
  end
end

local function column_of(operands, j)
  local column = {}
  for i, operand in ipairs(operands) do
    column[i] = cells_of(operand)[j]
    if (operand.tag == "RowExpr") ~= (operands[1].tag == "RowExpr") or not column[i] then return {} end
  end
  return column
end

local function unify_rows(statement, operands)
  for j = 1, #cells_of(operands[1]) do
    unify(statement, column_of(operands, j))
  end
end

local function against_array(statement, node, list)
  local ctx, rule = statement.ctx, statement.traced:expression(node.lexpr)
  local read = rule and ctx:elements(list)
  local encryptor = read and unify(statement, { node.lexpr })
  if not encryptor then return end
  local hole = ctx:hole(function(call)
    local texts, encoded = read(call) or columns.refuse(rule, "an array that is not a flat list"), {}
    if texts == null then return null end
    for i, text in ipairs(texts) do
      encoded[i] = columns.encode(encryptor, text)
    end
    return encoded
  end, { share = statement:conceal(node.rexpr) and "ciphertexts" or nil })
  ctx:replace(list.span, hole)
end

-- For (id, card) IN ((1, 'a'), (2, 'b')) and j = 2, `column` is { card, 'a', 'b' }.
local function against_items(statement, column, list, j)
  for _, node in ipairs(column) do
    if forms.is_typed(node) then return end
  end
  local rule = statement.traced:expression(column[1])
  -- Replacing a list's cells would give each use of $1 a new parameter. If $1 is repeated, use its shared hole.
  local read = rule and not (statement.parsed.params_repeat and list.items) and statement.ctx:cells(list, j)
  local encryptor = unify(statement, read and { column[1] } or column)
  if not (rule and read and encryptor) then return end
  statement.ctx:replace_cells(list, j, function(call, i)
    local text, is_typed = read(call, i)
    if is_typed then columns.refuse(rule, "a comparison with a number or a truth value") end
    return columns.encode(encryptor, text)
  end)
end

local function against_list(statement, node)
  local list = statement.ctx:list(node)
  if not list then return end
  if list.array then return against_array(statement, node, list) end
  local items = node.rexpr.items or (node.rexpr.arg or node.rexpr).elements
  local operands = table.move(items, 1, #items, 2, { node.lexpr })
  for j = 1, #cells_of(node.lexpr) do
    against_items(statement, column_of(operands, j), list, j)
  end
end

local function against_values(statement, cell, node, j)
  local operands, list = { cell }, not node.sortClause and statement.ctx:list(node)
  for i, row in ipairs(node.valuesLists) do
    operands[i + 1] = row.items[j]
  end
  if list then against_items(statement, operands, list, j) end
  return true
end

local function against_output(statement, cell, query, j)
  if query.kind == "values" then return against_values(statement, cell, query.node, j) end
  local output, theirs = forms.free_output(query, j), statement.traced:output(query, j)
  if output then return unify(statement, { cell, output }) or not theirs end
  if not theirs then return true end
  return theirs.cipher.encryptor.deterministic and write_all(statement, { cell }, theirs.cipher.encryptor)
end

local function against_subquery(statement, node)
  local cells = cells_of(node.testexpr or node.lexpr)
  local sublink = node.testexpr and node or node.rexpr
  local settled = #cells == #sublink.query.outputs
  for j, cell in ipairs(cells) do
    if settled and not against_output(statement, cell, sublink.query, j) then settled = false end
  end
  statement.settled[sublink] = settled or nil
end

local function operator_of(node)
  local name = node.name or node.operName
  if not name then return node.testexpr and "=" end
  return (#name == 1 or name[1].sval == "pg_catalog") and name[#name].sval
end

-- Every stored column is NULL when the logical one is. Under a randomised cipher, groups have only the assisted column.
local function test_presence(statement, node)
  local rule = statement.traced:expression(node)
  if rule and not rule.cipher.encryptor.deterministic and unify(statement, { node }) then return end
  if rule then write_all(statement, { node }, rule.cipher.encryptor) end
  if node.tag == "ColumnRef" and not node.column then statement.settled[node] = true end
end

local function simple_case(statement, node)
  local operands = { node.arg }
  for i, when in ipairs(node.args) do
    operands[i + 1] = when.expr
  end
  unify(statement, operands)
end

local function is_count(node)
  local name = node.funcname
  return name and node.args and name[#name].sval == "count" and (not name[2] or name[1].sval == "pg_catalog")
end

---@param statement moonshard.EncryptedStatement
---@param node moonshard.Node
function comparisons.rewrite(statement, node)
  if node.tag == "A_Expr" and EQUALITY[operator_of(node)] and node.lexpr then
    if LISTS[node.kind] then return against_list(statement, node) end
    if not BINARY[node.kind] then return end
    if node.lexpr.tag == "RowExpr" and node.rexpr.subLinkType == "EXPR_SUBLINK" then
      return against_subquery(statement, node)
    end
    unify_rows(statement, { node.lexpr, node.rexpr })
  elseif node.testexpr and EQUALITY[operator_of(node)] then
    against_subquery(statement, node)
  elseif node.tag == "CaseExpr" and node.arg then
    simple_case(statement, node)
  elseif is_count(node) and node.agg_distinct then
    unify_rows(statement, { node.args[1] })
  elseif node.tag == "NullTest" or is_count(node) then
    for _, cell in ipairs(cells_of(node.arg or node.args[1])) do
      test_presence(statement, cell)
    end
  end
  for _, key in ipairs(node.partitionClause or {}) do
    unify(statement, { key })
  end
end

---`$1 IS NULL OR card = $1` must not send `$1` in clear for its first half.
---@param statement moonshard.EncryptedStatement
---@param node moonshard.Node
function comparisons.conceal_null_test(statement, node)
  local tested = node.tag == "NullTest" and node.arg
  local parameter = tested and (tested.tag == "TypeCast" and tested.arg or tested)
  if not parameter or parameter.tag ~= "ParamRef" or not statement.concealed[parameter.number] then return end
  local read = assert(statement.ctx:constant(parameter))
  statement.ctx:replace(node.arg, statement.ctx:hole(function(call)
    return type(read(call)) == "string" and "" or null
  end, { after = "::text" }))
end

return comparisons
