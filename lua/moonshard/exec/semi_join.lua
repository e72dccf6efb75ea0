-- Chooses, on each call, the order in which the tables of a gather are fetched, and filters each by the keys of those
-- before it. The table that is expected to give the fewest rows goes next, given the keys that are known by then.
-- plan/distributed/rules/semi_join.lua has found which table may filter which.
local any = require("moonshard.util.collections").any
local array = require "moonshard.sql.array"
local estimates = require "moonshard.exec.estimates"
local index_of = require("moonshard.util.collections").index_of
local key_sets = require "moonshard.exec.key_sets"

local semi_join = {}

---What one call has decided, by Spool.
---@class moonshard.SemiJoinState
---@field chosen table<moonshard.SpoolOperator, true> it has had its turn
---@field applied table<moonshard.SpoolOperator, moonshard.KeySource[]> the keys that filter it

-- A fetch of so few rows goes first, and the others are not estimated.
local FEW_ROWS = 20
-- So many keys are always worth sending. Up to here they go as `= ANY`, which a server estimates key by key.
local FEW_KEYS = 1000
-- With `a = ANY (...) AND b = ANY (...)` an index on (a, b) would be searched for every pairing, so a server uses only
-- its first column. More keys of several columns than this go only as a list of rows, which it looks up one by one.
local FEW_COMPOSITE_KEYS = 50
-- A whole table's keys seldom rule out much, as foreign keys point to them. It waits, and its keys are sent only to a
-- table that is far larger.
local WHOLE_TABLE_PENALTY, WHOLE_TABLE_RATIO = 4, 100
local NONE = {}

local function is_selective(state, spool)
  return spool.is_filtered or state.applied[spool] ~= nil
end

-- Keys that choose no node go whole to every unit and into every estimate, so their text is written once.
local literals = setmetatable({}, { __mode = "k" })

local function literal_of(texts)
  literals[texts] = literals[texts] or array.format(texts)
  return literals[texts]
end

