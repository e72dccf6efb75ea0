-- Has the shards drop repeated rows of a query that is read as a set, as by IN, UNION, INTERSECT or EXCEPT.
--
--   before:     SELECT lower(status) FROM t_order UNION SELECT kind FROM t_event
--   each node:  SELECT lower(status) FROM t_order_0 GROUP BY status   and   SELECT kind FROM t_event_0 GROUP BY kind
--
-- It groups by the stored columns, whose types are known. DISTINCT would compare results that may have no equality.
local duplicates = require "moonshard.plan.distributed.duplicates"
local equality = require "moonshard.sql.equality"
local layout = require "moonshard.sql.layout"
local query_properties = require "moonshard.sql.query_properties"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local deduplicate = { matches = { merge = true } }

local function group_by(statement, query)
  local pieces, keys, can_group = {}, {}, true
  for _, target in ipairs(query.node.targetList or {}) do
    tree.walk(target, function(node)
      if node.tag == "SubLink" then can_group = false end
      if node.tag ~= "ColumnRef" then return true end
      local column = node.column and equality.unjoined(node.column)
      if not (column and duplicates.can_group_by(column)) then
        can_group = false
      else
        keys[column] = true
        table.insert(pieces, pieces[1] and ", " or " GROUP BY ")
        table.insert(pieces, statement:span(node))
      end
    end)
  end
  local is_unique = not query.from[2] and query.from[1] and duplicates.are_impossible(query.from[1], keys)
  return can_group and not is_unique and pieces[1] and pieces or nil
end

local function is_plain(query)
  local node = query.node
  return query.kind == "select" and not (query.properties.grouped or query_properties.is_limited(query))
    and not (node.distinctClause or node.sortClause or node.lockingClause or node.windowClause)
end

---@param context moonshard.Context
---@param node moonshard.LogicalMerge
function deduplicate.apply(context, node)
  local statement = context.statement
  for _, query in ipairs(node.query.arms and node.arms or { node.query }) do
    local pieces = is_plain(query) and duplicates.ignored_in_from(query) and group_by(statement, query)
    local clauses = pieces and layout.clauses(statement, query)
    if pieces and clauses and not clauses.scattered then
      local token = template.token("append", clauses.where or clauses.from, unpack(pieces))
      for _, branch in ipairs(node.branches) do table.insert(branch.overrides, token) end
    end
  end
end

return deduplicate
