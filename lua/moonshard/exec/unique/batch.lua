-- Values of one unique key, and the units that look for them on the nodes.
local array = require "moonshard.sql.array"
local ask = require "moonshard.exec.ask"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local batches = {}

---The text of each of a key's columns.
---@class moonshard.UniqueValue
---@field [integer] string|lightuserdata
---@field node? moonshard.DataNode is known to hold the row, and so is not asked about it

---@class moonshard.KeyBatch
---@field key moonshard.UniqueKey
---@field rows moonshard.UniqueValue[]
---@field nodes moonshard.DataNode[] those that may hold the same values

---@class moonshard.Probe: moonshard.SourceSql
---@field batch moonshard.KeyBatch
---@field node moonshard.DataNode
---@field rows moonshard.UniqueValue[] by their position in its answer

-- By key, form of batch and node, since a cached plan is never written to.
local probe_sql = setmetatable({}, { __mode = "k" })

---@param key moonshard.UniqueKey
---@param rows moonshard.UniqueValue[]
---@return table params of any of the key's queries
---@return string values the FROM item that reads them
function batches.params(key, rows)
  if not rows[2] then return { unpack(rows[1], 1, #key.columns) }, key.value end
  local params = {}
  for j = 1, #key.columns do
    local texts = {}
    for i, row in ipairs(rows) do texts[i] = row[j] end
    params[j] = array.parameter(texts)
  end
  return params, key.values
end

---@param batch moonshard.KeyBatch
---@return moonshard.Probe[] probes one for each node that must be asked
function batches.probes(batch)
  local key, probes, shared = batch.key, {}, nil
  probe_sql[key] = probe_sql[key] or { [key.value] = {}, [key.values] = {} }
  for _, node in ipairs(batch.nodes) do
    local rows = {}
    for _, row in ipairs(batch.rows) do
      if row.node ~= node then rows[#rows + 1] = row end
    end
    if rows[1] then
      local is_whole, values = #rows == #batch.rows, rows[2] and key.values or key.value
      local sql = probe_sql[key][values][node] or unique_keys.probe(key, node, values)
      probe_sql[key][values][node] = sql
      local params = is_whole and shared or batches.params(key, rows)
      shared = is_whole and params or shared
      probes[#probes + 1] = { source = node.source, sql = sql, params = params, is_stable = not rows[2],
        batch = batch, node = node, rows = rows }
    end
  end
  return probes
end

---Has a server compare a batch's values with one another, as the key's index would.
---@param dispatcher moonshard.Dispatcher
---@param batch moonshard.KeyBatch
---@param source string
---@return string[][] pairs the position of a row, and that of the first row with the same value
function batches.repeats(dispatcher, batch, source)
  return ask.rows(dispatcher, source, unique_keys.repeats(batch.key), (batches.params(batch.key, batch.rows)))
end

---@param found string[] a row of a probe's answer
---@return boolean marked a transaction has deleted, changed or locked the stored row, and may still be running
function batches.is_marked(found)
  return found[3] ~= "0"
end

local HIDES_ROWS = "SELECT pg_catalog.row_security_active($1::pg_catalog.text)"
local PER_NODE = "add the sharding columns to the key, or give the table `uniqueKeys: PER_NODE` in the rules"

---Refuses a session that could not see all the values, or not read them back exactly.
---@param dispatcher moonshard.Dispatcher
---@param key moonshard.UniqueKey
---@param node moonshard.DataNode any of the table's
function batches.check_session(dispatcher, key, node)
  for _, name in ipairs(tonumber(dispatcher.settings.value_of.extra_float_digits or 1) < 1 and key.columns or {}) do
    if key.relation.column_named[name].type:find "^_?float[48]$" then
      errors.refuse('the unique key "%s" cannot be checked across nodes while extra_float_digits is below 1', key.name)
    end
  end
  if not key.relation.row_security then return end
  local name = quote.qualified(key.relation.schema, node.table)
  if ask.value(dispatcher, node.source, HIDES_ROWS, { name }) == "t" then
    errors.refuse('row security hides rows of %s from this role, so the unique key "%s" cannot be checked across '
      .. "nodes: %s", key.table.name, key.name, PER_NODE)
  end
end

return batches
