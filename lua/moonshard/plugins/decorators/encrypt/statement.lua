-- One statement under encryption: which references are to encrypted columns, and which have been dealt with.
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local forms = require "moonshard.plugins.decorators.encrypt.forms"
local lengths = require "moonshard.plugins.decorators.encrypt.lengths"
local lineage = require "moonshard.plugins.decorators.lineage"
local null = require("moonshard.plugin").null

---@class moonshard.EncryptedStatement
---@field ctx moonshard.PluginContext
---@field parsed moonshard.Statement
---@field rules_of table<moonshard.Item, moonshard.EncryptedColumns>
---@field traced moonshard.Lineage
---@field wrapped table<moonshard.Item, true> tables read through a subquery that gives them their logical names
---@field settled table<moonshard.Node, true> expressions that have been rewritten, or need not be
---@field looked_up table<moonshard.Column, true> columns whose assisted column is read
---@field regrouped table<moonshard.Column, true> columns whose groups form on the assisted column
---@field concealed table<integer, table> by parameter that is encrypted somewhere: its holes, by encryptor
local Statement = {}
Statement.__index = Statement

local function compares_ciphertext(query, rule)
  return not rule.cipher.encryptor.deterministic and not (query.node.all and query.node.op == "SETOP_UNION")
end

---@param query moonshard.Query an arm of a set operation
---@param position integer
---@param rule moonshard.EncryptedColumn whose values they join
---@param into? moonshard.Node[]
---@return moonshard.Node[]? constants the 'a' and $1 of SELECT 'a' UNION SELECT $1; nil if an arm has anything else
function Statement:constants(query, position, rule, into)
  into = into or {}
  if query.arms then
    if query.node.sortClause or compares_ciphertext(query, rule) then return nil end
    return self:constants(query.arms[1], position, rule, into) and self:constants(query.arms[2], position, rule, into)
  end
  local node = query.outputs[position] and query.outputs[position].expression
  into[#into + 1] = node
  return node and self.ctx:constant(node) and not forms.is_typed(node) and into or nil
end

local function merge(statement, left, right, query, position)
  local rule = left or right
  local alike = left and right and left.cipher.encryptor == right.cipher.encryptor
  if not alike and not statement:constants(query.arms[left and 2 or 1], position, rule) then
    columns.refuse(rule, "a set operation with other values")
  end
  if compares_ciphertext(query, rule) then columns.refuse(rule, "a set operation that compares rows") end
  return rule
end

---@param ctx moonshard.PluginContext
---@return moonshard.EncryptedStatement? statement nil when it names no encrypted table
function Statement.new(ctx)
  local rules_of = {}
  for _, item in ipairs(ctx.statement.tables) do
    rules_of[item] = ctx:encrypted_columns(item.node.schemaname, item.node.relname)
  end
  if not next(rules_of) then return nil end
  local statement = { ctx = ctx, parsed = ctx.statement, rules_of = rules_of, wrapped = {}, settled = {} }
  statement.looked_up, statement.regrouped, statement.concealed = {}, {}, {}
  setmetatable(statement, Statement)
  statement.traced = lineage.new(function(column)
    local rule = statement:rule_of(column)
    return rule and not rule.reads_plain and rule or nil
  end, function(...)
    return merge(statement, ...)
  end, forms.branches)
  return statement
end

---@param query moonshard.Query a write
---@param rule moonshard.EncryptedColumn one of its target's
---@return integer? limit the n of varchar(n)
function Statement.limit(_, query, rule)
  for _, column in ipairs(query.target.columns) do
    if column.stored == rule.name then return lengths.of(column) end
  end
end

---@return any rule one to name in a refusal that concerns no column in particular
function Statement:first_rule()
  for _, item in ipairs(self.parsed.tables) do
    if self.rules_of[item] then return self.rules_of[item][1] end
  end
end

---@param column moonshard.Column
---@return moonshard.EncryptedColumn? rule of a table's own column
function Statement:rule_of(column)
  local rules = self.rules_of[column.item]
  return rules and rules.named[column.stored]
end

---@param column moonshard.Column?
---@return moonshard.Column? column the same one as its own FROM item has it, rather than a join
function Statement.unjoined(_, column)
  while column and column.item and column.item.kind == "join" and column.from and not column.sides do
    column = column.from
  end
  return column
end

---The rule of a column that is read from its table, not through a subquery. Only then can we name any stored column.
---@param column moonshard.Column?
---@return moonshard.EncryptedColumn? rule
---@return string? qualifier with its dot
function Statement:direct(column)
  column = self:unjoined(column)
  local rule = column and not self.wrapped[column.item] and self:rule_of(column.proposed or column)
  if not rule or not column then return nil end
  return rule, self.ctx:quote_name(column.item.name) .. "."
end

---@param column moonshard.Column?
---@param encryptor table? nil for the plain column
---@return moonshard.BackingColumn? stored the one at hand that holds this column under that encryptor
function Statement:stored_as(column, encryptor)
  local rule = self:direct(column)
  for _, stored in ipairs(rule and rule.stored or {}) do
    if stored.encryptor == encryptor then return stored end
  end
end

local function needs_qualifier(parsed, reference, name)
  for _, output in ipairs(parsed.query.outputs) do
    if output.target and output.target.name == name then return true end
  end
  return parsed.tables[2] or parsed.queries[2] or parsed.query.from[2] or #reference.fields > 1
end

---@param column moonshard.Column one that is `direct`
---@param stored moonshard.BackingColumn
---@param bare? boolean
---@return string sql
function Statement:column_sql(column, stored, bare)
  local rule, qualifier = self:direct(column)
  local own, sql = self:unjoined(column), (bare and "" or qualifier) .. self.ctx:quote_name(stored.column)
  ---@cast own -?
  if rule and stored == rule.assisted then self.looked_up[own] = true end
  if not (rule and stored == rule.cipher and self.regrouped[own]) then return sql end
  -- Any ciphertext of the group decrypts to its value.
  return "min(" .. sql .. ")" .. (own.definition and "::" .. own.definition.type_sql or "")
end

---@param reference moonshard.Node
---@param stored moonshard.BackingColumn
---@return string sql what to write in the reference's place
function Statement:reference(reference, stored)
  return self:column_sql(reference.column, stored, not needs_qualifier(self.parsed, reference, stored.column))
end

---Notes that a constant is sent only encrypted, so that no NULL test of the same parameter sends it in clear.
---@param node moonshard.Node
---@return table? holes by encryptor, for a parameter that the statement may repeat
function Statement:conceal(node)
  local parameter = node.tag == "TypeCast" and node.arg or node
  if parameter.tag ~= "ParamRef" or not self.parsed.params_repeat then return nil end
  self.concealed[parameter.number] = self.concealed[parameter.number] or {}
  return self.concealed[parameter.number]
end

---A hole for a constant, encrypted. A repeated parameter shares one hole: PostgreSQL accepts
---SELECT coalesce(card, $1) ... GROUP BY coalesce(card, $1) only if both have the same parameter.
---@param node moonshard.Node a literal or parameter
---@param encryptor table?
---@param cast? string
---@param fit? fun(text: string|lightuserdata): string|lightuserdata makes the value fit the column that stores it
---@return moonshard.Hole
function Statement:encoded(node, encryptor, cast, fit)
  local read, holes = assert(self.ctx:constant(node)), self:conceal(node)
  local shared = holes and not (cast or fit) and encryptor and encryptor.deterministic and holes
  local hole = shared and shared[encryptor] or self.ctx:hole(function(call)
    local text = read(call) or null
    return columns.encode(encryptor, fit and fit(text) or text)
  end, { as = (node.arg or node).tag == "A_Const" and "literal" or "parameter", after = cast })
  if shared and encryptor then shared[encryptor] = hole end
  return hole
end

---@param node moonshard.Node an expression
---@param from integer the first token that may be one of its parentheses
---@return moonshard.Span span with the parentheses around it
function Statement:bracketed(node, from)
  local span = self.parsed:span(node)
  local first, last = span.first, span.last
  while first > from and self.parsed.partner[first - 1] == last + 1 do
    first, last = first - 1, last + 1
  end
  return { first = first, last = last }
end

return Statement
