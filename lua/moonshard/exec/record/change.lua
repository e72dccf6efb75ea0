-- Tells what a change from a table's recorded rule to its current one means for the rows of one data source.
local description = require "moonshard.exec.record.description"
local trial_keys = require "moonshard.exec.record.trial_keys"

local change = {}

local LEAST_TRIALS, TRIALS_PER_TARGET, MOST_TRIALS, RECORDED_TRIALS = 2000, 20, 100000, 200

-- Users edit these algorithms' props as they grow, for example to add a range. That affects only some keys.
local IS_EDITED = { LIST = true, BOUNDARY_RANGE = true, VOLUME_RANGE = true, AUTO_INTERVAL = true, INTERVAL = true }

---@class moonshard.RuleChange
---@field mismatch? string why the new rule cannot be right, whatever the rows are
---@field suspects string[] physical tables whose rows must all be checked, since some of their keys get another place
---@field moves_keys? boolean a key has one place under the old rule and another under the new
---@field gains? boolean keys that were on another data source now belong on this one

local function run_trials(outcome, records, count)
  local trials = {}
  for _, keys in ipairs(trial_keys.make(records, count)) do
    local place = outcome(keys)
    trials[#trials + 1] = place and { keys = keys, outcome = place }
  end
  return trials
end

---Adds to a record what a user's plugin does with some keys. Its code may change while its name does not.
---@param logical moonshard.Table
---@param record moonshard.PlacementRecord
function change.add_trials(logical, record)
  record.trials = run_trials(description.outcomes(logical, record), { record }, RECORDED_TRIALS)
end

local function old_trials(name, old, new)
  if description.has_plugin(old) then return old.trials end
  local targets = #(old.table or old.database).targets
  local count = math.min(math.max(targets * TRIALS_PER_TARGET, LEAST_TRIALS), MOST_TRIALS)
  return run_trials(description.outcomes(description.strategies(old, name), old), { old, new }, count)
end

local function has_same_columns(old, new)
  for _, pair in ipairs { { old.keys, new.keys }, { new.keys, old.keys } } do
    for column in pairs(pair[1]) do
      if not pair[2][column] then return false end
    end
  end
  return true
end

local function is_edit(old, new)
  local edited = false
  for _, level in ipairs(description.LEVELS) do
    local before, after = old[level] or {}, new[level] or {}
    if before.algorithm ~= after.algorithm or before.kind == "hint" then return false end
    if IS_EDITED[before.algorithm] or before.algorithm and not before.props then
      edited = true
    elseif not description.is_same(before, after) then
      return false
    end
  end
  return edited
end

-- The rule is the same, and ALTER TABLE has made a key a bigint. All hosts follow the column's type, so none places
-- rows the old way any longer, and only the stored rows need a check.
local function is_widening(old, new)
  for column, type_name in pairs(old.keys) do
    local is_wider = new.keys[column] == "int8" and (type_name == "int2" or type_name == "int4")
    if not (is_wider or new.keys[column] == type_name) then return false end
  end
  return true
end

local function is_rewritten(before, after)
  if not (before and before.props) then return false end
  if not after or before.algorithm ~= after.algorithm then return true end
  return not (IS_EDITED[before.algorithm] or description.is_same(before.props, after.props))
end

local function compare_trials(logical, old, new)
  local outcome, found, is_tried, loses = description.outcomes(logical, new), { suspects = {} }, {}, {}
  local moves_keys = false
  for _, trial in ipairs(old_trials(logical.name, old, new)) do
    local before, after = trial.outcome, outcome(trial.keys)
    is_tried[before] = true
    if before == description.ELSEWHERE then
      found.gains = found.gains or after and after ~= before
    elseif after ~= before then
      -- A key that is left with no place, as -1 is when MOD becomes `id % 2`, matters only if a row has it.
      loses[before], moves_keys = true, moves_keys or after ~= nil or logical.hinted == true
    end
  end
  local is_source_tried = is_tried[description.ANY_NODE]
  for _, name in ipairs(old.nodes) do is_source_tried = is_source_tried or is_tried[name] end
  for _, name in ipairs(old.nodes) do
    -- Under "t_${country}", perhaps no trial key has reached t_de. If the expression has changed, check its rows.
    local is_unknown = not is_source_tried and is_rewritten(old.database, new.database)
      or not is_tried[name] and is_rewritten(old.table, new.table)
    if loses[name] or loses[description.ANY_NODE] or is_unknown and not logical.hinted then
      table.insert(found.suspects, name)
    end
  end
  return found, found.gains or moves_keys
end

---@param logical moonshard.Table
---@param old moonshard.PlacementRecord
---@param new moonshard.PlacementRecord
---@return moonshard.RuleChange? change nil if the rule is the same
function change.between(logical, old, new)
  local was, is = description.text(old), description.text(new)
  local other_rule = was == is and ("its rows were placed by other settings or nodes (it is %s)"):format(is)
    or ("it was %s, and these rules make it %s"):format(was, is)
  if old.kind ~= new.kind or not description.is_same(old.parent, new.parent) then
    return { mismatch = other_rule, suspects = {} }
  end
  if old.parent or old.kind == "broadcast" then return nil end
  if not has_same_columns(old, new) then return { mismatch = other_rule, suspects = {} } end
  local swapped = old.source ~= new.source and logical.nodes_on[old.source]
    and ('the database of "%s" holds the rows of "%s": are their URLs swapped?'):format(new.source, old.source)
  if not (old.database or old.table) then return swapped and { mismatch = swapped, suspects = {} } or nil end
  local is_same = old.source == new.source and not description.has_plugin(old)
  for _, field in ipairs { "database", "table", "nodes" } do
    is_same = is_same and description.is_same(old[field], new[field])
  end
  if is_same and description.is_same(old.keys, new.keys) then return nil end
  local found, moves_keys = compare_trials(logical, old, new)
  if is_same and is_widening(old, new) then return found end
  found.moves_keys = moves_keys
  -- This is a mismatch even if the table is empty, since a host with the old rules may be about to write to it.
  if moves_keys then found.mismatch = swapped or not is_edit(old, new) and other_rule or nil end
  return found
end

return change
