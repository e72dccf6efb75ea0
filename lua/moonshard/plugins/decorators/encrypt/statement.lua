-- One statement under encryption: which references are to encrypted columns, and which have been dealt with.
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local lineage = require "moonshard.plugins.decorators.lineage"

---@class moonshard.EncryptedStatement
---@field ctx moonshard.Context
---@field view moonshard.View
---@field rules_of table<moonshard.Item, moonshard.EncryptedColumns>
---@field traced moonshard.Lineage
---@field wrapped table<moonshard.Item, true> tables read through a subquery that gives them their logical names
---@field settled table<moonshard.Node, true>
local Statement = {}
Statement.__index = Statement

local function merge(left, right, query)
  local rule = left or right
  if not left or not right or left.cipher.encryptor ~= right.cipher.encryptor then
    columns.refuse(rule, "a set operation with other values")
  end
  if not rule.cipher.encryptor.deterministic and not (query.node.all and query.node.op == "SETOP_UNION") then
    columns.refuse(rule, "a set operation that compares rows")
  end
  return rule
end

---@param ctx moonshard.Context
---@return moonshard.EncryptedStatement? statement nil when it names no encrypted table
function Statement.new(ctx)
  local rules_of = {}
  for _, item in ipairs(ctx.statement.tables) do
    rules_of[item] = ctx.rules:encrypted_columns(item.node.schemaname, item.node.relname)
  end
  if not next(rules_of) then return nil end
  local statement = { ctx = ctx, view = ctx.statement, rules_of = rules_of, wrapped = {}, settled = {} }
  setmetatable(statement, Statement)
  statement.traced = lineage.new(function(column)
    local rule = statement:rule_of(column)
    return rule and not rule.reads_plain and rule or nil
  end, merge)
  return statement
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

---Where a column comes straight from an encrypted table, all its stored columns are at hand.
---@param column moonshard.Column?
---@return moonshard.EncryptedColumn? rule
---@return string? qualifier with its dot
function Statement:direct(column)
  column = self:unjoined(column)
  local rule = column and not self.wrapped[column.item] and self:rule_of(column.proposed or column)
  if not rule or not column then return nil end
  return rule, self.ctx:quote_name(column.item.name) .. "."
end

---Writes a stored column in a reference's place.
---@param reference moonshard.Node
---@param stored moonshard.StoredColumn
function Statement:point_at(reference, stored)
  local rule, qualifier = self:direct(reference.column)
  self.settled[reference] = true
  if not rule then return end
  local is_alone = not self.view.tables[2] and #reference.fields == 1
  self.ctx:replace(reference, (is_alone and "" or qualifier) .. self.ctx:quote_name(stored.column))
end

---The stored columns in which equal values are equal, for an expression that passes on an encrypted one.
---@param node moonshard.Node
---@return moonshard.StoredColumn[] choices the best first
---@return moonshard.EncryptedColumn? rule
function Statement:comparable(node)
  local rule, choices = self.traced:expression(node), {}
  if not rule then return choices end
  choices[1] = self:direct(node.column) and columns.lookup(rule) or nil
  if rule.cipher.encryptor.deterministic then choices[#choices + 1] = rule.cipher end
  choices[#choices + 1] = self:direct(node.column) and rule.assisted or nil
  return choices, rule
end

return Statement