local function add_test(pieces, source, set, place)
  local columns = key_sets.at(set, source, place)
  local function add(before, j)
    pieces[#pieces + 1] = before
    pieces[#pieces + 1] = { value = literal_of(columns[j]) }
    pieces[#pieces + 1] = "::pg_catalog." .. set.types[j] .. "[])"
  end
  local is_short = #columns[1] <= (columns[2] and FEW_COMPOSITE_KEYS or FEW_KEYS)
  for j, name in ipairs(is_short and source.names or NONE) do
    add((j > 1 and " AND " or "") .. name .. " = ANY (", j)
  end
  if is_short and not columns[2] then return end
  pieces[#pieces + 1] = (is_short and " AND (" or "(") .. table.concat(source.names, ", ") .. ") IN (SELECT "
  for j in ipairs(columns) do add((j > 1 and ", " or "") .. "pg_catalog.unnest(", j) end
  pieces[#pieces + 1] = ")"
end

local function writer(call, filter, applied)
  return function(place)
    local pieces = {}
    for i, source in ipairs(applied) do
      pieces[#pieces + 1] = i == 1 and filter.keyword or " AND "
      add_test(pieces, source, key_sets.of(call, source), place)
    end
    return pieces
  end
end

local function is_worth_sending(call, walker, state, spool, source)
  local set = key_sets.of(call, source)
  if not set or set.count <= FEW_KEYS then return set ~= nil end
  local ratio = (is_selective(state, source.spool) or call.state[source.spool].is_subset) and 1 or WHOLE_TABLE_RATIO
  return set.count * ratio <= estimates.rows(call, spool, walker)
end

-- Adds the keys that have arrived since the last time.
local function update_filter(call, walker, state, spool)
  local filter = spool.key_filter
  for _, source in ipairs(filter and filter.sources or NONE) do
    local applied = state.applied[spool] or {}
    if not index_of(applied, source) and is_worth_sending(call, walker, state, spool, source) then
      applied[#applied + 1] = source
      state.applied[spool], call.state[filter.hole] = applied, writer(call, filter, applied)
      estimates.forget(call, spool)
    end
  end
end

-- A Spool, and those yet to run whose keys could reach it.
local function add_pending(state, spool, pending)
  if pending[spool] or state.chosen[spool] then return pending end
  pending[spool], pending[#pending + 1] = true, spool
  for _, source in ipairs(spool.key_filter and spool.key_filter.sources or NONE) do
    add_pending(state, source.spool, pending)
  end
  return pending
end

local function candidates_for(call, walker, state, wanted)
  local selective, whole = {}, {}
  for _, spool in ipairs(add_pending(state, wanted, {})) do
    update_filter(call, walker, state, spool)
    if not spool.key_limit then
      table.insert(is_selective(state, spool) and selective or whole, spool)
    elseif is_selective(state, spool) and not call.hint then
      table.insert(selective, 1, spool)
    end
  end
  return table.move(whole, 1, #whole, #selective + 1, selective)
end

local function choose(call, walker, state, candidates)
  if not candidates[2] then return candidates[1] end
  local best, least = nil, math.huge
  for _, spool in ipairs(candidates) do
    local rows = estimates.rows(call, spool, walker) * (is_selective(state, spool) and 1 or WHOLE_TABLE_PENALTY)
    if rows < least then best, least = spool, rows end
    if least <= FEW_ROWS then break end
  end
  return best
end

-- Rows that are read only for their keys are no part of what the statement gathers, so its limits leave them out.
local function run(call, walker, spool, demand)
  local spent = call.spent
  if spool.key_limit then call.spent = {} end
  walker.run(call, spool, not spool.key_limit and demand or nil)
  call.spent = spent
end

---Call before a Spool runs. Runs those that should go before it, and fills its hole with their keys.
---@param call moonshard.Execution
---@param wanted moonshard.SpoolOperator
---@param walker moonshard.Walker
---@param demand moonshard.Demand
function semi_join.prepare(call, wanted, walker, demand)
  ---@type moonshard.SemiJoinState
  local state = call.state[semi_join] or { chosen = {}, applied = {} }
  call.state[semi_join] = state
  while not state.chosen[wanted] do
    local spool = assert(choose(call, walker, state, candidates_for(call, walker, state, wanted)))
    state.chosen[spool] = true
    if spool ~= wanted then run(call, walker, spool, demand) end
  end
end

---The Spools of a Finish that have yet to run, and that one Spool's keys could filter, directly or along a chain.
---@param call moonshard.Execution
---@param finish moonshard.FinishOperator
---@param origin moonshard.SpoolOperator which has run
---@return table spools a list and a set
function semi_join.dependents(call, finish, origin)
  local pending, found = {}, {}
  for _, input in ipairs(finish.inputs) do add_pending(call.state[semi_join], input, pending) end
  local function gives_keys(source) return source.spool == origin or found[source.spool] end
  repeat
    local count = #found
    for _, spool in ipairs(pending) do
      if not found[spool] and spool.key_filter and any(spool.key_filter.sources, gives_keys) then
        found[spool], found[#found + 1] = true, spool
      end
    end
  until #found == count
  return found
end

---Drops the rows of Spools, so that they are fetched again with the keys that are known then.
---@param call moonshard.Execution
---@param spools moonshard.SpoolOperator[] from `dependents`
function semi_join.reset(call, spools)
  local state = call.state[semi_join]
  for _, spool in ipairs(spools) do
    state.chosen[spool], state.applied[spool], call.state[spool], call.state[spool.key_filter.hole] = nil, nil, nil, nil
    estimates.forget(call, spool)
  end
end

---@param spool moonshard.SpoolOperator
---@return string text for EXPLAIN, to follow the Spool's name
function semi_join.describe(spool)
  local labels = {}
  for i, source in ipairs(spool.key_filter and spool.key_filter.sources or NONE) do labels[i] = source.spool.label end
  return labels[1] and " (semi-join with " .. table.concat(labels, "; ") .. ")" or ""
end

return semi_join
