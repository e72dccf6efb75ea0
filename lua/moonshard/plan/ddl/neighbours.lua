-- Checks that the other tables in a definition (REFERENCES, LIKE, a view's query) exist on every node where it runs.
local ddl_spans = require "moonshard.sql.ddl_spans"
local errors = require "moonshard.util.errors"
local resolve = require "moonshard.sql.resolve"
local tree = require "moonshard.sql.tree"

local neighbours = {}

---Gives each place the node of another table that goes with the subject's: its partner, or the source's first.
---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param other moonshard.DdlItem
---@param clause string
function neighbours.pair(draft, subject, other, clause)
  local is_bound = other.table.kind == "sharded" and other.table.binding == subject.table.binding
  for _, place in ipairs(draft.places) do
    local local_nodes = other.table.nodes_on[place.source]
    if not local_nodes then
      errors.refuse('%s of "%s" needs "%s" on data source "%s": list "%s" under !BROADCAST, or do without it', clause,
        subject.name, other.name, place.source, other.name)
    end
    place[other.index] = is_bound and other.table.nodes[place[subject.index].index] or local_nodes[1]
  end
end

---Refuses unless every place holds all the rows of a table, under its own name.
---@param draft moonshard.Draft
---@param range_var moonshard.Node
---@param user string what needs the table, as in `view "v"`
---@return moonshard.Table
function neighbours.check_whole(draft, range_var, user)
  local name = range_var.relname
  local logical = draft.rules:table(range_var.schemaname, name)
  if logical.kind == "sharded" then errors.refuse('%s cannot use the sharded table "%s"', user, name) end
  for _, place in ipairs(draft.places) do
    if not logical.nodes_on[place.source] then
      errors.refuse('%s belongs on data source "%s", but "%s" is on "%s"', user, place.source, name, logical.sources[1])
    end
  end
  return logical
end

---Does the same for every table of the queries under a node, which must also write no broadcast table.
---@param draft moonshard.Draft
---@param root moonshard.Node
---@param user string
function neighbours.check_queries(draft, root, user)
  tree.walk(root, function(node)
    if not resolve.is_query(node) then return true end
    -- Resolution tells tables from WITH queries.
    local statement = resolve.embedded(draft.statement, node, draft.rules, draft.catalog)
    for _, item in ipairs(statement.tables) do
      neighbours.check_whole(draft, item.node, user)
      if item.query.target == item and item.table.nodes[2] then
        errors.refuse('%s would write only one copy of the broadcast table "%s"', user, item.node.relname)
      end
    end
    return false
  end)
end

---Handles the expressions of a table's definition: checks their subqueries, and rewrites `table.column`.
---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param root moonshard.Node
function neighbours.expressions(draft, subject, root)
  local statement = draft.statement
  neighbours.check_queries(draft, root, ('the definition of "%s"'):format(subject.name))
  if subject.table.kind ~= "sharded" then return end
  tree.walk(root, function(node)
    if node.aliasname == subject.name or node.ctename == subject.name then
      errors.refuse('an alias hides the sharded table "%s" in its own definition: choose another', subject.name)
    end
    local qualifier = node.tag == "ColumnRef" and node.fields[#node.fields - 1]
    if qualifier and qualifier.sval == subject.name then
      local parts = ddl_spans.parts(statement, statement.token_at[node.location])
      draft:rewrite { span = parts[#parts - 1], item = subject }
    end
  end)
end

---Handles INHERITS and PARTITION OF, which make one table's rows part of another's.
---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param range_var moonshard.Node
function neighbours.relative(draft, subject, range_var)
  local other = draft:item(range_var.schemaname, range_var.relname)
  if subject.table.kind == "sharded" or other.table.kind ~= subject.table.kind then
    errors.refuse('"%s" and "%s" cannot be parent and child: both must be single tables, or both broadcast tables',
      subject.name, other.name)
  end
  neighbours.check_whole(draft, range_var, ('table "%s"'):format(subject.name))
end

return neighbours
