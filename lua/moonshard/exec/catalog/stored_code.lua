-- Reads triggers, views, policies and function bodies for the planner, and notices when someone has changed them.
-- Each answer is trusted for a second on the source that gave it. After that, a plan that rests on it asks again.
-- This covers what the checks in a statement's own round trip (schema_check.lua) do not, such as a new CHECK
-- constraint, and code that differs between the sources.
local errors = require "moonshard.util.errors"
local filter = require("moonshard.util.collections").filter
local health = require "moonshard.pg.health"
local introspect = require "moonshard.exec.catalog.introspect"
local json = require "cjson"
local protection = require "moonshard.topology.protection"
local queries = require "moonshard.exec.catalog.stored_code_sql"
local quote = require "moonshard.sql.quote"
local references = require "moonshard.sql.references"
local result = require "moonshard.pg.result"
local single_flight = require "moonshard.exec.catalog.single_flight"
local sorted_keys = require("moonshard.util.collections").sorted_keys
local trust = require "moonshard.exec.trust"

local stored_code = {}

local NONE = {}

---A cache entry: one question about stored code, such as "which functions are named f?", and its answer.
---@class moonshard.CodeEntry
---@field kind "table"|"function"|"operator"|"type"|"unnamed"
---@field rules moonshard.Rules
---@field sources string[] those that can answer
---@field schema? string
---@field name string
---@field table? moonshard.Table whose first node on each source stands for it
---@field version? table the Relation or Routine whose stamp the checks compare: the answer must not be older
---@field rows moonshard.Code[]
---@field json string the answer as it came
---@field text string what matters in it
---@field stamps table<string, string> of a table, by source: the value of `stamps.attached_code` in the last answer
---@field checked_at table<string, number> by source
---@field checked_in table<table, true> the transactions that have asked, and whose snapshots can show nothing newer
---@field outdated? boolean

---@class moonshard.LiveCodeReader: moonshard.CodeReader
---@field dispatcher moonshard.Dispatcher
---@field known table<string, moonshard.CodeEntry>
---@field preferred? string the source to ask first
local Reader = {}
Reader.__index = Reader

-- The answers by catalog. The keys are weak, so the answers go when the schema cache drops its catalog.
local known_by = setmetatable({}, { __mode = "k" })

---@param dispatcher moonshard.Dispatcher
---@param catalog moonshard.Catalog
---@param preferred? string
---@return moonshard.CodeReader
function stored_code.reader(dispatcher, catalog, preferred)
  known_by[catalog] = known_by[catalog] or {}
  return setmetatable({ dispatcher = dispatcher, known = known_by[catalog], preferred = preferred }, Reader)
end

