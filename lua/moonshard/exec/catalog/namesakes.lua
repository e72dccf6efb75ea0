-- A rule for `t` covers `t` in every schema, so that each tenant may have a schema with the same shards.
-- If `archive.t` is one plain table instead, its nodes are missing. This tells the user so, and what to do.
local Statement = require "moonshard.sql.statement"
local ask = require "moonshard.exec.ask"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local shell_sql = require "moonshard.exec.catalog.shell_sql"
local tree = require "moonshard.sql.tree"

local namesakes = {}

local SCHEMA_OF = [[
SELECT nspname FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE c.oid = pg_catalog.to_regclass($1) AND NOT ]] .. shell_sql.is_shell:format "c.oid"

local function schema_of(dispatcher, source, schema, name)
  return ask.value(dispatcher, source, SCHEMA_OF, { quote.qualified(schema, name) })
end

---Raises 0A000 if the name means a plain table.
---@param session moonshard.Session
---@param schema string|nil
---@param written string
function namesakes.check(session, schema, written)
  local dispatcher, rules = session.dispatcher, session.generation.rules
  local logical = rules:table(schema, written)
  if logical.kind == "single" or logical.schema then return end
  local home, name = rules.homes[schema] or rules.homes[rules.ANY] or rules.default_source, logical.name
  local found, asked = schema_of(dispatcher, home, schema, name), false
  for _, source in ipairs(found and logical.sources or {}) do
    local node = logical.nodes_on[source][1]
    if source ~= home or node.table ~= name then
      if schema_of(dispatcher, source, found, node.table) then return end
      asked = true
    end
  end
  if not asked then return end
  errors.refuse('the rule for "%s" covers every schema, but %s.%s is one plain table on "%s": list %s.%s.%s under '
    .. "!SINGLE and name it with its schema, or create the rule's nodes in that schema",
    name, found, name, home, home, found, name)
end

---The opposite slip: a rule for `sales.t` does not cover a bare `t`, which would be used on one source alone.
---@param rules moonshard.Rules
---@param schema string|nil as the statement has it
---@param logical moonshard.Table
---@param relation moonshard.Relation|false|nil what the search path has led to
function namesakes.check_bare_name(rules, schema, logical, relation)
  local ruled = not schema and relation and rules:table(relation.schema, logical.name)
  if not ruled or ruled == logical or ruled.kind == "single" or not ruled.schema then return end
  errors.refuse('the search path leads to a table whose rule covers only its name with the schema: write %s.%s, or '
    .. 'name the rule "%s"', ruled.schema, ruled.name, ruled.name)
end

local function check_all(call)
  tree.walk(assert(Statement.parse(call.request.text)).root, function(node)
    if node.tag == "RangeVar" then namesakes.check(call.session, node.schemaname, node.relname) end
    for _, object in ipairs(node.removeType == "OBJECT_TABLE" and node.objects or {}) do
      local names = tree.names(object.items)
      namesakes.check(call.session, names[#names - 1], names[#names])
    end
  end)
end

---@param call moonshard.Execution
---@param failure any of that call
---@return any failure a refusal in its place, if a table was not found because it is a plain one
function namesakes.explain(call, failure)
  if not (errors.is(failure) and failure.sqlstate == errors.sqlstate.undefined_table) then return failure end
  local refusal = select(2, pcall(check_all, call)) --[[@as any]]
  return errors.is(refusal) and refusal.sqlstate == errors.sqlstate.refused and refusal or failure
end

---`DROP TABLE IF EXISTS archive.t` would find no node, and succeed with the table still there.
---@param call moonshard.Execution of DDL
function namesakes.check_drop(call)
  if not call.request.text:lower():find "drop" then return end
  local root = assert(Statement.parse(call.request.text)).root
  for _, object in ipairs(root.removeType == "OBJECT_TABLE" and root.missing_ok and root.objects or {}) do
    local names = tree.names(object.items)
    local schema, name = names[#names - 1], names[#names]
    if schema and not call.session.generation.rules:table(schema, name).nodes_named[name] then
      namesakes.check(call.session, schema, name)
    end
  end
end

return namesakes
