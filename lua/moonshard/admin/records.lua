-- Lists the tables whose records `check --connect`, `verify` and `adopt` look at.
local any = require("moonshard.util.collections").any
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local names = require "moonshard.topology.names"
local store = require "moonshard.exec.record.store"

local records = {}

---@class moonshard.RecordedTable
---@field logical moonshard.Table
---@field schema? string nil for each data source's own search path
---@field left_out? moonshard.StoredRecord it is sharded or broadcast, and the rules do not say so
---@field is_foreign? boolean of one that is left out: it seems to be another application's

---@class moonshard.SourceRecords
---@field database moonshard.Database
---@field stored moonshard.StoredRecord[]
---@field may_write? boolean

---@param control moonshard.ControlConnection
---@return moonshard.SourceRecords
function records.read(control)
  local database = store.identify(control)
  return { database = database, stored = store.records(control, database) }
end

-- Two applications may share a database. A table is ours if it was ever declared together with one of ours.
local function is_foreign(stored, own)
  return own[1] ~= nil and not any(own, function(each)
    return index_of(stored.record.declared_with, each.name) or index_of(each.record.declared_with, stored.name)
  end)
end

---@param rules moonshard.Rules
---@param answers moonshard.SourceRecords[]
---@return moonshard.RecordedTable[]
function records.tables(rules, answers)
  local list, seen, own = {}, {}, {}
  local function add(logical, schema, left_out)
    local key = names.key(schema, logical.name)
    if not seen[key] then list[#list + 1] = { logical = logical, schema = schema, left_out = left_out } end
    seen[key] = true
  end
  for _, logical in ipairs(rules.spellings) do
    if logical.kind ~= "single" then add(logical, logical.schema) end
  end
  for _, answer in ipairs(answers) do
    for _, stored in ipairs(answer.stored) do
      local schema = not index_of(answer.database.search_path, stored.schema) and stored.schema or nil
      local logical = rules:table(schema, stored.name)
      if logical.kind == "single" then logical = rules:table(stored.schema, stored.name) end
      if stored.standing[1] then
        own[#own + 1] = logical.kind ~= "single" and stored or nil
        add(logical, logical.schema or schema, logical.kind == "single" and stored or nil)
      end
    end
  end
  for _, each in ipairs(list) do each.is_foreign = each.left_out and is_foreign(each.left_out, own) end
  return list
end

---A rule with no schema covers the tables of that name in every schema. A data source that fails is passed over.
---@param engine moonshard.Engine
---@return table<string, string[]> schemas off the search path that have such a table, by its folded name
function records.other_schemas(engine)
  local rules, answers, schemas = engine.rules, {}, {}
  for _, source in ipairs(rules.sources) do
    local ok, answer = errors.try(control_connection.run, source, engine.pools.host, records.read)
    answers[#answers + 1] = ok and answer or nil
  end
  for _, each in ipairs(records.tables(rules, answers)) do
    if each.schema and not (each.logical.schema or each.left_out) then
      local name = names.fold(each.logical.name)
      schemas[name] = schemas[name] or {}
      table.insert(schemas[name], each.schema)
    end
  end
  for _, list in pairs(schemas) do table.sort(list) end
  return schemas
end

return records
