-- Rewrites select lists and RETURNING: ciphertext is passed on under the logical name.
--   SELECT * FROM t  ->  SELECT t.id, t.card_cipher AS card FROM t
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local forms = require "moonshard.plugins.decorators.encrypt.forms"

local outputs = {}

local function is_star(target)
  local fields = target.val.fields
  return fields and fields[#fields].tag == "A_Star"
end

local function targets_of(query)
  return query.node[query.target and "returningList" or "targetList"] or {}
end

local function wrap_tables(statement, item)
  if item.kind == "join" then
    wrap_tables(statement, item.left)
    wrap_tables(statement, item.right)
  elseif statement.rules_of[item] then
    statement.wrapped[item] = true
  end
end

local function check_merged(statement, join)
  for _, column in ipairs(join.open and join.columns or {}) do
    local rule = (join.node.isNatural or column.sides and not column.sides[2]) and statement.traced:column(column)
    if rule then columns.refuse(rule, "a join with USING on columns that are not all known") end
  end
  for _, sides in ipairs(join.merged) do
    local left, right = statement.traced:column(sides[1]), statement.traced:column(sides[2])
    local alike = left and right and left.cipher.encryptor == right.cipher.encryptor
    if (left or right) and not (alike and left.cipher.encryptor.deterministic) then
      columns.refuse(left or right, "a join with USING")
    end
    if statement:direct(sides[1]) or statement:direct(sides[2]) then wrap_tables(statement, join) end
  end
end

local function count_named(list, name)
  local count = 0
  for _, item in ipairs(list) do
    for _, column in ipairs(item.columns) do
      count = count + (column.name == name and 1 or 0)
    end
    if item.open then return math.huge end
  end
  return count
end

-- Whether `*` over a join with USING can be written as a list of names.
local function is_listable(statement, join)
  for _, column in ipairs(join.columns) do
    local own = statement:unjoined(column)
    if count_named(own.sides and join.query.from or { own.item }, own.name) ~= 1 then return false end
  end
  return not join.open
end

local function has_alias(item)
  return item.kind == "join" and (item.node.alias or has_alias(item.left) or has_alias(item.right))
end

local function choose_wrapped(statement, item, under_star)
  if item.kind == "join" then
    local is_unlisted = under_star and item.merged[1] and (has_alias(item) or not is_listable(statement, item))
    if item.node.alias or item.node.isNatural or is_unlisted then wrap_tables(statement, item) end
    check_merged(statement, item)
    choose_wrapped(statement, item.left, under_star)
    choose_wrapped(statement, item.right, under_star)
  elseif item.kind == "table" then
    local renames = item.node.alias and item.node.alias.colnames
    if renames or statement.parsed:word(item.span.first - 1) == "table" then wrap_tables(statement, item) end
  end
end

local function listed(statement, column, qualifier)
  local rule, name = statement:rule_of(column), statement.ctx:quote_name(column.stored)
  if not rule then return qualifier .. name end
  if qualifier == "" then return statement.ctx:quote_name(columns.read(rule).column) .. " AS " .. name end
  return statement:column_sql(column, columns.read(rule)) .. " AS " .. name
end

local function column_list(statement, item, qualifier)
  local list = {}
  if item.open then columns.refuse(statement.rules_of[item][1], "`*` without the table's definition") end
  for i, column in ipairs(item.columns) do
    list[i] = listed(statement, column, qualifier)
  end
  return table.concat(list, ", ")
end

---USING, NATURAL and column aliases need the logical columns in the table itself, so a subquery provides them.
---  t JOIN u USING (card)  ->  (SELECT id, card_cipher AS card FROM t) AS t JOIN ...
---@param statement moonshard.EncryptedStatement
function outputs.wrap(statement)
  local ctx, parsed = statement.ctx, statement.parsed
  for _, query in ipairs(parsed.queries) do
    local under_star = false
    for _, target in ipairs(targets_of(query)) do
      under_star = under_star or (is_star(target) and #target.val.fields == 1)
    end
    for _, item in ipairs(query.from) do
      choose_wrapped(statement, item, under_star)
    end
  end
  for _, item in ipairs(parsed.tables) do
    if statement.wrapped[item] then
      ctx:mark_derived(item)
      if item.sampled then columns.refuse(statement.rules_of[item][1], "TABLESAMPLE under USING or an alias list") end
      local keyword = { first = item.span.first - 1, last = item.span.first - 1 }
      if parsed:word(keyword.first) == "table" then ctx:replace(keyword, "SELECT * FROM") end
      local alias = item.node.alias and "" or " AS " .. ctx:quote_name(item.name)
      ctx:replace(item.span, "(SELECT " .. column_list(statement, item, "") .. " FROM ", item.span, ")" .. alias)
    end
  end
end

local function list_join(statement, join, parts)
  for _, column in ipairs(join.columns) do
    local own = statement:unjoined(column)
    local qualifier = own.sides and "" or statement.ctx:quote_name(own.item.name) .. "."
    parts[#parts + 1] = statement:direct(own) and listed(statement, own, qualifier)
      or qualifier .. statement.ctx:quote_name(own.name)
  end
end

local function shows_stored(statement, item)
  if item.kind == "join" then return shows_stored(statement, item.left) or shows_stored(statement, item.right) end
  return statement.rules_of[item] and not statement.wrapped[item]
end

local function expansion(statement, list, parts)
  for _, item in ipairs(list) do
    if item.kind == "join" and not item.name and not item.merged[1] then
      expansion(statement, { item.left, item.right }, parts)
    elseif item.kind == "join" and not has_alias(item) and is_listable(statement, item) then
      list_join(statement, item, parts)
    elseif item.kind == "table" and shows_stored(statement, item) then
      parts[#parts + 1] = column_list(statement, item, statement.ctx:quote_name(item.name) .. ".")
    else
      parts[#parts + 1] = item.name and statement.ctx:quote_name(item.name) .. ".*" or false
    end
  end
end

local function expand_star(statement, query, target)
  local reference, parts, changes = target.val, {}, false
  local list = #reference.fields > 1 and { reference.item } or query.from
  statement.settled[reference] = true
  for _, item in ipairs(list) do
    changes = changes or shows_stored(statement, item)
  end
  if not changes then return end
  expansion(statement, list, parts)
  for _, part in ipairs(parts) do
    if not part then columns.refuse(statement:first_rule(), "`*` beside a join with USING") end
  end
  local span = statement:bracketed(reference, statement.parsed.token_at[target.location])
  statement.ctx:replace(span, " " .. table.concat(parts, ", ") .. " ")
end

local function as_cipher(statement, node, rule)
  local form = forms.of(statement, node, rule.cipher.encryptor)
  forms.write(statement, form or columns.refuse(rule, "an expression that mixes it with other values"))
end

-- PostgreSQL names the output card::text "card". After the rewrite it would be "card_plain", so it needs an alias.
local function is_named_for_plain(statement, node, name)
  local rule = statement:direct(node.column)
  if rule then return rule.reads_plain and rule.name == name end
  local inner = node.defresult or node.tag ~= "CaseExpr" and node.arg
  return inner and is_named_for_plain(statement, inner, name)
end

local function pass_on(statement, output)
  local value, ctx = output.expression, statement.ctx
  local rule, direct = statement.traced:expression(value), statement:direct(value.column)
  if statement.settled[value] or not (rule or direct or is_named_for_plain(statement, value, output.name)) then
    return
  end
  if rule then as_cipher(statement, value, rule) end
  if output.target.name or (value.column and not direct) then return end
  local span = statement:bracketed(value, statement.parsed.token_at[output.target.location])
  ctx:append({ first = span.first - 1, last = span.last }, " AS " .. ctx:quote_name(output.name) .. " ")
end

-- In SELECT card FROM t UNION SELECT 'x', the whole result column is decrypted, so 'x' must be encrypted too.
local function align_arms(statement, query, position)
  local rule = statement.traced:output(query, position)
  for _, arm in ipairs(rule and query.arms or {}) do
    for _, node in ipairs(statement:constants(arm, position, rule) or {}) do
      as_cipher(statement, node, rule)
    end
  end
end

---@param statement moonshard.EncryptedStatement
---@param query moonshard.Query
function outputs.rewrite(statement, query)
  for position, output in ipairs(query.outputs) do
    if query.arms then align_arms(statement, query, position) end
    if output.expression then pass_on(statement, output) end
  end
  for _, target in ipairs(targets_of(query)) do
    if is_star(target) and target.location then expand_star(statement, query, target) end
    if is_star(target) then statement.settled[target.val] = true end
  end
end

return outputs
