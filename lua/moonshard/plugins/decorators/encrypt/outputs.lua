-- Rewrites select lists, RETURNING, GROUP BY and DISTINCT: ciphertext is passed on under the logical name.
local columns = require "moonshard.plugins.decorators.encrypt.columns"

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
  for _, sides in ipairs(join.merged) do
    local left, right = statement.traced:column(sides[1]), statement.traced:column(sides[2])
    local alike = left and right and left.cipher.encryptor == right.cipher.encryptor
    if (left or right) and not (alike and left.cipher.encryptor.deterministic) then
      columns.refuse(left or right, "a join with USING")
    end
    if statement:direct(sides[1]) or statement:direct(sides[2]) then wrap_tables(statement, join) end
  end
end

local function choose_wrapped(statement, item, under_star)
  if item.kind == "join" then
    local hides_names = item.node.alias or item.node.isNatural or (under_star and item.merged[1])
    if hides_names then wrap_tables(statement, item) end
    check_merged(statement, item)
    choose_wrapped(statement, item.left, under_star)
    choose_wrapped(statement, item.right, under_star)
  elseif item.kind == "table" then
    local renames = item.node.alias and item.node.alias.colnames
    if renames or statement.view:word(item.span.first - 1) == "table" then wrap_tables(statement, item) end
  end
end

local function column_list(statement, item, qualifier)
  local ctx, list = statement.ctx, {}
  if item.open then columns.refuse(statement.rules_of[item][1], "`*` without the table's definition") end
  for i, column in ipairs(item.columns) do
    local rule, name = statement:rule_of(column), ctx:quote_name(column.stored)
    list[i] = qualifier .. (rule and ctx:quote_name(columns.read(rule).column) .. " AS " .. name or name)
  end
  return table.concat(list, ", ")
end

---Where renaming references cannot show the logical columns, a subquery in the table's place does.
---@param statement moonshard.EncryptedStatement
function outputs.wrap(statement)
  local ctx, view = statement.ctx, statement.view
  for _, query in ipairs(view.queries) do
    local under_star = false
    for _, target in ipairs(targets_of(query)) do
      under_star = under_star or (is_star(target) and #target.val.fields == 1)
    end
    for _, item in ipairs(query.from) do
      choose_wrapped(statement, item, under_star)
    end
  end
  for _, item in ipairs(view.tables) do
    if statement.wrapped[item] then
      local keyword = { first = item.span.first - 1, last = item.span.first - 1 }
      if view:word(keyword.first) == "table" then ctx:replace(keyword, "SELECT * FROM") end
      local alias = item.node.alias and "" or " AS " .. ctx:quote_name(item.name)
      ctx:replace(item.span, "(SELECT " .. column_list(statement, item, "") .. " FROM ", item.span, ")" .. alias)
    end
  end
end

local function expansion(statement, list, parts)
  local changed = false
  for _, item in ipairs(list) do
    if item.kind == "join" and not item.name and not item.merged[1] then
      changed = expansion(statement, { item.left, item.right }, parts) or changed
    elseif statement.rules_of[item] and not statement.wrapped[item] then
      parts[#parts + 1], changed = column_list(statement, item, statement.ctx:quote_name(item.name) .. "."), true
    else
      parts[#parts + 1] = item.name and statement.ctx:quote_name(item.name) .. ".*" or false
    end
  end
  return changed
end

local function expand_star(statement, query, reference)
  local parts = {}
  statement.settled[reference] = true
  if not expansion(statement, #reference.fields > 1 and { reference.item } or query.from, parts) then return end
  for _, part in ipairs(parts) do
    if not part then columns.refuse(select(2, next(statement.rules_of))[1], "`*` beside a join with USING") end
  end
  statement.ctx:replace(reference, table.concat(parts, ", "))
end

-- Equal values have different ciphertexts under a randomised encryptor, so groups form on the lookup column.
local function group(statement, query)
  local regrouped = {}
  for _, key in ipairs(query.node.groupClause or {}) do
    local output = key.output or query.outputs[statement.view:ordinal(key)]
    local column = output and output.from or not output and key.column
    local rule = column and statement.traced:column(column)
    local direct, qualifier = statement:direct(column or nil)
    if rule and not rule.cipher.encryptor.deterministic then
      if not direct or not rule.assisted then columns.refuse(rule, "GROUP BY") end
      regrouped[statement:unjoined(column)], statement.settled[key] = true, true
      statement.ctx:replace(key, qualifier .. statement.ctx:quote_name(rule.assisted.column))
    elseif rule and output then
      statement.settled[key] = true
    elseif rule then
      statement:point_at(key, rule.cipher)
    end
    -- HAVING tests the lookup column, which the groups must then have too.
    if rule and direct and rule.assisted and rule.cipher.encryptor.deterministic and query.node.havingClause then
      statement.ctx:append(key, ", " .. qualifier .. statement.ctx:quote_name(rule.assisted.column))
    end
  end
  return regrouped
end

local function check_order(statement, query)
  local node = query.node
  for _, sort in ipairs(node.sortClause or {}) do
    for position, output in ipairs(query.outputs) do
      local rule = statement.traced:output(query, position)
      if rule and (sort.node.output == output or statement.view:ordinal(sort.node) == position) then
        columns.refuse(rule, "ORDER BY")
      end
    end
  end
  for position = 1, node.distinctClause and #query.outputs or 0 do
    local rule = statement.traced:output(query, position)
    if rule and not rule.cipher.encryptor.deterministic then columns.refuse(rule, "DISTINCT") end
  end
  for _, key in ipairs(node.distinctClause or {}) do
    local rule = statement.traced:expression(key)
    if rule and rule.cipher.encryptor.deterministic then statement:point_at(key, rule.cipher) end
  end
end

local function pass_on(statement, target, regrouped)
  local value, ctx = target.val, statement.ctx
  local rule = statement:direct(value.column)
  if statement.settled[value] or not (rule or statement.traced:expression(value)) then return end
  if rule and regrouped[statement:unjoined(value.column)] then
    ctx:prepend(value, "min(")
    local definition = statement:unjoined(value.column).definition
    ctx:append(value, ")" .. (definition and "::" .. definition.type_sql or ""))
  end
  statement:point_at(value, rule and columns.read(rule))
  if rule and not target.name then
    local span = statement.view:span(value)
    local opened = span.first - statement.view.token_at[target.location]
    ctx:append({ first = span.first - opened - 1, last = span.last + opened }, " AS " .. ctx:quote_name(rule.name))
  end
end

---@param statement moonshard.EncryptedStatement
---@param query moonshard.Query
function outputs.rewrite(statement, query)
  local lost = statement.traced:untraceable(query)
  if lost then columns.refuse(lost, "a query whose columns are not all known") end
  check_order(statement, query)
  local regrouped = group(statement, query)
  for _, target in ipairs(targets_of(query)) do
    if is_star(target) then
      if target.location then expand_star(statement, query, target.val) end
    else
      pass_on(statement, target, regrouped)
    end
  end
end

return outputs
