-- Rewrites GROUP BY and DISTINCT to a form in which equal values are equal, and refuses ORDER BY.
-- Under a randomised cipher:
--   SELECT card FROM t GROUP BY card  ->  SELECT min(t.card_cipher) AS card FROM t GROUP BY t.card_lookup
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local forms = require "moonshard.plugins.decorators.encrypt.forms"

local groups = {}

local function output_rule(statement, query, key)
  local ordinal = statement.parsed:ordinal(key)
  for position, output in ipairs(query.outputs) do
    if key.output == output or ordinal == position then return statement.traced:output(query, position), output end
  end
end

local function as_cipher(statement, key, rule, use)
  local form = rule.cipher.encryptor.deterministic and forms.of(statement, key, rule.cipher.encryptor)
  forms.write(statement, form or columns.refuse(rule, use))
end

local function is_in_primary_key(column, stored)
  for _, name in ipairs(column.item.relation and column.item.relation.stored_key or {}) do
    if name == stored.column then return true end
  end
  return false
end

local function group_on_both(statement, key, column, rule, other, in_set)
  local both = statement:column_sql(column, rule.cipher) .. ", " .. statement:column_sql(column, other)
  local is_listed = not in_set and statement:bracketed(key, 1).first == statement.parsed:span(key).first
  statement.settled[key] = true
  statement.ctx:replace(key, is_listed and both or "(" .. both .. ")")
end

-- SELECT name FROM t GROUP BY card is valid when card is the primary key. Queries read card_plain, but the key is on
-- card_cipher, so group on both.
local function plain_key(statement, key, column, in_set)
  local rule = statement:direct(column)
  if rule and rule.cipher.encryptor.deterministic and is_in_primary_key(column, rule.cipher) then
    group_on_both(statement, key, column, rule, rule.plain, in_set)
  end
end

local function group_key(statement, query, key, in_set)
  local likely = key.likely_output and statement.traced:column(key.likely_output)
  if likely and not likely.cipher.encryptor.deterministic then
    columns.refuse(likely, "GROUP BY a name that may mean another column too")
  end
  local rule, output = output_rule(statement, query, key)
  rule = rule or statement.traced:expression(key)
  local ctx, column = statement.ctx, statement:unjoined(output and output.from or key.column)
  if not rule then return plain_key(statement, key, column, in_set) end
  local direct = statement:direct(column) and rule.assisted
  if not rule.cipher.encryptor.deterministic then
    -- Equal values have different ciphertexts, so groups form on the assisted column.
    if not direct or in_set then columns.refuse(rule, "GROUP BY") end
    statement.regrouped[column], statement.settled[key] = true, true
    return ctx:replace(key, statement:column_sql(column, rule.assisted))
  end
  if direct and (statement.looked_up[column] or is_in_primary_key(column, rule.assisted)) then
    -- HAVING card = $1 reads card_lookup, and the primary key may be on it. So group on that column too.
    return group_on_both(statement, key, column, rule, rule.assisted, in_set)
  end
  if not output then as_cipher(statement, key, rule, "GROUP BY") end
end

local function group_keys(statement, query, keys, in_set)
  for _, key in ipairs(keys) do
    if key.tag == "GroupingSet" or key.row_format == "COERCE_IMPLICIT_CAST" then
      group_keys(statement, query, key, in_set or key.tag == "GroupingSet")
    else
      group_key(statement, query, key, in_set)
    end
  end
end

local function distinct(statement, query, keys)
  for position = 1, not keys[1].tag and #query.outputs or 0 do
    local rule = statement.traced:output(query, position)
    if rule and not rule.cipher.encryptor.deterministic then columns.refuse(rule, "DISTINCT") end
  end
  for _, key in ipairs(keys) do
    local shown, rule = output_rule(statement, query, key), statement.traced:expression(key)
    if shown and not shown.cipher.encryptor.deterministic then columns.refuse(shown, "DISTINCT") end
    if rule then as_cipher(statement, key, rule, "DISTINCT") end
  end
end

---@param statement moonshard.EncryptedStatement
---@param query moonshard.Query
function groups.rewrite(statement, query)
  local node = query.node
  for _, sort in ipairs(node.sortClause or {}) do
    local rule = output_rule(statement, query, sort.node)
    if rule then columns.refuse(rule, "ORDER BY") end
  end
  if node.distinctClause then distinct(statement, query, node.distinctClause) end
  if node.groupClause then group_keys(statement, query, node.groupClause) end
end

---@param statement moonshard.EncryptedStatement
---@param node moonshard.Node
function groups.rewrite_grouping_call(statement, node)
  for _, key in ipairs(node.tag == "GroupingFunc" and node.args or {}) do
    local rule = statement.traced:expression(key)
    if rule then as_cipher(statement, key, rule, "GROUPING") end
  end
end

return groups
