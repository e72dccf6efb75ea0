-- Reads triggers, views, policies and function bodies for the planner, and notices when someone has changed them.
-- Each answer is trusted for a second on the source that gave it. After that, a plan that rests on it asks again.
-- This covers what the checks in a statement's own round trip (schema_check.lua) do not, such as a new CHECK
-- constraint, and code that differs between the sources.
local filter = require("moonshard.util.collections").filter
local health = require "moonshard.pg.health"
local introspect = require "moonshard.exec.catalog.introspect"
local json = require "cjson"
local queries = require "moonshard.exec.catalog.stored_code_sql"
local quote = require "moonshard.sql.quote"
local references = require "moonshard.sql.references"
local result = require "moonshard.pg.result"
local single_flight = require "moonshard.exec.catalog.single_flight"
local trust = require "moonshard.exec.trust"

local stored_code = {}

local NONE = {}

---One question to the catalog, and its answer.
---@class moonshard.CodeLookup
---@field kind "table"|"function"|"operator"|"type"|"unnamed"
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
---@field known table<string, moonshard.CodeLookup>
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
local function summary_of(rows)
  local lines = {}
  for _, code in ipairs(rows) do
    code.references = references.of_body(code.language or "sql", code.body)
    local parts = { references.summary(code.references), table.concat(code.transition_tables or NONE, ",") }
    for field, value in pairs(code) do
      if field ~= "body" and type(value) ~= "table" then parts[#parts + 1] = field .. "=" .. tostring(value) end
    end
    table.sort(parts)
    -- There is an action for each node that refers to the table, and the sources need not have as many.
    if not code.action then lines[#lines + 1] = table.concat(parts, " ") end
  end
  table.sort(lines)
  return table.concat(lines, "\n")
end

---@param lookup moonshard.CodeLookup of a table
---@param source string
---@return string sql the name of the relation that stands for it there
function stored_code.relation_on(lookup, source)
  local nodes = lookup.table and lookup.table.nodes_on[source]
  return quote.qualified(lookup.schema, nodes and nodes[1].table or lookup.name)
end

local function ask(dispatcher, lookup, source)
  local asked_at = dispatcher.pools.host.now()
  local param = lookup.kind == "table" and stored_code.relation_on(lookup, source) or lookup.name
  local row = result.keyed(dispatcher:run({ { source = source, sql = queries[lookup.kind],
    params = { param } } })[1])[1]
  local answer = { json = row.rows, rows = lookup.rows, text = lookup.text, at = asked_at - row.age }
  if answer.json ~= lookup.json then
    answer.rows = json.decode(answer.json)
    answer.text = summary_of(answer.rows)
  end
  answer.is_behind, answer.stamp = row.age > 0, row.stamp
  return answer
end

local function note_checked(dispatcher, lookup, source, answer)
  lookup.checked_at[source] = math.max(answer.at, lookup.checked_at[source] or answer.at)
  lookup.stamps[source] = answer.stamp
  if answer.is_behind and dispatcher.transaction then lookup.checked_in[dispatcher.transaction] = true end
end

local function is_trusted(dispatcher, lookup, source, now)
  local at = lookup.checked_at[source]
  return at ~= nil and (trust.holds(at, now) or lookup.checked_in[dispatcher.transaction or false] == true)
end

-- A function may have been made on one source only, so the search goes on until it is found.
local function ask_any(dispatcher, lookup, preferred)
  local sources = in_order(dispatcher, lookup.sources, preferred)
  while true do
    local answer, source = introspect.on_any(dispatcher, sources, function(name)
      return ask(dispatcher, lookup, name)
    end)
    -- A source that is down is not waited for only to learn that it lacks the function too.
    local now = dispatcher.pools.host.now()
    sources = filter(sources, function(name)
      return name ~= source and not health.is_avoided(dispatcher.pools.named[name].source, now)
    end)
    if lookup.kind ~= "function" or answer.json ~= "[]" or not sources[1] then return answer, source end
  end
end

local function load(self, key, lookup)
  local dispatcher, known = self.dispatcher, self.known[key]
  local answer, source = ask_any(dispatcher, lookup, self.preferred)
  if known and known.text == answer.text and not known.outdated then
    lookup = known
  else
    if known then known.outdated = true end
    lookup.json, lookup.rows, lookup.text = answer.json, answer.rows, answer.text
    lookup.stamps, lookup.checked_at, lookup.checked_in = {}, {}, setmetatable({}, { __mode = "k" })
  end
  note_checked(dispatcher, lookup, source, answer)
  self.known[key] = lookup
  return lookup
end

---@param lookup moonshard.CodeLookup only its question need be filled in
---@return moonshard.CodeLookup
function Reader:look_up(lookup)
  local dispatcher = self.dispatcher
  local key = table.concat({
    lookup.kind, lookup.schema or "", lookup.name, ("%p"):format(lookup.version), table.concat(lookup.sources, "\0"),
  }, "\0")
  local function cached()
    local known, now = self.known[key], dispatcher.pools.host.now()
    for _, source in ipairs(known and not known.outdated and lookup.sources or {}) do
      if is_trusted(dispatcher, known, source, now) then return known end
    end
  end
  return single_flight.run(dispatcher, self.known, key, cached, function() return load(self, key, lookup) end)
end

local function recheck(dispatcher, lookup, source)
  local ok, answer = pcall(ask, dispatcher, lookup, source)
  if not ok then
    -- Nothing changes on a source that is down, and a replica or another copy may still answer the statement.
    if not dispatcher.transaction and health.is_down(answer) then return true end
    error(answer, 0)
  end
  local lives_elsewhere = lookup.kind == "function" and answer.json == "[]" and not lookup.checked_at[source]
  if answer.text ~= lookup.text and not lives_elsewhere then return false end
  note_checked(dispatcher, lookup, source, answer)
  return true
end

local function holds_on(dispatcher, lookup, source, now)
  local function cached() return is_trusted(dispatcher, lookup, source, now) or nil end
  return single_flight.run(dispatcher, lookup, source, cached, function()
    return recheck(dispatcher, lookup, source)
  end)
end

-- The units of a plan with several steps are not known yet, so one source stands for all.
local function sources_to_ask(dispatcher, route, lookup, now)
  local wanted, list = {}, {}
  for _, unit in ipairs(route.units or {}) do wanted[unit.source] = true end
  for _, source in ipairs(lookup.sources) do
    if wanted[source] then list[#list + 1] = source end
    if not route.units and is_trusted(dispatcher, lookup, source, now) then return list end
  end
  return list[1] and list or { in_order(dispatcher, lookup.sources)[1] }
end

---Checks that the code on which a plan rests is still there, on the sources where the statement is about to run.
---@param dispatcher moonshard.Dispatcher
---@param route moonshard.Route
---@param now number
---@param is_suspect? boolean a check has found a node with code of its own, so no earlier answer counts
---@return moonshard.CodeLookup? changed
---@return string? source where it differs
function stored_code.find_change(dispatcher, route, now, is_suspect)
  now = is_suspect and math.huge or now
  for _, lookup in ipairs(route.plan.stored_code or NONE) do
    if lookup.outdated then return lookup end
    local only = route.units and not route.units[2] and route.units[1]
    if not (only and is_trusted(dispatcher, lookup, only.source, now)) then
      local sources = is_suspect and not route.units and lookup.sources
        or sources_to_ask(dispatcher, route, lookup, now)
      for _, source in ipairs(sources) do
        if not holds_on(dispatcher, lookup, source, now) then return lookup, source end
      end
    end
  end
end

return stored_code
