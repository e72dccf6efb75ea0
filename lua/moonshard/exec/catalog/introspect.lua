-- A catalog that asks the data sources for what it does not know yet.
local dynamic_nodes = require "moonshard.exec.catalog.dynamic_nodes"
local health = require "moonshard.pg.health"
local json = require "cjson"
local object_names = require "moonshard.catalog.object_names"
local physical = require "moonshard.topology.physical"
local queries = require "moonshard.exec.catalog.introspect_sql"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local shell_scan = require "moonshard.exec.catalog.shell_scan"
local single_flight = require "moonshard.exec.catalog.single_flight"

local introspect = {}

---@class moonshard.LiveCatalog: moonshard.Catalog
---@field dispatcher moonshard.Dispatcher
---@field rules moonshard.Rules
---@field store moonshard.Catalog
---@field looked_up { uses: moonshard.TableUse[]? }
---@field on_load? fun(schema: string?, logical: moonshard.Table, relation: moonshard.Relation?) may refuse a table
local Live = {}
Live.__index = Live

---Asks through a session's dispatcher, so that its `search_path` and its uncommitted DDL count.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param store moonshard.Catalog keeps the answers
---@param looked_up? { uses: moonshard.TableUse[]? } gets the tables that were answered from `store`
---@return moonshard.Catalog
function introspect.catalog(dispatcher, rules, store, looked_up)
  return setmetatable({ dispatcher = dispatcher, rules = rules, store = store, looked_up = looked_up or {} }, Live)
end

