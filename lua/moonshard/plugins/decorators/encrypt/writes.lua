-- Rewrites INSERT and SET: one logical value goes to each of the stored columns.
--   SET card = $1  ->  SET card_cipher = <$1, encrypted>, card_lookup = <$1, hashed>
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local forms = require "moonshard.plugins.decorators.encrypt.forms"
local lengths = require "moonshard.plugins.decorators.encrypt.lengths"
local null = require("moonshard.plugin").null

local writes = {}

local function single_token(parsed, location)
  return { first = parsed.token_at[location], last = parsed.token_at[location] }
end

local function inserted_names(query, rules)
  local names = {}
  for i, column in ipairs(query.node.cols or {}) do
    names[i] = column.name
  end
  if query.node.cols then return names end
  if query.target.open or query.source.open then
    columns.refuse(rules[1], "an INSERT that does not list its columns")
  end
  for i = 1, math.min(#query.source.outputs, #query.target.columns) do
    names[i] = query.target.columns[i].stored
  end
  return names
end

local function write_column_list(statement, query, names)
  local ctx, parsed, listed, added = statement.ctx, statement.parsed, query.node.cols or {}, {}
  local open = query.target.span.last + (query.node.relation.alias and 3 or 1)
  for j, name in ipairs(names) do
    if not listed[j] then
      added[#added + 1] = ctx:quote_name(name)
    elseif listed[j].name ~= name then
      ctx:replace(single_token(parsed, listed[j].location), ctx:quote_name(name))
    end
  end
  local list = table.concat(added, ", ")
  if not listed[1] then return ctx:prepend({ first = open, last = open }, "(" .. list .. ") ") end
  if added[1] then ctx:append({ first = open, last = parsed.partner[open] - 1 }, ", " .. list) end
end

local function check_parameters(statement, nodes, rule)
  for _, node in ipairs(nodes) do
    if statement.ctx:is_retyped(node) then columns.refuse(rule, "a parameter that has another type elsewhere") end
  end
end

local function encrypt_cells(statement, query, rows, j, rule)
  local node, limit = query.source.node, statement:limit(query, rule)
  for _, row in ipairs(statement.parsed.params_repeat and node.valuesLists or {}) do
    check_parameters(statement, { row.items[j] }, rule)
    statement:conceal(row.items[j])
  end
  local read = assert(statement.ctx:cells(rows, j))
  for i, stored in ipairs(rule.stored) do
    local function encoded(call, row)
      return columns.encode(stored.encryptor, lengths.fit(read(call, row) or null, limit))
    end
    if i == 1 then
      statement.ctx:replace_cells(rows, j, encoded)
    else
      statement.ctx:add_cells(rows, encoded)
    end
  end
end

-- Replaces the value by its ciphertext, and adds the values of the other stored columns to `extra`.
-- `lead` gives the SQL before each of those, such as ", card_lookup =".
local function write_value(statement, query, value, rule, extra, lead)
  for i, stored in ipairs(rule.stored) do
    local form = forms.assigned(statement, value, rule, stored, statement:limit(query, rule))
    if i == 1 then
      check_parameters(statement, form.nodes, rule)
      forms.write(statement, form)
    else
      extra[#extra + 1] = lead and lead(stored) or ","
      forms.copy(statement, form, extra)
    end
  end
end

local function append(statement, query, last, extra)
  if extra[1] then statement.ctx:append({ first = query.target.span.first, last = last }, unpack(extra)) end
end

local function insert_values(statement, query, rule_at, width)
  local ctx, node = statement.ctx, query.source.node
  local rows = ctx:list(node)
  local is_constant = true
  for j = 1, width do
    if rule_at[j] and (not rows or node.sortClause) then columns.refuse(rule_at[j], "sorted or uneven VALUES") end
    is_constant = is_constant and (not rule_at[j] or ctx:cells(rows, j) ~= nil)
  end
  for j = 1, is_constant and width or 0 do
    if rule_at[j] then encrypt_cells(statement, query, rows, j, rule_at[j]) end
  end
  for i, row in ipairs(not is_constant and node.valuesLists or {}) do
    local extra = {}
    for j = 1, width do
      if rule_at[j] then write_value(statement, query, row.items[j], rule_at[j], extra) end
    end
    append(statement, query, rows.items[i].span.last - 1, extra)
  end
end

-- INSERT INTO t SELECT * FROM u has no expression to rewrite, so u's stored columns must use t's encryptors.
local function copy_output(statement, source, j, rule, extra)
  local given, column = statement.traced:output(source, j), source.outputs[j] and source.outputs[j].from
  if not given or given.cipher.encryptor ~= rule.cipher.encryptor then columns.refuse(rule, "INSERT ... SELECT") end
  for i, stored in ipairs(rule.stored) do
    local theirs = i > 1 and statement:stored_as(column, stored.encryptor)
    if i > 1 and not theirs then columns.refuse(rule, "INSERT ... SELECT") end
    if theirs then extra[#extra + 1] = ", " .. statement:column_sql(column, theirs) end
  end
end

local function end_of_target(statement, target)
  local last = statement:bracketed(target.val, statement.parsed.token_at[target.location]).last
  return not target.name and last or last + (statement.parsed:word(last + 1) == "as" and 2 or 1)
end

local function insert_select(statement, query, rule_at, width)
  local source, extra = query.source, {}
  for j = 1, width do
    local rule, given = rule_at[j], statement.traced:output(source, j)
    local value = given and source.outputs[j].expression or forms.free_output(source, j)
    if rule and value and value.tag == "SetToDefault" then columns.refuse(rule, "DEFAULT in a select list") end
    if given and not rule then columns.refuse(given, "INSERT ... SELECT") end
    if rule and source.node.groupClause and (given and rule.plain or not rule.cipher.encryptor.deterministic) then
      columns.refuse(rule, "INSERT ... SELECT with GROUP BY")
    end
    if rule and value and (not given or given.cipher.encryptor == rule.cipher.encryptor) then
      write_value(statement, query, value, rule, extra)
    elseif rule then
      copy_output(statement, source, j, rule, extra)
      lengths.check_copy(source.outputs[j], statement:limit(query, rule))
    end
  end
  local last = extra[1] and source.node.targetList[#source.node.targetList]
  if last and not last.location then columns.refuse(statement.rules_of[query.target][1], "INSERT ... TABLE") end
  if last then append(statement, query, end_of_target(statement, last), extra) end
end

local function insert(statement, query, rules)
  local source, rule_at = query.source, {}
  local names = rules and inserted_names(query, rules) or {}
  for j = 1, #names do
    columns.check_logical(rules, names[j])
    rule_at[j] = rules.named[names[j]]
    for i, stored in ipairs(rule_at[j] and rule_at[j].stored or {}) do
      names[i == 1 and j or #names + 1] = stored.column
    end
    local listed = rule_at[j] and query.node.cols and query.node.cols[j]
    if listed and listed.indirection then columns.refuse(rule_at[j], "a subscript") end
    if rule_at[j] and source.open then columns.refuse(rule_at[j], "a query whose columns are not all known") end
  end
  if source.kind == "values" then
    insert_values(statement, query, rule_at, #source.outputs)
  else
    insert_select(statement, query, rule_at, #source.outputs)
  end
  if rules then write_column_list(statement, query, names) end
end

local function assign(statement, query, assignment, rule)
  local ctx, whole, extra = statement.ctx, assignment.val, {}
  local value, name = whole, single_token(statement.parsed, assignment.location)
  if whole.tag == "MultiAssignRef" then
    whole = whole.source
    value = whole.tag == "RowExpr" and #(whole.args or {}) == value.ncolumns and whole.args[value.colno]
  end
  if not value or assignment.indirection then return columns.refuse(rule, "this form of SET") end
  ctx:replace(name, ctx:quote_name(rule.cipher.column))
  write_value(statement, query, value, rule, extra, function(stored)
    return ", " .. ctx:quote_name(stored.column) .. " ="
  end)
  append(statement, query, statement:bracketed(whole, name.first).last, extra)
end

local function infer(statement, clause, rules)
  local parsed, elements = statement.parsed, clause.infer and clause.infer.indexElems
  local open = elements and parsed.token_at[clause.infer.location]
  for i, span in ipairs(open and parsed:split({ first = open + 1, last = parsed.partner[open] - 1 }) or {}) do
    local rule = rules.named[elements[i].name]
    local stored = rule and (columns.searched(rule) or columns.refuse(rule, "ON CONFLICT"))
    if stored then
      statement.ctx:replace({ first = span.first, last = span.first }, statement.ctx:quote_name(stored.column))
    end
  end
end

---@param statement moonshard.EncryptedStatement
---@param query moonshard.Query a write
function writes.rewrite(statement, query)
  local node, rules = query.node, statement.rules_of[query.target]
  if query.source then insert(statement, query, rules) end
  if not rules then return end
  if query.kind == "merge" then columns.refuse(rules[1], "MERGE") end
  if node.onConflictClause then infer(statement, node.onConflictClause, rules) end
  for _, assignment in ipairs((node.onConflictClause or node).targetList or {}) do
    columns.check_logical(rules, assignment.name)
    if rules.named[assignment.name] then assign(statement, query, assignment, rules.named[assignment.name]) end
  end
end

return writes
