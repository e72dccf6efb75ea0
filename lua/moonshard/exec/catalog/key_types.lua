-- A read is routed by the types of its sharding columns. This writes a query that PostgreSQL can parse only while
-- those types hold, so that asserting them needs no planning and no execution:
--   SELECT ARRAY[COALESCE(t.id, NULL)] = NULL::int8[] FROM public.customer_1 t
-- Arrays compare only if their types are identical. COALESCE turns a domain into its base type.
local catalog = require "moonshard.catalog"
local placement = require "moonshard.topology.placement"
local quote = require "moonshard.sql.quote"

local key_types = {}

local SAME_TYPE = "ARRAY[COALESCE(t.%s, NULL)] OPERATOR(pg_catalog.=) NULL::pg_catalog.%s[]"

local function is_assertable(column)
  return column.type_oid < catalog.FIRST_USER_OID and not column.type:find "^_"
end

local function key_columns(use)
  local columns = {}
  for _, name in ipairs(use.table.kind == "sharded" and placement.of(use.table).columns or {}) do
    columns[#columns + 1] = use.relation.column_named[name]
  end
  return columns
end

---@param use moonshard.TableUse
---@return boolean assertable false if a key's type is not built in, since the role may not be allowed to name it
function key_types.can_assert(use)
  local relation = use.relation
  if relation.has_plain_keys == nil then
    relation.has_plain_keys = true
    for _, column in ipairs(key_columns(use)) do
      relation.has_plain_keys = relation.has_plain_keys and is_assertable(column)
    end
  end
  return relation.has_plain_keys
end

local function write(use, node)
  local tests = {}
  for i, column in ipairs(key_types.can_assert(use) and key_columns(use) or {}) do
    tests[i] = SAME_TYPE:format(quote.name(column.name), quote.name(column.type))
  end
  return tests[1] ~= nil and ("SELECT %s FROM %s t"):format(
    table.concat(tests, ", "), quote.qualified(use.relation.schema, node.table))
end

local function assertion_on(use, node)
  local relation = use.relation
  relation.key_assertions = relation.key_assertions or {}
  local made = relation.key_assertions
  if made[node] == nil then made[node] = write(use, node) end
  return made[node]
end

---@param nodes table<integer, moonshard.DataNode> of one unit
---@param uses moonshard.TableUse[]
---@return string? query
function key_types.assertion(nodes, uses)
  if not (nodes[2] or uses[2]) then
    local node, use = nodes[1], uses[1]
    return node and use and use.table.nodes[node.index] == node and assertion_on(use, node) or nil
  end
  local found = {}
  for i = 1, table.maxn(nodes) do
    local node = nodes[i]
    for _, use in ipairs(node and uses or {}) do
      found[#found + 1] = use.table.nodes[node.index] == node and assertion_on(use, node) or nil
    end
  end
  return found[1] and "SELECT (SELECT 1 FROM (" .. table.concat(found, ") t), (SELECT 1 FROM (") .. ") t)"
end

---@param failure moonshard.Error from a server
---@return boolean
function key_types.has_failed(failure)
  return failure.sqlstate == "42883" and failure.message:find("[] pg_catalog.= ", 1, true) ~= nil
end

return key_types
