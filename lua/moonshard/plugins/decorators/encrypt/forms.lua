-- Writes an expression that only passes values on, such as a COALESCE of a column and a parameter, in a stored form.
-- A "form" is the expression under one encryptor:
--   coalesce(card, $1)  ->  coalesce(card_cipher, <$1, encrypted>)
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local lengths = require "moonshard.plugins.decorators.encrypt.lengths"

local forms = {}

local TEXT_TYPES = { text = true, varchar = true }
local WINDOW_VALUES = { lag = true, lead = true, first_value = true, last_value = true, nth_value = true }

local function text_cast(node)
  local type_name = node.tag == "TypeCast" and node.typeName
  local name = type_name and not (type_name.typmods or type_name.arrayBounds) and type_name.names[#type_name.names].sval
  return TEXT_TYPES[name] and name or nil
end

---@param node moonshard.Node
---@return moonshard.Node[]? branches the operands of which it gives one unchanged, in text order
function forms.branches(node)
  if node.tag == "CoalesceExpr" then return node.args end
  if node.kind == "AEXPR_NULLIF" then return { node.lexpr, node.rexpr } end
  if text_cast(node) then return { node.arg } end
  if node.over and node.args and not node.funcname[2] and WINDOW_VALUES[node.funcname[1].sval] then
    return { node.args[1], node.args[3] }
  end
  if node.tag ~= "CaseExpr" then return nil end
  local results = {}
  for i, when in ipairs(node.args) do
    results[i] = when.result
  end
  results[#results + 1] = node.defresult
  return results
end

---@param query moonshard.Query
---@param position integer
---@return moonshard.Node? expression that output, if nothing in the query depends on the form that it has
function forms.free_output(query, position)
  local node, output = query.node, query.outputs[position]
  return output and not (node.groupClause or node.distinctClause or node.sortClause) and output.expression or nil
end

---@param node moonshard.Node
---@return boolean? is_typed it is a number or a truth value, which PostgreSQL does not compare with text
function forms.is_typed(node)
  local has_plus = node.tag == "A_Expr" and not node.lexpr and not node.name[2] and node.name[1].sval == "+"
  local number = has_plus and node.rexpr or node
  return (number.ival or number.fval or node.boolval) and true
end

local function fitter(found, node)
  if not found.limit then return nil end
  local whole = found.nodes[1]
  local is_stored = node == whole or whole.tag == "CoalesceExpr" and node == whole.args[1]
  return function(text)
    return lengths.fit(text, found.limit, not is_stored)
  end
end

-- Lists in `found` the constants and columns that must be replaced, and says whether the form exists.
-- It writes no token, so a caller can try one encryptor after another.
local function collect(statement, node, encryptor, found)
  found.nodes[#found.nodes + 1] = node
  if node.isnull or node.tag == "SetToDefault" then return node.isnull end
  if statement.ctx:constant(node) then
    local cast = node.tag == "TypeCast" and "::" .. (text_cast(node) or "text") or nil
    found[#found + 1] = { node = node, piece = statement:encoded(node, encryptor, cast, fitter(found, node)) }
    return not forms.is_typed(node)
  end
  if node.kind == "AEXPR_NULLIF" and encryptor and not encryptor.deterministic then return false end
  local inner = node.subLinkType == "EXPR_SUBLINK" and forms.free_output(node.query, 1)
  local branches = inner and { inner } or forms.branches(node)
  for _, branch in ipairs(branches or {}) do
    if not collect(statement, branch, encryptor, found) then return false end
  end
  if branches then return true end
  if statement.traced:expression(node) or statement:direct(node.column) then
    lengths.check_copy(node.column, found.limit)
  end
  local stored, rule = statement:stored_as(node.column, encryptor), statement.traced:expression(node)
  if stored then found[#found + 1] = { node = node, stored = stored } end
  return stored ~= nil or (rule ~= nil and rule.cipher.encryptor == encryptor)
end

---What it takes to write an expression under one encryptor.
---@class moonshard.CipherForm
---@field [integer] { node: moonshard.Node, piece: moonshard.Hole?, stored: moonshard.BackingColumn? }
---@field nodes moonshard.Node[] all that it accounts for
---@field limit? integer of the varchar(n) that it is stored in

---@param statement moonshard.EncryptedStatement
---@param node moonshard.Node
---@param encryptor table? nil for a plain column's form
---@param limit? integer
---@return moonshard.CipherForm? form nil when a part of the expression does not have that form
function forms.of(statement, node, encryptor, limit)
  local found = { nodes = {}, limit = limit }
  return collect(statement, node, encryptor, found) and found or nil
end

---As `forms.of`, for a value that is stored in a column: there a number becomes its text, and DEFAULT is NULL.
---@param statement moonshard.EncryptedStatement
---@param node moonshard.Node
---@param rule moonshard.EncryptedColumn
---@param stored moonshard.BackingColumn
---@param limit? integer
---@return moonshard.CipherForm
function forms.assigned(statement, node, rule, stored, limit)
  if forms.is_typed(node) or node.tag == "SetToDefault" then
    local form = { nodes = { node }, limit = limit }
    form[1] = { node = node, piece = statement:encoded(node, stored.encryptor, nil, fitter(form, node)) }
    return form
  end
  return forms.of(statement, node, stored.encryptor, limit)
    or columns.refuse(rule, "a value that is computed, or not stored under the same encryptors,")
end

local function piece_of(statement, leaf)
  return leaf.piece or statement:reference(leaf.node, leaf.stored)
end

---Puts a form in its expression's place.
---@param statement moonshard.EncryptedStatement
---@param form moonshard.CipherForm
function forms.write(statement, form)
  for _, node in ipairs(form.nodes) do
    statement.settled[node] = true
  end
  for _, leaf in ipairs(form) do
    statement.ctx:replace(leaf.node, piece_of(statement, leaf))
  end
end

---Adds to `pieces` a copy of an expression in a further form.
---@param statement moonshard.EncryptedStatement
---@param form moonshard.CipherForm
---@param pieces moonshard.Piece[]
function forms.copy(statement, form, pieces)
  local whole = statement.parsed:span(form.nodes[1])
  local from = whole.first
  local function add(piece)
    pieces[#pieces + 1] = " "
    pieces[#pieces + 1] = piece
  end
  for _, leaf in ipairs(form) do
    local span = statement.parsed:span(leaf.node)
    if from < span.first then add({ first = from, last = span.first - 1 }) end
    add(piece_of(statement, leaf))
    from = span.last + 1
  end
  if from <= whole.last then add({ first = from, last = whole.last }) end
end

---The encryptors under which an encrypted expression might be tested for equality.
---@param statement moonshard.EncryptedStatement
---@param node moonshard.Node
---@return table[] encryptors the best first
function forms.comparable(statement, node)
  local rule, choices = statement.traced:expression(node), {}
  -- GROUP BY coalesce(card, '') is written on the cipher column, so the same expression in HAVING must be too.
  local best = rule and (node.column and columns.searched(rule) or rule.cipher)
  for _, stored in ipairs(rule and { best, rule.cipher, rule.assisted } or {}) do
    if stored.encryptor.deterministic then choices[#choices + 1] = stored.encryptor end
  end
  return choices
end

return forms
