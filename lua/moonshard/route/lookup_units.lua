-- Builds the queries that look for a batch of keys in a table: one for each node that may hold any.
local array = require "moonshard.sql.array"
local keys = require "moonshard.route.keys"
local new_table = require "table.new"

local lookup_units = {}

local PLAIN = {}

---@class moonshard.LookupUnit: moonshard.Unit
---@field keys string[] what its array holds

---@param texts string[]
---@return table params
function lookup_units.params(texts)
  return { (array.format(texts)) }
end

-- The keys by physical name, or nil if the table of some key is not certain.
local function by_table(lookup, texts)
  local strategy, sorted = lookup.table.table, {}
  for _, text in ipairs(texts) do
    local key, type_name = keys.given(text, PLAIN, lookup.narrowing)
    if key == nil then return nil end
    local name = strategy.exact(key, type_name)
    if name then
      local list = sorted[name] or {}
      sorted[name], list[#list + 1] = list, text
    end
  end
  return sorted
end

---@param lookup moonshard.Lookup
---@param texts string[] keys, which may repeat
---@return moonshard.LookupUnit[]
function lookup_units.of(lookup, texts)
  local distinct, listed = new_table(#texts, 0), new_table(0, #texts)
  for _, text in ipairs(texts) do
    if not listed[text] then distinct[#distinct + 1], listed[text] = text, true end
  end
  local sorted = lookup.narrowing and by_table(lookup, distinct)
  local units, params_of = {}, {}
  for _, node in ipairs(lookup.table.nodes) do
    local wanted = not sorted and distinct or sorted and sorted[node.table]
    if wanted then
      local params = params_of[wanted] or lookup_units.params(wanted)
      params_of[wanted] = params
      units[#units + 1] = { source = node.source, sql = lookup.sql[node.table], params = params, keys = wanted }
    end
  end
  return units
end

return lookup_units
