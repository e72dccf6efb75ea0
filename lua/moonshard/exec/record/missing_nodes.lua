-- Looks for signs that a data source or node was dropped from the rules of a table that has no record yet. A sample
-- cannot show that: under `ds_${id % 3}`, the rows of ds_0 and ds_1 all fit, and those of ds_2 read as missing.
local canonical = require "moonshard.key.canonical"
local collections = require "moonshard.util.collections"
local description = require "moonshard.exec.record.description"
local store = require "moonshard.exec.record.store"
local stored_rows = require "moonshard.exec.record.stored_rows"
local trial_keys = require "moonshard.exec.record.trial_keys"

local missing_nodes = {}

local IS_COUNTED = { MOD = true, HASH_MOD = true, PG_HASH = true, JUMP_HASH = true }
local TRIALS, NAMES_PER_TARGET = 500, 4

-- Finds a name that the expression gives and the rule does not list, such as t_3 under `t_${id % 4}`. One such as
-- `t_${year}` gives endless names, which nobody lists in full, so it is passed over.
local function unlisted_name(by, record)
  local column, seen, count, unlisted, has_listed = by.columns[1], {}, 0, nil, false
  local key_type = record.keys[column]
  for _, texts in ipairs(key_type and trial_keys.make({ record }, TRIALS) or {}) do
    local key = canonical.reader(key_type).text(texts[column])
    local ok, name = pcall(by.algorithm.exact, key, key_type)
    -- In Groovy -7 % 4 is -3, and a table named t_-3 is not to be expected.
    if key ~= nil and ok and type(name) == "string" and not seen[name] and not name:find "%-%d" then
      seen[name], count = true, count + 1
      if collections.index_of(by.rule.targets, name) then has_listed = true else unlisted = name end
    end
  end
  return has_listed and count <= NAMES_PER_TARGET * #by.targets and unlisted or nil
end

local function gap_in(by, record)
  local count = IS_COUNTED[by.algorithm_type] and tonumber(by.props["sharding-count"])
  if count and count > #by.targets then
    return ("%s divides its keys among %d targets, and the rules list %d"):format(by.algorithm_type, count, #by.targets)
  end
  local name = by.algorithm_type == "INLINE" and by.kind == "standard" and unlisted_name(by, record)
  return name and ('its expression sends keys to "%s", which is not among its nodes'):format(name) or nil
end

local function lost_source(comparison, state)
  local rules = comparison.rules
  for _, stored in ipairs(comparison.on_source(state.source, store.records, state.database)) do
    local members = #stored.record.members
    if stored.standing[1] and members > #rules.sources and rules:table(stored.schema, stored.name).kind ~= "single" then
      return ('table "%s" is on %d data sources, and these rules have %d'):format(stored.name, members, #rules.sources)
    end
  end
end

local function has_rows(comparison)
  for _, state in ipairs(comparison.states) do
    for name in pairs(state.relations) do
      if not comparison.on_source(state.source, stored_rows.is_empty, state, name) then return true end
    end
  end
  return false
end

---@param comparison moonshard.Comparison after `compare.describe`
---@return string? mismatch
function missing_nodes.find(comparison)
  if collections.any(comparison.states, function(state) return state.record end) then return nil end
  local first = comparison.states[1]
  local found = lost_source(comparison, first)
  for _, level in ipairs(description.LEVELS) do
    local by = comparison.logical[level]
    found = found or by and gap_in(by, assert(comparison.current)[first])
  end
  -- An empty table is a new one, which is recorded as the rules describe it.
  return found and has_rows(comparison) and found or nil
end

return missing_nodes
