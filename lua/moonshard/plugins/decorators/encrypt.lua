-- Turns a statement on logical columns into one on cipher, lookup and plain columns, and decrypts its result.
-- Each use of an encrypted value must be one that a part below knows how to rewrite; any other is refused.
local Statement = require "moonshard.plugins.decorators.encrypt.statement"
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local comparisons = require "moonshard.plugins.decorators.encrypt.comparisons"
local definitions = require "moonshard.plugins.decorators.encrypt.definitions"
local outputs = require "moonshard.plugins.decorators.encrypt.outputs"
local writes = require "moonshard.plugins.decorators.encrypt.writes"

local function each_node(statement, node, visit)
  visit(statement, node)
  for _, child in ipairs(node) do
    each_node(statement, child, visit)
  end
end

local function first_secret_output(statement, query)
  for position = 1, #query.outputs do
    local rule = statement.traced:output(query, position)
    if rule then return rule end
  end
end

local function row_rule(statement, item)
  local rules = statement.rules_of[item.kind == "excluded" and item.query.target or item]
  return rules and not statement.wrapped[item] and rules[1] or statement.traced:row(item)
end

local function settle(statement, node)
  if statement.settled[node] or (node.query and statement.settled[node.query]) then return end
  local plain = node.column and statement:direct(node.column)
  if plain and plain.reads_plain then return statement:point_at(node, plain.plain) end
  local rule = statement.traced:expression(node)
  if node.tag == "ColumnRef" and not node.column and node.item and node.item.whole_row then
    rule = row_rule(statement, node.item)
  elseif node.query and node.subLinkType ~= "EXISTS_SUBLINK" then
    rule = first_secret_output(statement, node.query)
  end
  if rule then columns.refuse(rule, "only equality works on ciphertext, so this expression") end
end

-- A name that could not be resolved might still mean an encrypted column, and its value would go out in clear.
local function check_unresolved(statement)
  for _, reference in ipairs(statement.view.references) do
    local name = not reference.column and reference.fields[#reference.fields].sval
    for _, item in ipairs(name and statement.view.tables or {}) do
      local rule = statement.rules_of[item] and statement.rules_of[item].named[name]
      if rule and not reference.item then columns.refuse(rule, "a name that may mean another column too") end
    end
  end
end

---@param ctx moonshard.Context
local function decorate(ctx)
  local statement = Statement.new(ctx)
  if not statement then return end
  local view = ctx.statement
  check_unresolved(statement)
  outputs.wrap(statement)
  each_node(statement, view.root, comparisons.rewrite)
  for _, query in ipairs(view.queries) do
    outputs.rewrite(statement, query)
    if query.target then writes.rewrite(statement, query) end
  end
  each_node(statement, view.root, settle)
  for position = 1, #view.query.outputs do
    local rule = statement.traced:output(view.query, position)
    local decrypt = rule and rule.cipher.encryptor.decrypt
    if rule and not decrypt then columns.refuse(rule, "its encryptor is one-way, so a result") end
    if rule then ctx:transform(position, decrypt) end
  end
end

local function relation(rules, schema, name, stored)
  local encrypted = rules:encrypted_columns(schema, name)
  return encrypted and stored and columns.logical_relation(encrypted, stored) or stored
end

local function columns_named(rules, schema, name)
  local names = {}
  for i, rule in ipairs(rules:encrypted_columns(schema, name) or {}) do
    names[i] = rule.name
  end
  return names
end

return {
  kind = "decorator",
  name = "encrypt",
  before = "sharding",
  decorate = decorate,
  decorate_definition = definitions.rewrite,
  relation = relation,
  columns = columns_named,
}
