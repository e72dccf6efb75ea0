-- Finds the rows that must move with others: those of child tables, and those that refer to them by a foreign key.
local all = require("moonshard.util.collections").all
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local placement = require "moonshard.topology.placement"
local quote = require "moonshard.sql.quote"
local stored_tables = require "moonshard.exec.moves.stored_tables"

local followers = {}

local REFERS = "(%s) IN (SELECT %s FROM %s AS p WHERE p.ctid = ANY ($1::pg_catalog.tid[]))"
local OTHER_PARENT = "EXISTS (SELECT FROM %s AS p WHERE p.%s = t.%s%s)"

local function refers(batch, columns, referenced)
  return REFERS:format(stored_tables.column_list("t", columns), stored_tables.column_list("p", referenced),
    batch.origin.sql)
end

-- A parent key need not be unique, and a child cannot lie beside two parents on different sources.
local function has_other_parent(batch, link)
  local tests = {}
  for i, node in ipairs(batch.table.nodes_on[batch.from.source]) do
    tests[i] = OTHER_PARENT:format(quote.qualified(batch.schema, node.table), quote.name(link.parent_key),
      quote.name(link.join_key), node == batch.from and " AND p.ctid <> ALL ($1::pg_catalog.tid[])" or "")
  end
  return table.concat(tests, " OR ")
end

---@param batch moonshard.MoveBatch
---@return moonshard.MoveBatch
local function children(batch, link)
  local child = link.child
  return { table = child, schema = child.schema or not batch.table.schema and batch.schema or nil, parent = batch,
    from = child.nodes_on[batch.from.source][1], to = batch.to and child.nodes_on[batch.to.source][1],
    condition = refers(batch, { link.join_key }, { link.parent_key }), must_stay = has_other_parent(batch, link) }
end

-- Whether the foreign key gives a row all the values that place it, so that it belongs beside the row it refers to.
local function decides_place(logical, parent, key)
  if logical.parent_link and logical.parent_link.looked_up then return false end
  local own, theirs = placement.of(logical).columns, placement.of(parent).columns
  local function is_inherited(name) return index_of(theirs, key.referenced[index_of(key.columns, name)]) end
  return own[1] ~= nil and all(own, is_inherited)
end

local function beside(logical, batch)
  local there = logical.nodes_on[batch.to.source]
  if not (there and there[2]) then return there and there[1] end
  local position = index_of(batch.table.nodes_on[batch.to.source], batch.to)
  return logical.binding == batch.table.binding and there[position] or nil
end

---@param batch moonshard.MoveBatch
---@param key moonshard.IncomingKey
---@return moonshard.MoveBatch
local function referrers(rules, batch, key)
  local source = batch.from.source
  local found = { schema = key.schema, parent = batch, condition = refers(batch, key.columns, key.referenced),
    refers = true, from = { source = source, table = key.table, index = 0 } }
  for _, logical in ipairs(rules.spellings) do
    local node = (logical.schema or key.schema) == key.schema and (logical.node_at[source] or {})[key.table]
    if node then
      found.table, found.from = logical, node
      found.to = batch.to and decides_place(logical, batch.table, key) and beside(logical, batch) or nil
    end
  end
  return found
end

---@param session moonshard.Session
---@param batch moonshard.MoveBatch with its rows locked, so that they can get no new children. If it has
---no destination yet, its followers get none.
---@return moonshard.MoveBatch[] batches without their rows. Children come first.
function followers.of(session, batch)
  local found = {}
  local may_leave_source = not batch.to or batch.from.source ~= batch.to.source
  for _, link in ipairs(may_leave_source and batch.table.child_links or {}) do
    if session.dispatcher.transaction:keeps_snapshot() then
      errors.refuse("moving a row of %s could leave behind rows of %s that are newer than this transaction's snapshot: "
        .. "use READ COMMITTED", batch.table.name, link.child.name)
    end
    found[#found + 1] = children(batch, link)
  end
  for _, key in ipairs(batch.origin.incoming) do found[#found + 1] = referrers(session.generation.rules, batch, key) end
  return found
end

return followers
