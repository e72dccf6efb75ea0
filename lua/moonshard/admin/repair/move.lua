-- Moves rows to their nodes, together with the rows that cannot stay behind: their children, and those that refer to
-- them by a foreign key. Deleting an order by itself could cascade to its items.
local Placer = require "moonshard.admin.verify.placer"
local Transaction = require "moonshard.admin.repair.transaction"
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local quote = require "moonshard.sql.quote"
local scan = require "moonshard.admin.verify.scan"

local map = collections.map

---Rows that go from one node to another. Their table is locked, so a ctid keeps naming its row.
---@class moonshard.MovedRows
---@field table moonshard.Table
---@field from moonshard.DataNode
---@field to moonshard.DataNode
---@field ctids string[]
---@field names string[] of the columns that can be written
---@field values any[][] by column, then by row

---@class moonshard.RowMove
---@field transaction moonshard.RepairTransaction
---@field groups moonshard.MovedRows[]
---@field taken table<moonshard.DataNode, string[]> the ctids of all those rows

local FOREIGN_KEY_VIOLATION = "23503"

local REFERRERS = [[
SELECT n.nspname, c.relname, pg_catalog.pg_table_is_visible(c.oid), (
  SELECT pg_catalog.string_agg(pg_catalog.format('t.%I = p.%I', own.attname, other.attname), ' AND ')
  FROM ROWS FROM (pg_catalog.unnest(k.conkey), pg_catalog.unnest(k.confkey)) AS pair (own, other)
  JOIN pg_catalog.pg_attribute own ON own.attrelid = k.conrelid AND own.attnum = pair.own
  JOIN pg_catalog.pg_attribute other ON other.attrelid = k.confrelid AND other.attnum = pair.other)
FROM pg_catalog.pg_constraint k JOIN pg_catalog.pg_class c ON c.oid = k.conrelid
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE k.contype = 'f' AND k.confrelid = pg_catalog.to_regclass($1) ORDER BY k.oid]]

local function among(alias, ctids)
  return ("%s.ctid = ANY (%s::pg_catalog.tid[])")
    :format(alias, quote.string("{" .. table.concat(map(ctids, function(id) return '"' .. id .. '"' end), ",") .. "}"))
end

local function refers_to(group, join)
  return ("EXISTS (SELECT FROM %s p WHERE %s AND %s)")
    :format(Transaction.name(group.table, group.from), among("p", group.ctids), join)
end

-- The test that a child row has a parent on the source which is staying there.
local function has_parent(move, link, source)
  local tests = map(link.parent.nodes_on[source] or {}, function(node)
    if not move.transaction:exists(link.parent, node) then return "false" end
    local name = Transaction.name(link.parent, node)
    return ("EXISTS (SELECT FROM %s p WHERE p.%s = t.%s AND NOT %s)")
      :format(name, quote.name(link.parent_key), quote.name(link.join_key), among("p", move.taken[node] or {}))
  end)
  return "(" .. (tests[1] and table.concat(tests, " OR ") or "false") .. ")"
end

local take

local function take_children(move, group)
  for _, child in ipairs(group.from.source ~= group.to.source and move.transaction.rules.spellings or {}) do
    local link = child.parent_link
    if link and link.parent ~= group.table then link = link.other_spelling end
    if link and link.parent == group.table and move.transaction:find(child) then
      local join = ("p.%s = t.%s"):format(quote.name(link.parent_key), quote.name(link.join_key))
      local where = refers_to(group, join) .. " AND NOT " .. has_parent(move, link, group.from.source)
      take(move, child, child.nodes_on[group.from.source][1], where, nil, child.nodes_on[group.to.source][1])
    end
  end
end

local function owner_of(transaction, source, schema, name, is_visible)
  for _, logical in ipairs(physical.owners_on(transaction.rules, source, name)) do
    if (logical.schema == schema or is_visible and not logical.schema) and transaction:find(logical) then
      return logical
    end
  end
end

local function take_referrers(move, group)
  local transaction, source = move.transaction, group.from.source
  for _, row in ipairs(transaction:read(source, REFERRERS, { Transaction.name(group.table, group.from) }).rows) do
    local logical, where = owner_of(transaction, source, row[1], row[2], row[3] == "t"), refers_to(group, row[4])
    local node = logical and logical.node_at[source][row[2]]
    if node then take(move, logical, node, where) end
    local sql = ("SELECT FROM %s t WHERE %s AND NOT %s LIMIT 1")
      :format(quote.qualified(row[1], row[2]), where, among("t", move.taken[node] or {}))
    if transaction:read(source, sql).rows[1] then
      error(errors.new(FOREIGN_KEY_VIOLATION, ("a row that stays in %s.%s refers to it"):format(source, row[2])), 0)
    end
  end
end

local function add_values(group, names, values)
  group.names = names
  for i, value in ipairs(values) do
    group.values[i] = group.values[i] or {}
    table.insert(group.values[i], value)
  end
end