local function avoided_last(pools, sources)
  local ordered, avoided, now = {}, {}, pools.host.now()
  for _, source in ipairs(sources) do
    table.insert(health.is_avoided(pools.named[source].source, now) and avoided or ordered, source)
  end
  return table.move(avoided, 1, #avoided, #ordered + 1, ordered)
end

---Tries the sources in turn until one can be reached. If none can, the first one's failure is raised.
---Those that have just failed come last, and only the last is waited for if it seems stuck.
---@param dispatcher moonshard.Dispatcher
---@param sources string[]
---@param ask fun(source: string): any
---@return any answer
---@return string source
function introspect.on_any(dispatcher, sources, ask)
  local deadline, current, first_failure = dispatcher.deadline, dispatcher.transaction, nil
  if not (current and current.branch_on[sources[1]]) then sources = avoided_last(dispatcher.pools, sources) end
  for i, source in ipairs(sources) do
    -- A failure would abort a transaction.
    deadline.has_choice = not current and sources[i + 1] ~= nil
    local ok, answer = pcall(ask, source)
    deadline.has_choice = nil
    if ok then return answer, source end
    first_failure = first_failure or answer
    if not health.is_down(answer) then break end
  end
  error(first_failure, 0)
end

---@param rules moonshard.Rules
---@return string[] sources the default one first
function introspect.all_sources(rules)
  local sources = { rules.default_source }
  for _, source in ipairs(rules.sources) do
    if source.name ~= sources[1] then sources[#sources + 1] = source.name end
  end
  return sources
end

-- A source that the transaction already uses is asked rather than another, which would have to join it.
local function ask_any(dispatcher, sources, sql, params_for)
  for _, source in ipairs(dispatcher.transaction and sources or {}) do
    if dispatcher.transaction.branch_on[source] then
      sources = { source }
      break
    end
  end
  return introspect.on_any(dispatcher, sources, function(source)
    return result.keyed(dispatcher:run({ { source = source, sql = sql, params = params_for(source) } })[1])
  end)
end

local function load_relation(self, schema, name)
  local logical = self.rules:table(schema, name)
  local holders = logical.implicit and physical.sources(self.rules, schema, name)
  local rows, source = ask_any(self.dispatcher, holders or logical.sources, queries.relation, function(source)
    return { quote.qualified(schema, holders and name or logical.nodes_on[source][1].table) }
  end)
  local relation = rows[1] and json.decode(rows[1].relation)
  if self.on_load then self.on_load(schema, logical, relation) end
  if not relation then return false end
  if logical.kind == "sharded" then
    relation.name_forms = object_names.forms(relation.object_names, name, logical.nodes_on[source][1].table)
  end
  relation.name, relation.object_names = name, nil
  relation.text, relation.checked_at = rows[1].relation, self.dispatcher.pools.host.now()
  self.store:put(schema, name, relation)
  return relation
end

---@param schema string|nil
---@param name string
---@return moonshard.Relation|false
function Live:get(schema, name)
  local function cached()
    local known = self.store:get(schema, name)
    if known then
      self.looked_up.uses = self.looked_up.uses or {}
      table.insert(self.looked_up.uses, { table = self.rules:table(schema, name), relation = known, schema = schema })
    end
    return known
  end
  return single_flight.run(self.dispatcher, self.store, quote.qualified(schema, name), cached, function()
    return load_relation(self, schema, name)
  end) or false
end

---@param schema string|nil
---@param logical moonshard.Table
---@return table<moonshard.DataNode, true> existing among the nodes that its rule does not list
function Live:dynamic_nodes(schema, logical)
  local existing = {}
  dynamic_nodes.find(self.dispatcher, schema, logical, existing)
  return existing
end

-- The cached catalogs for which shell_scan has run. DDL and age replace the catalog, and then it runs again.
local scanned = setmetatable({}, { __mode = "k" })

---Call before a query reads the system catalogs: gives every table its shell.
function Live:make_shells()
  if scanned[self.store] then return end
  shell_scan.run(self.dispatcher, self.rules)
  scanned[self.store] = true
end

local function load_routines(self, name)
  local store = self.store
  local sources = introspect.all_sources(self.rules)
  local params = { n = 1, store.has_routines and name or nil }
  for _, row in ipairs((ask_any(self.dispatcher, sources, queries.routines, function() return params end))) do
    local found = row.name
    row.name = nil
    store:put_routine(found, row)
  end
  store.has_routines = true
  return store:routine(name)
end

---The first call loads every function. A name that was not among them is asked for again, since it may be new.
---@param name string
---@return moonshard.Routine?
function Live:routine(name)
  local store = self.store
  local function cached() return store.has_routines and store.routines[name] or nil end
  return single_flight.run(self.dispatcher, store, "routines", cached, function() return load_routines(self, name) end)
end

-- The names that the index would have on the source, each with the physical tables that it would be on.
local function candidates_on(rules, source, schema, name)
  local stored_names, owners = { name }, {}
  for _, logical in ipairs(rules.spellings) do
    local node = logical.nodes[1]
    if logical.kind == "sharded" and node.source == source and rules:table(schema, logical.name) == logical then
      local may_be_made = name:sub(1, #logical.name + 1) == logical.name .. "_"
      for _, form in ipairs { "given", "bare", may_be_made and "made" or nil } do
        local stored = object_names.on_node(name, form, logical.name, node.table)
        stored_names[#stored_names + 1], owners[stored .. "\0" .. node.table] = stored, logical.name
      end
    end
  end
  return stored_names, owners
end

---Only DDL asks this, so the answer is not kept.
---@param schema string|nil
---@param name string
---@return string? table
function Live:index(schema, name)
  local known = self.store:index(schema, name)
  if known then return known end
  local units, owners = {}, {}
  for i, source in ipairs(self.rules.sources) do
    local stored_names
    stored_names, owners[i] = candidates_on(self.rules, source.name, schema, name)
    units[i] = { source = source.name, sql = queries.indexes, params = { n = 2, stored_names, schema } }
  end
  local unsharded
  for i, cursor in ipairs(self.dispatcher:run(units)) do
    for _, row in ipairs(result.keyed(cursor)) do
      local owner = owners[i][row.name .. "\0" .. row.table_name]
      if owner then return owner end
      local logical = self.rules:table(schema, row.table_name)
      if row.name == name and logical.kind ~= "sharded" and logical.nodes_on[units[i].source] then
        unsharded = unsharded or row.table_name
      end
    end
  end
  return unsharded
end

return introspect
