-- The one order in which all hosts take locks: data sources by their stored id, and a source's tables by name.
-- Two statements that both follow it cannot each hold what the other waits for. The names in the rules file would not
-- do, since another host may call the same database something else.
local order = {}

---Sources sort by this text. It costs no round trip: the id was read when a table on the source was first planned for.
---@param pools moonshard.Pools
---@param source string
---@return string key
function order.key(pools, source)
  local database = pools.records and pools.records.primaries[source]
  -- A database has no id until a table is recorded there, and a clone has the id of its original.
  return database and ("%s %s %s"):format(database.id or "", database.lineage, source) or "~" .. source
end

---Sorts in place, by source and then by physical table. Items that tie keep their order.
---@generic T
---@param pools moonshard.Pools
---@param items T[] each has a `source`, as legs, branches, units and nodes do
---@param table_of? fun(item: T): string? the physical table that an item locks
---@return T[] items
function order.sort(pools, items, table_of)
  if not items[2] then return items end
  local key_on, key_of, position = {}, {}, {}
  for i, item in ipairs(items) do
    local source = item.source
    key_on[source] = key_on[source] or order.key(pools, source)
    key_of[item], position[item] = table_of and key_on[source] .. "\0" .. (table_of(item) or "") or key_on[source], i
  end
  table.sort(items, function(a, b)
    if key_of[a] ~= key_of[b] then return key_of[a] < key_of[b] end
    return position[a] < position[b]
  end)
  return items
end

return order