---Adds to the move those rows of a node that meet a condition on `t`, and belong elsewhere.
---@param move moonshard.RowMove
---@param logical moonshard.Table
---@param node moonshard.DataNode
---@param where string
---@param params? table
---@param with_parent? moonshard.DataNode where child rows go that have no key of their own
function take(move, logical, node, where, params, with_parent)
  local relation = move.transaction:lock(logical)
  local placer, taken, group_to, groups = Placer.new(logical, relation), move.taken[node] or {}, {}, {}
  local cells = map(placer.columns, function(name) return ("t.%s::text, "):format(quote.name(name)) end)
  local found = move.transaction:read(node.source, ("SELECT %st.ctid, t.* FROM %s t WHERE %s AND NOT %s")
    :format(table.concat(cells), Transaction.name(logical, node), where, among("t", taken)), params)
  move.taken[node] = taken
  for _, row in ipairs(found.rows) do
    local to = cells[1] and select(2, placer:fault(row, node)) or not cells[1] and with_parent
    if to then
      if not group_to[to] then
        group_to[to] = { table = logical, from = node, to = to, ctids = {}, names = {}, values = {} }
        groups[#groups + 1], move.groups[#move.groups + 1] = group_to[to], group_to[to]
      end
      table.insert(taken, row[#cells + 1])
      table.insert(group_to[to].ctids, row[#cells + 1])
      add_values(group_to[to], Transaction.stored_values(relation, found.columns, row, #cells + 2))
    end
  end
  for _, group in ipairs(groups) do
    take_children(move, group)
    take_referrers(move, group)
  end
end

-- Compares by the columns' own types, so that the primary key's index serves.
local function take_misplaced(move, remedies)
  local first, params, names, values = remedies[1], {}, {}, {}
  local relation = move.transaction:lock(first.table)
  for i, name in ipairs(first.columns) do
    params[i] = map(remedies, function(remedy) return remedy.values[i] end)
    names[i] = "t." .. quote.name(name)
    values[i] = ("pg_catalog.unnest($%d::pg_catalog.text[])::%s"):format(i, relation.column_named[name].type_sql)
  end
  local where = ("(%s) IN (SELECT %s)"):format(table.concat(names, ", "), table.concat(values, ", "))
  take(move, first.table, first.from, where, params)
end

-- The parents are looked for again, since an earlier repair may have brought them to their children.
local function take_parted(move, remedies)
  local first, transaction = remedies[1], move.transaction
  local link, keys = first.parent_link, {}
  local parent_key = scan.key_text(transaction:lock(link.parent), { link.parent_key })
  local join_key = scan.key_text(transaction:lock(first.table), { link.join_key })
  local wanted = map(remedies, function(remedy) return remedy.key end)
  for _, node in ipairs(link.parent.nodes_on[first.to.source]) do
    local sql = ("SELECT DISTINCT %s FROM %s WHERE %s = ANY ($1::pg_catalog.text[])")
      :format(parent_key, Transaction.name(link.parent, node), parent_key)
    local exists = transaction:exists(link.parent, node)
    for _, row in ipairs(exists and transaction:read(node.source, sql, { wanted }).rows or {}) do
      keys[#keys + 1] = row[1]
    end
  end
  if not keys[1] then return end
  local where = ("%s = ANY ($1::pg_catalog.text[]) AND NOT %s")
    :format(join_key, has_parent(move, link, first.from.source))
  take(move, first.table, first.from, where, { keys }, first.to)
end

---@return moonshard.RepairWrite
local function deletion(group)
  local sql = ("DELETE FROM %s t WHERE %s"):format(Transaction.name(group.table, group.from), among("t", group.ctids))
  return { table = group.table, node = group.from, parts = { sql }, params = {} }
end

-- INSERT INTO t (id, note) SELECT unnest($1::text[])::bigint, unnest($2::text[])::text
---@return moonshard.RepairWrite
local function insertion(transaction, group)
  local relation = transaction:lock(group.table)
  local parts = { ("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT pg_catalog.unnest(")
    :format(Transaction.name(group.table, group.to), table.concat(map(group.names, quote.name), ", ")) }
  for i, name in ipairs(group.names) do
    parts[i + 1] = "::pg_catalog.text[])::" .. relation.column_named[name].type_sql
      .. (group.names[i + 1] and ", pg_catalog.unnest(" or "")
  end
  return { table = group.table, node = group.to, parts = parts, params = group.values }
end

---A row whose key is taken on its own node fails with 23505, and so nothing is overwritten.
---@param transaction moonshard.RepairTransaction
---@param batches moonshard.Remedy[][] each of one table, and from one node
---@return integer rows
return function(transaction, batches)
  local move, count = { transaction = transaction, groups = {}, taken = {} }, 0
  for _, remedies in ipairs(batches) do
    if remedies[1].parent_link then take_parted(move, remedies) else take_misplaced(move, remedies) end
  end
  for _, group in ipairs(move.groups) do count = count + #group.ctids end
  transaction:write_together(map(move.groups, deletion), count)
  transaction:write_together(map(move.groups, function(group) return insertion(transaction, group) end), count)
  return count
end
