-- Finds names among a DDL statement's tokens. The parser records no place for most of them.
local ddl_spans = {}

---@param statement moonshard.Statement
---@param token integer
---@return moonshard.Span span one identifier, with its UESCAPE clause
function ddl_spans.part(statement, token)
  local escaped = statement:word(token + 1) == "uescape" and statement:token_text(token):find '^[uU]&"'
  return { first = token, last = escaped and token + 2 or token }
end

---@param statement moonshard.Statement
---@param token integer the start of a dotted name
---@return moonshard.Span[]
function ddl_spans.parts(statement, token)
  local parts = { ddl_spans.part(statement, token) }
  while statement.tokens.kind[parts[#parts].last + 1] == "." do
    parts[#parts + 1] = ddl_spans.part(statement, parts[#parts].last + 2)
  end
  return parts
end

---@param statement moonshard.Statement
---@param range_var moonshard.Node
---@return moonshard.Span span the relation's name without its schema
function ddl_spans.bare_name(statement, range_var)
  return table.remove(ddl_spans.parts(statement, statement.token_at[range_var.location]))
end

---@param statement moonshard.Statement
---@param range_var moonshard.Node
---@return moonshard.Span span the relation's name with its ONLY, its `*` or its list of columns
function ddl_spans.relation(statement, range_var)
  local first, kind = statement.token_at[range_var.location], statement.tokens.kind
  local last = ddl_spans.bare_name(statement, range_var).last
  if not range_var.inh then
    if kind[first - 1] == "(" then first, last = first - 1, last + 1 end
    first = first - 1
  elseif kind[last + 1] == "operator" then
    last = last + 1
  elseif kind[last + 1] == "(" then
    last = statement.partner[last + 1]
  end
  return { first = first, last = last }
end

-- U&"a" UESCAPE '!' is one name in three tokens.
local function name_ending_at(statement, last)
  return statement.tokens.kind[last] == "string" and last - 2 or last
end

-- The token after the first run of these words, from `token` on and outside any brackets that open there.
local function after(statement, token, ...)
  local words = { ... }
  while token <= statement.tokens.n do
    local matched = 0
    while words[matched + 1] and statement:word(token + matched) == words[matched + 1] do matched = matched + 1 end
    if matched == #words then return token + matched end
    token = math.max(token, statement.partner[token] or token) + 1
  end
  error("the statement lacks " .. table.concat(words, " "))
end

---@param statement moonshard.Statement
---@param node moonshard.Node CREATE INDEX [CONCURRENTLY] [IF NOT EXISTS] name
---@return integer token
function ddl_spans.new_index(statement, node)
  return after(statement, 1, "index") + (node.concurrent and 1 or 0) + (node.if_not_exists and 3 or 0)
end

---@param statement moonshard.Statement
---@param node moonshard.Node CLUSTER table USING index, or the old CLUSTER index ON table
---@return integer token of the index
function ddl_spans.cluster_index(statement, node)
  local first = statement.token_at[node.relation.location]
  if statement:word(first - 1) == "on" then return name_ending_at(statement, first - 2) end
  return ddl_spans.bare_name(statement, node.relation).last + 2
end

---@param statement moonshard.Statement
---@param node moonshard.Node CONSTRAINT name ... [USING INDEX index]
---@return integer name
---@return integer? index
function ddl_spans.constraint(statement, node)
  local first = statement.token_at[node.location]
  return first + 1, node.indexname and after(statement, first, "using", "index")
end

---@param statement moonshard.Statement
---@param node moonshard.Node ALTER ... RENAME [CONSTRAINT old] TO new
---@return integer new
---@return integer old meaningful only for a constraint
function ddl_spans.renamed(statement, node)
  return name_ending_at(statement, statement:whole().last), ddl_spans.relation(statement, node.relation).last + 3
end

---@param statement moonshard.Statement
---@param node moonshard.Node ALTER TABLE
---@return integer[] tokens for each command, where it names a constraint or an index if it does
function ddl_spans.command_names(statement, node)
  local first, tokens = ddl_spans.relation(statement, node.relation).last + 1, {}
  for i, part in ipairs(statement:split { first = first, last = statement:whole().last }) do
    -- DROP CONSTRAINT IF EXISTS c and REPLICA IDENTITY USING INDEX i, against DROP CONSTRAINT c and CLUSTER ON i.
    local is_long = node.cmds[i].missing_ok or node.cmds[i].subtype == "AT_ReplicaIdentity"
    tokens[i] = part.first + (is_long and 4 or 2)
  end
  return tokens
end

---Finds what `DROP kind [CONCURRENTLY] [IF EXISTS] a, b` or `COMMENT ON kind a` lists.
---@param statement moonshard.Statement
---@param node moonshard.Node
---@param are_members boolean each is written `name ON table`
---@return { first: integer, parts: moonshard.Span[] }[] objects `parts` is the dotted name; of a member, its table's
function ddl_spans.objects(statement, node, are_members)
  local token, objects = statement:whole().first + (node.tag == "DropStmt" and 2 or 3), {}
  if (node.removeType or node.objtype) == "OBJECT_MATVIEW" then token = token + 1 end
  token = token + (node.concurrent and 1 or 0) + (node.missing_ok and 2 or 0)
  for i = 1, node.objects and #node.objects or 1 do
    local parts = ddl_spans.parts(statement, are_members and ddl_spans.part(statement, token).last + 2 or token)
    objects[i], token = { first = token, parts = parts }, parts[#parts].last + 2
  end
  return objects
end

return ddl_spans
