-- Turns a statement on logical columns into one on cipher, assisted and plain columns, and decrypts its result.
--   SELECT card FROM t WHERE card = $1
--   ->  SELECT card_cipher AS card FROM t WHERE card_lookup = <$1, encrypted>
-- The files in encrypt/ each rewrite some uses of an encrypted value, and mark them as settled. Any other is refused.
local plugin = require "moonshard.plugin"
local Statement = require "moonshard.plugins.decorators.encrypt.statement"
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local comparisons = require "moonshard.plugins.decorators.encrypt.comparisons"
local definitions = require "moonshard.plugins.decorators.encrypt.definitions"
local groups = require "moonshard.plugins.decorators.encrypt.groups"
local lengths = require "moonshard.plugins.decorators.encrypt.lengths"
local outputs = require "moonshard.plugins.decorators.encrypt.outputs"
local writes = require "moonshard.plugins.decorators.encrypt.writes"

local function each_node(statement, node, visit)
  plugin.walk(node, function(each) visit(statement, each) end)
end

local function row_rule(statement, item)
  local rules = statement.rules_of[item.kind == "excluded" and item.query.target or item]
  return rules and not statement.wrapped[item] and rules[1] or statement.traced:row(item)
end

-- Runs last. An encrypted value that no rule has rewritten, as in upper(card), is refused here.
local function settle(statement, node)
  if statement.settled[node] then return end
  local plain = node.column and statement:direct(node.column)
  if plain and plain.reads_plain then return statement.ctx:replace(node, statement:reference(node, plain.plain)) end
  local rule = statement.traced:expression(node)
  if node.tag == "ColumnRef" and not node.column and node.item and node.item.whole_row then
    rule = row_rule(statement, node.item)
  elseif node.query and node.subLinkType ~= "EXISTS_SUBLINK" then
    rule = statement.traced:any_output(node.query)
  end
  if rule then columns.refuse(rule, "only equality works on ciphertext, so this expression") end
end

-- If we cannot tell which table a name belongs to, a value might be sent in clear or be returned as ciphertext.
local function check_traceable(statement)
  local parsed, traced = statement.parsed, statement.traced
  for _, reference in ipairs(parsed.references) do
    local rule = traced:doubtful(parsed, reference)
    if rule then columns.refuse(rule, "a name that may mean another column too") end
    for _, item in ipairs(not reference.column and parsed.tables or {}) do
      local rules = (reference.item or item) == item and statement.rules_of[item]
      if rules then columns.check_logical(rules, reference.fields[#reference.fields].sval) end
    end
  end
  for _, query in ipairs(parsed.queries) do
    local lost = traced:untraceable(query)
    if lost then columns.refuse(lost, "a query whose columns are not all known") end
  end
end

---@param ctx moonshard.PluginContext
local function decorate(ctx)
  local statement = Statement.new(ctx)
  if not statement then return end
  local parsed = ctx.statement
  check_traceable(statement)
  outputs.wrap(statement)
  each_node(statement, parsed.root, comparisons.rewrite)
  for _, query in ipairs(parsed.queries) do
    if query.target then writes.rewrite(statement, query) end
  end
  for _, query in ipairs(parsed.queries) do
    groups.rewrite(statement, query)
    outputs.rewrite(statement, query)
  end
  each_node(statement, parsed.root, groups.rewrite_grouping_call)
  each_node(statement, parsed.root, comparisons.conceal_null_test)
  each_node(statement, parsed.root, settle)
  for position = 1, #parsed.query.outputs do
    local rule = statement.traced:output(parsed.query, position)
    local decrypt = rule and rule.cipher.encryptor.decrypt
    if rule and not decrypt then columns.refuse(rule, "its encryptor is one-way, so a result") end
    if decrypt then ctx:transform(position, decrypt, lengths.declared) end
  end
end

return {
  kind = "decorator",
  name = "encrypt",
  before = "sharding",
  decorate = decorate,
  decorate_definition = definitions.rewrite,
  logical_columns = function(ctx, schema, name) return ctx:encrypted_columns(schema, name) end,
}