-- A source that the transaction already uses comes before another, which would have to join it.
local function in_order(dispatcher, sources, preferred)
  local first, joined, rest = {}, {}, {}
  for _, source in ipairs(sources) do
    local has_joined = dispatcher.transaction and dispatcher.transaction.branch_on[source]
    table.insert(source == preferred and first or has_joined and joined or rest, source)
  end
  table.move(joined, 1, #joined, #first + 1, first)
  return table.move(rest, 1, #rest, #first + 1, first)
end

-- What the planner uses of the code, as one text. Bodies that differ only in a constant, as `shard_id()` does
-- on each source, or in their own table's physical name, give the same text.
local function summary_of(rules, rows)
  local lines = {}
  for _, code in ipairs(rows) do
    code.protected_table = code.other_table and protection.logical_name(rules, unpack(code.other_table))
    code.references = references.of_body(code.language or "sql", code.body)
    local parts = { references.summary(code.references), table.concat(code.transition_tables or NONE, ",") }
    for field, value in pairs(code) do
      if field ~= "body" and type(value) ~= "table" then parts[#parts + 1] = field .. "=" .. tostring(value) end
    end
    table.sort(parts)
    -- There is an action or a cascade for each node that refers to the table, and the sources need not have as many.
    if not (code.action or code.kind == "cascade") then lines[table.concat(parts, " ")] = true end
  end
  return table.concat(sorted_keys(lines), "\n")
end

---@param entry moonshard.CodeEntry of a table
---@param source string
---@return string sql the name of the relation that stands for it there
function stored_code.relation_on(entry, source)
  local nodes = entry.table and entry.table.nodes_on[source]
  return quote.qualified(entry.schema, nodes and nodes[1].table or entry.name)
end

-- The query is slow to plan, so it is sent as a prepared statement where that is safe. A server may have lost the
-- statement, and that error would abort a transaction. So the branch must be new, and can then be begun again, or else
-- `is_plain`, in which case it would have noticed the loss already.
local function ask_of_table(dispatcher, source, name)
  local transaction = dispatcher.transaction
  local branch = transaction and transaction.branch_on[source]
  local can_undo = not (branch or transaction and transaction:keeps_snapshot())
  local units = {
    { source = source, sql = queries.choose_table, params = { name } },
    { source = source, sql = queries.table, is_own = can_undo or branch and branch.is_plain },
  }
  local ok, outcome = errors.try(dispatcher.run, dispatcher, units)
  if ok then return outcome[2] end
  if not (can_undo and outcome.can_retry) then error(outcome, 0) end
  if transaction then transaction:undo_branch(source) end
  units[2].is_own = nil
  return dispatcher:run(units)[2]
end

local function ask(dispatcher, entry, source)
  local asked_at = dispatcher.pools.host.now()
  local rows = entry.kind == "table" and ask_of_table(dispatcher, source, stored_code.relation_on(entry, source))
    or dispatcher:run({ { source = source, sql = queries[entry.kind], params = { entry.name } } })[1]
  local row = result.keyed(rows)[1]
  local answer = { json = row.rows, rows = entry.rows, text = entry.text, at = asked_at - row.age }
  if answer.json ~= entry.json then
    answer.rows = json.decode(answer.json)
    answer.text = summary_of(entry.rules, answer.rows)
  end
  answer.is_behind, answer.stamp = row.age > 0, row.stamp
  return answer
end

local function note_checked(dispatcher, entry, source, answer)
  entry.checked_at[source] = math.max(answer.at, entry.checked_at[source] or answer.at)
  entry.stamps[source] = answer.stamp
  if answer.is_behind and dispatcher.transaction then entry.checked_in[dispatcher.transaction] = true end
end

local function is_trusted(dispatcher, entry, source, now)
  local at = entry.checked_at[source]
  return at ~= nil and (trust.holds(at, now) or entry.checked_in[dispatcher.transaction or false] == true)
end

-- A function may have been made on one source only, so the search goes on until it is found.
local function ask_any(dispatcher, entry, preferred)
  local sources = in_order(dispatcher, entry.sources, preferred)
  while true do
    local answer, source = introspect.on_any(dispatcher, sources, function(name)
      return ask(dispatcher, entry, name)
    end)
    -- A source that is down is not waited for only to learn that it lacks the function too.
    local now = dispatcher.pools.host.now()
    sources = filter(sources, function(name)
      return name ~= source and not health.is_avoided(dispatcher.pools.named[name].source, now)
    end)
    if entry.kind ~= "function" or answer.json ~= "[]" or not sources[1] then return answer, source end
  end
end

local function load(self, key, entry)
  local dispatcher, known = self.dispatcher, self.known[key]
  local answer, source = ask_any(dispatcher, entry, self.preferred)
  if known and known.text == answer.text and not known.outdated then
    entry = known
  else
    if known then known.outdated = true end
    entry.json, entry.rows, entry.text = answer.json, answer.rows, answer.text
    entry.stamps, entry.checked_at, entry.checked_in = {}, {}, setmetatable({}, { __mode = "k" })
  end
  note_checked(dispatcher, entry, source, answer)
  self.known[key] = entry
  return entry
end

---@param entry moonshard.CodeEntry only its question need be filled in
---@return moonshard.CodeEntry
function Reader:look_up(entry)
  local dispatcher = self.dispatcher
  local key = table.concat({
    entry.kind, entry.schema or "", entry.name, ("%p"):format(entry.version), table.concat(entry.sources, "\0"),
  }, "\0")
  local function cached()
    local known, now = self.known[key], dispatcher.pools.host.now()
    for _, source in ipairs(known and not known.outdated and entry.sources or {}) do
      if is_trusted(dispatcher, known, source, now) then return known end
    end
  end
  return single_flight.run(dispatcher, self.known, key, cached, function() return load(self, key, entry) end)
end

local function recheck(dispatcher, entry, source)
  local ok, answer = pcall(ask, dispatcher, entry, source)
  if not ok then
    -- Nothing changes on a source that is down, and a replica or another copy may still answer the statement.
    if not dispatcher.transaction and health.is_down(answer) then return true end
    error(answer, 0)
  end
  local lives_elsewhere = entry.kind == "function" and answer.json == "[]" and not entry.checked_at[source]
  if answer.text ~= entry.text and not lives_elsewhere then return false end
  note_checked(dispatcher, entry, source, answer)
  return true
end

local function holds_on(dispatcher, entry, source, now)
  local function cached() return is_trusted(dispatcher, entry, source, now) or nil end
  return single_flight.run(dispatcher, entry, source, cached, function()
    return recheck(dispatcher, entry, source)
  end)
end

-- The units of a plan with several steps are not known yet, so one source stands for all.
local function sources_to_ask(dispatcher, route, entry, now)
  local wanted, list = {}, {}
  for _, unit in ipairs(route.units or {}) do wanted[unit.source] = true end
  for _, source in ipairs(entry.sources) do
    if wanted[source] then list[#list + 1] = source end
    if not route.units and is_trusted(dispatcher, entry, source, now) then return list end
  end
  return list[1] and list or { in_order(dispatcher, entry.sources)[1] }
end

---Checks that the code on which a plan rests is still there, on the sources where the statement is about to run.
---@param dispatcher moonshard.Dispatcher
---@param route moonshard.Route
---@param now number
---@param is_suspect? boolean a check has found a node with code of its own, so no earlier answer counts
---@return moonshard.CodeEntry? changed
---@return string? source where it differs
function stored_code.find_change(dispatcher, route, now, is_suspect)
  now = is_suspect and math.huge or now
  for _, entry in ipairs(route.plan.stored_code or NONE) do
    if entry.outdated then return entry end
    local only = route.units and not route.units[2] and route.units[1]
    if not (only and is_trusted(dispatcher, entry, only.source, now)) then
      local sources = is_suspect and not route.units and entry.sources
        or sources_to_ask(dispatcher, route, entry, now)
      for _, source in ipairs(sources) do
        if not holds_on(dispatcher, entry, source, now) then return entry, source end
      end
    end
  end
end

return stored_code
