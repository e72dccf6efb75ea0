-- Decides whether a query can run on each unit by itself, so that its answer is all the units' rows put together.
-- With tables placed by user_id, a join on user_id or GROUP BY user_id can. A join on status or GROUP BY status cannot.
local all = require("moonshard.util.collections").all
local any = require("moonshard.util.collections").any
local colocated_joins = require "moonshard.plan.analysis.colocated_joins"
local columns = require "moonshard.sql.columns"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local items = require "moonshard.sql.items"
local placement = require "moonshard.topology.placement"
local query_properties = require "moonshard.sql.query_properties"
local tree = require "moonshard.sql.tree"

local colocation = {}

---How rows are divided among units. With no members, every unit has them all.
---@class moonshard.Distribution
---@field members moonshard.Item[] the tables that divide them
---@field non_nullable table<moonshard.Item, true> the members that no outer join can leave null
---@field by_node boolean a unit is a node, not a whole data source

local EVERYWHERE = { members = {}, non_nullable = {}, by_node = false }

-- What looking at a query, or at a pair of tables, costs for `Statement:spend`.
local VISIT_STEPS = 4

local function collect_tables(query, into, seen)
  if seen[query] or query.materialized then return into end
  seen[query] = true
  query.statement:spend(VISIT_STEPS)
  items.each(query.from, function(item)
    if item.kind == "table" and not item.materialized then into[#into + 1] = item end
    if item.kind == "cte" then collect_tables(item.cte.body, into, seen) end
  end)
  for _, child in ipairs(query.children) do
    collect_tables(child, into, seen)
  end
  return into
end

---@param query moonshard.Query
---@return moonshard.Item[] tables all that it reads, through WITH queries too
function colocation.tables(query)
  return collect_tables(query, {}, {})
end

local function picks_rows(query, seen)
  if seen[query] or query.materialized then return false end
  seen[query] = true
  query.statement:spend(VISIT_STEPS)
  local is_test = query.sublink and query.sublink.subLinkType == "EXISTS_SUBLINK"
  if query_properties.is_limited(query) and not is_test then return true end
  return any(query.children, function(child) return picks_rows(child, seen) end)
end

-- PostgreSQL runs `(SELECT random())` or `(SELECT id FROM t LIMIT 1)` once. Each unit could get a different answer.
local function may_differ(query, searched)
  return not query.materialized and not query.correlated and (query.properties.volatile or picks_rows(query, searched))
end

-- The same goes for a WITH query, which runs once however often it is read. `searched` keeps the search linear.
local function reads_differing(query, seen, searched)
  if seen[query] or query.materialized then return false end
  seen[query] = true
  query.statement:spend(VISIT_STEPS)
  local found = false
  items.each(query.from, function(item)
    local body = item.kind == "cte" and item.cte.body
    found = found or body and (may_differ(body, searched) or reads_differing(body, seen, searched))
  end)
  for _, child in ipairs(query.children) do found = found or reads_differing(child, seen, searched) end
  return found
end

-- Whether a unit has all the rows that a subquery needs, given its own rows of the outer tables `anchors`.
-- It has for `EXISTS (SELECT FROM t_item i WHERE i.user_id = o.user_id)`, and for any subquery of broadcast tables.
local function is_whole(query, anchors)
  if query.materialized then return true end
  local searched = {}
  if may_differ(query, searched) or reads_differing(query, {}, searched) then return false end
  local settled, waiting = table.move(anchors, 1, #anchors, 1, {}), {}
  for _, item in ipairs(colocation.tables(query)) do
    if item.sampled then return false end
    if item.table.kind ~= "broadcast" then waiting[#waiting + 1] = item end
  end
  for _, anchor in ipairs(settled) do
    query.statement:spend(VISIT_STEPS * #waiting)
    for i = #waiting, 1, -1 do
      local follows = colocated_joins.follows(waiting[i].implied, waiting[i], anchor)
      if follows then settled[#settled + 1] = table.remove(waiting, i) end
    end
  end
  return not waiting[1]
end

colocation.is_whole = is_whole

local function are_whole(sublinks, anchors)
  return all(sublinks or {}, function(sublink) return is_whole(sublink.query, anchors) end)
end

local function are_colocated(known, a, b)
  if not a.members[1] or not b.members[1] then return true end
  local is_together = a.by_node and b.by_node and colocated_joins.same_node or colocated_joins.same_source
  for _, first in ipairs(a.members) do
    first.query.statement:spend(VISIT_STEPS * #b.members)
    if any(b.members, function(second) return is_together(known, first, second) end) then return true end
  end
  return false
end

local function combine(a, b, keeps_a, keeps_b)
  local both = { members = {}, non_nullable = {}, by_node = a.by_node or b.by_node }
  for i, side in ipairs({ a, b }) do
    for _, member in ipairs(side.members) do
      table.insert(both.members, member)
      both.non_nullable[member] = side.non_nullable[member] and (i == 1 and keeps_a or i == 2 and keeps_b) or nil
    end
  end
  return both
end

-- In `broadcast LEFT JOIN sharded`, every unit has each left row, and those without its match would add it with NULLs.
-- So a row of the preserved side must be in one unit only.
local function can_preserve(side, other)
  return not other.members[1] or (side.members[1] ~= nil and (side.by_node or not other.by_node))
end

local distribution_of_item

local function flatten(list, leaves, joins)
  for _, item in ipairs(list) do
    if item.join == "inner" then
      joins[#joins + 1] = item
      flatten({ item.left, item.right }, leaves, joins)
    else
      leaves[#leaves + 1] = item
    end
  end
  return leaves, joins
end

local function distribution_of_product(statement, list, known, beside)
  local leaves, joins = flatten(list, {}, {})
  local waiting, seen = {}, table.move(beside, 1, #beside, 1, {})
  for i, leaf in ipairs(leaves) do
    waiting[i] = distribution_of_item(statement, leaf, seen)
    if not waiting[i] then return nil end
    table.move(waiting[i].members, 1, #waiting[i].members, #seen + 1, seen)
  end
  local distribution, i = EVERYWHERE, 1
  while waiting[i] do
    if are_colocated(known, distribution, waiting[i]) then
      distribution, i = combine(distribution, table.remove(waiting, i), true, true), 1
    else
      i = i + 1
    end
  end
  if not all(joins, function(join) return are_whole(join.sublinks, distribution.members) end) then return nil end
  return not waiting[1] and distribution or nil
end

local function distribution_of_outer_join(statement, join, beside)
  local left = distribution_of_item(statement, join.left, beside)
  if not left then return nil end
  local seen = table.move(left.members, 1, #left.members, #beside + 1, table.move(beside, 1, #beside, 1, {}))
  local right = distribution_of_item(statement, join.right, seen)
  if not right or not are_colocated(join.matched, left, right) then return nil end
  if join.join ~= "right" and not can_preserve(left, right) then return nil end
  if join.join ~= "left" and not can_preserve(right, left) then return nil end
  local distribution = combine(left, right, join.join == "left", join.join == "right")
  return are_whole(join.sublinks, distribution.members) and distribution or nil
end

---@param statement moonshard.Statement
---@param query moonshard.Query
---@return moonshard.Distribution? distribution of its result, if each unit can run it whole
function colocation.of_body(statement, query)
  -- `SELECT array_agg(a) FROM (SELECT a FROM t ORDER BY a) s` shows the subquery's order, which units would not keep.
  local is_plain = query.kind == "select" and not query_properties.is_limited(query) and not query.node.sortClause
  local distribution = is_plain and colocation.distribution(statement, query)
  if not distribution or not distribution.members[1] then return nil end
  return colocation.is_local(statement, query, distribution) and distribution or nil
end

local function distribution_of_body(statement, item, beside)
  local body = item.body or item.cte.body
  if is_whole(body, body.correlated and beside or {}) then return EVERYWHERE end
  if item.cte and (item.cte.recursive or item.cte.readers[2]) then return nil end
  return colocation.of_body(statement, body)
end

---@param item moonshard.Item a table that is not broadcast
---@return moonshard.Distribution
function colocation.of_table(item)
  return { members = { item }, non_nullable = { [item] = true }, by_node = placement.of(item.table).by_node }
end

---@param statement moonshard.Statement
---@param item moonshard.Item
---@param beside moonshard.Item[] the members that LATERAL can see
---@return moonshard.Distribution?
function distribution_of_item(statement, item, beside)
  if item.materialized then return EVERYWHERE end
  if item.join == "inner" then return distribution_of_product(statement, { item }, item.matched, beside) end
  if item.join then return distribution_of_outer_join(statement, item, beside) end
  if not are_whole(item.sublinks, beside) then return nil end
  if item.kind == "function" then
    return not query_properties.any_own(item.node, tree.is_volatile) and EVERYWHERE or nil
  end
  if item.kind ~= "table" then return distribution_of_body(statement, item, beside) end
  if item.table.kind == "broadcast" then return not item.sampled and EVERYWHERE or nil end
  return colocation.of_table(item)
end

-- A recursive WITH query reads itself, which does not count.
local function is_read(cte)
  for _, reader in ipairs(cte.readers) do
    local query = reader.query
    while query and query ~= cte.body do
      query = query.parent
    end
    if not query then return true end
  end
  return false
end

local function find_distribution(statement, query)
  local distribution = distribution_of_product(statement, query.from, query.implied, {})
  if not distribution or not are_whole(query.sublinks, distribution.members) then return nil end
  if not all(query.ctes, function(cte) return is_read(cte) or is_whole(cte.body, {}) end) then return nil end
  return distribution
end

---How the rows that pass a query's FROM and WHERE are divided, if every unit can find its own.
---@param statement moonshard.Statement after `implied_predicates.find` and `query_properties.find`
---@param query moonshard.Query
---@return moonshard.Distribution?
function colocation.distribution(statement, query)
  -- Gathering asks again at each level of nested subqueries, and each answer visits all the levels below.
  if statement.not_colocated[query] then return nil end
  local distribution = find_distribution(statement, query)
  if not distribution then statement.not_colocated[query] = true end
  return distribution
end

---Notes that a subquery or table is fetched first and sent along as rows, so every unit has all of it.
---@param statement moonshard.Statement
---@param part moonshard.Query|moonshard.Item
function colocation.materialize(statement, part)
  part.materialized, statement.not_colocated = true, {}
end

local function includes(query, chosen, column)
  return any(chosen, function(candidate) return implied_predicates.equate(query.holding, candidate, column) end)
end

-- Whether rows that agree on the chosen columns lie in one unit.
local function decide_unit(query, distribution, chosen)
  local which = distribution.by_node and "node_key" or "source_key"
  for _, member in ipairs(distribution.members) do
    local key = distribution.non_nullable[member] and placement.of(member.table)[which]
    local covered = key
    for _, name in ipairs(key and key.columns or {}) do
      local column = columns.stored(member, name)
      covered = covered and column and columns.family(column) and includes(query, chosen, column)
    end
    if covered then return true end
  end
  return false
end

local function key_columns(statement, query, keys)
  local chosen = {}
  for _, key in ipairs(keys or {}) do
    local output = statement and query_properties.output_of(statement, query, key)
    chosen[#chosen + 1] = output and output.from and columns.base(output.from) or not output and columns.of(key) or nil
  end
  return chosen
end

local function partition_of(query, window)
  local name = window.name or window.refname
  for _, defined in ipairs(not window.partitionClause and query.node.windowClause or {}) do
    if defined.name == name then return defined.partitionClause end
  end
  return window.partitionClause
end

---@param statement moonshard.Statement
---@param query moonshard.Query
---@param distribution moonshard.Distribution
---@return boolean local no group draws on two units
function colocation.groups_are_local(statement, query, distribution)
  if not query.properties.grouped then return true end
  local keys = key_columns(statement, query, query.node.groupClause)
  return not query_properties.has_grouping_sets(query) and decide_unit(query, distribution, keys)
end

---@param query moonshard.Query
---@param distribution moonshard.Distribution
---@return boolean local no window draws on two units
function colocation.windows_are_local(query, distribution)
  return all(query.properties.windows, function(call)
    return decide_unit(query, distribution, key_columns(nil, query, partition_of(query, call.over)))
  end)
end

---Whether the whole query, ORDER BY and LIMIT aside, can run on each unit by itself.
---@param statement moonshard.Statement
---@param query moonshard.Query
---@param distribution moonshard.Distribution
---@return boolean
function colocation.is_local(statement, query, distribution)
  if not colocation.groups_are_local(statement, query, distribution) then return false end
  if not colocation.windows_are_local(query, distribution) then return false end
  if not query.node.distinctClause then return true end
  local chosen = key_columns(statement, query, query.node.distinctClause)
  for _, output in ipairs(query_properties.has_distinct_on(query) and {} or query.outputs) do
    chosen[#chosen + 1] = output.from and columns.base(output.from)
  end
  return decide_unit(query, distribution, chosen)
end

return colocation
