-- Rewrites INSERT and SET: one logical value goes to each of the stored columns.
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local null = require("moonshard.plugin").null

local writes = {}

local function single_token(view, location)
  return { first = view.token_at[location], last = view.token_at[location] }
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
  local ctx, view, quoted = statement.ctx, statement.view, {}
  for i, name in ipairs(names) do
    quoted[i] = ctx:quote_name(name)
  end
  local open = query.target.span.last + (query.node.relation.alias and 3 or 1)
  local list = "(" .. table.concat(quoted, ", ") .. ")"
  if query.node.cols then return ctx:replace({ first = open, last = view.partner[open] }, list) end
  ctx:prepend({ first = open, last = open }, list .. " ")
end

local function encrypt_cells(statement, rows, j, rule, names)
  local read = statement.ctx:cells(rows, j)
  if not read then columns.refuse(rule, "a value that is not a literal or parameter") end
  local edit = statement.ctx:edit(rows)
  for i, stored in ipairs(columns.stored(rule)) do
    local function encoded(call, row)
      return columns.encode(stored, read(call, row) or null)
    end
    if i == 1 then
      edit.cells[j] = encoded
    else
      edit.extra[#edit.extra + 1], names[#names + 1] = encoded, stored.column
    end
  end
end

local function copy_output(statement, source, j, rule)
  local given = statement.traced:output(source, j)
  local fits = rule and given and given.cipher.encryptor == rule.cipher.encryptor and not columns.stored(rule)[2]
  if (rule or given) and not fits then columns.refuse(rule or given, "INSERT ... SELECT") end
end

local function insert(statement, query, rules)
  local source = query.source
  local names = rules and inserted_names(query, rules) or {}
  local is_plain = source.kind == "values" and not source.open and not source.node.sortClause
  local rows = is_plain and statement.ctx:list(source.node)
  for j = 1, math.max(#names, #source.outputs) do
    local rule = rules and rules.named[names[j]]
    if not rows then copy_output(statement, source, j, rule) end
    if rule and rows and j <= rows.arity then encrypt_cells(statement, rows, j, rule, names) end
    names[j] = rule and rule.cipher.column or names[j]
  end
  if rules then write_column_list(statement, query, names) end
end

-- Another encrypted column can be copied when it has a stored column of every kind that this one needs.
local function copied(statement, value, stored)
  local rule, qualifier = statement:direct(value.column)
  for _, theirs in ipairs(rule and columns.stored(rule) or {}) do
    if theirs.encryptor == stored.encryptor then return qualifier .. statement.ctx:quote_name(theirs.column) end
  end
end

local function assign(statement, assignment, rule)
  local ctx, value, pieces = statement.ctx, assignment.val, {}
  if value.tag == "MultiAssignRef" or assignment.indirection then columns.refuse(rule, "this form of SET") end
  local read = ctx:constant(value)
  for i, stored in ipairs(columns.stored(rule)) do
    pieces[#pieces + 1] = (i > 1 and ", " or "") .. ctx:quote_name(stored.column) .. " = "
    pieces[#pieces + 1] = read and ctx:hole(function(call)
      return columns.encode(stored, read(call) or null)
    end) or copied(statement, value, stored) or columns.refuse(rule, "a value that is not a literal or parameter")
  end
  local name, span = single_token(statement.view, assignment.location), statement.view:span(value)
  statement.settled[value] = true
  ctx:replace({ first = name.first, last = span.last + (span.first - name.last - 2) }, unpack(pieces))
end

local function infer(statement, clause, rules)
  local view, elements = statement.view, clause.infer and clause.infer.indexElems
  local open = elements and view.token_at[clause.infer.location]
  for i, span in ipairs(open and view:split({ first = open + 1, last = view.partner[open] - 1 }) or {}) do
    local rule = rules.named[elements[i].name]
    local stored = rule and (columns.lookup(rule) or columns.refuse(rule, "ON CONFLICT"))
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
    if rules.named[assignment.name] then assign(statement, assignment, rules.named[assignment.name]) end
  end
end

return writes
