-- Lets the check of a unique key ask only the nodes that a lookup index names.
--
-- Writers of a value first lock it on its home. The last holder of that lock has then committed its entry, so the
-- entries name every node that has the value or is about to. The usual check follows, on those nodes alone.
local analysis = require "moonshard.plan.analysis.lookup_indexes"
local canonical = require "moonshard.key.canonical"
local entries = require "moonshard.exec.lookup_index.entries"
local order = require "moonshard.txn.order"
local triggers = require "moonshard.exec.lookup_index.triggers"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local unique = {}

---@param batch moonshard.KeyBatch
---@return moonshard.StoredIndex? index one that has an entry for each of the batch's values
---@return moonshard.Key[]? keys those values, by row
local function index_of(batch)
  local key, keys = batch.key, {}
  -- A child row moves with its parent and takes no lock on its values, so it could leave the node that was named.
  if key.table.parent_link then return nil end
  local name = not key.columns[2] and unique_keys.has_part(key.index, key.columns[1]) and key.columns[1]
  for _, rule in ipairs(key.table.lookup_indexes or {}) do
    if rule.column == name and analysis.can_index(key.relation.column_named[name]) then
      local index = triggers.stored_index(rule, key.relation)
      for i, row in ipairs(batch.rows) do
        local text = row[1]
        -- NULL has no entry, but under NULLS NOT DISTINCT it is a value.
        if type(text) ~= "string" and key.index.nulls_equal then return nil end
        keys[i] = type(text) == "string" and canonical.reader(index.type).text(text) or false
        if type(text) == "string" and not keys[i] then return nil end
      end
      return index, keys
    end
  end
end

local function indexed_nodes(dispatcher, index, keys)
  -- A unique key counts the rows that are newer than the snapshot too, and their entries would not show.
  if not dispatcher.transaction or dispatcher.transaction:keeps_snapshot() then return nil end
  if dispatcher.options.lookup_upkeep then dispatcher.options.lookup_upkeep:flush() end
  local values = {}
  for _, key in ipairs(keys) do values[#values + 1] = key or nil end
  return entries.nodes_of(dispatcher, index, values)
end

---@param dispatcher moonshard.Dispatcher in a transaction
---@param batch moonshard.KeyBatch
---@param lock? fun(source: string, rows: moonshard.UniqueValue[]) without it, a concurrent writer's rows may be missed
---@return moonshard.DataNode[]? nodes those that may have the batch's values; nil if no index tells
function unique.nodes(dispatcher, batch, lock)
  local index, keys = index_of(batch)
  if not (index and keys) then return nil end
  local homes, share_on = {}, {}
  for i, key in ipairs(lock and keys or {}) do
    local source = key and select(2, entries.place(index.rule, key))
    if source and not share_on[source] then
      share_on[source] = { source = source, rows = {} }
      homes[#homes + 1] = share_on[source]
    end
    if source then table.insert(share_on[source].rows, batch.rows[i]) end
  end
  for _, share in ipairs(order.sort(dispatcher.pools, homes)) do assert(lock)(share.source, share.rows) end
  return indexed_nodes(dispatcher, index, keys)
end

return unique
