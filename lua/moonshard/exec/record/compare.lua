-- Compares one table's rule with what its data sources remember and hold.
local change = require "moonshard.exec.record.change"
local description = require "moonshard.exec.record.description"
local errors = require "moonshard.util.errors"
local json = require "cjson"
local missing_nodes = require "moonshard.exec.record.missing_nodes"
local queries = require "moonshard.exec.catalog.introspect_sql"
local quote = require "moonshard.sql.quote"
local stored_rows = require "moonshard.exec.record.stored_rows"

local compare = {}

local WAY_OUT = "restore the rules that placed its rows, or move the rows and run `moonshard adopt`"

---Calls a function with a connection to a data source.
---@alias moonshard.OnSource fun(source: string, fn: function, ...: any): any

---One table on those of its data sources that could be reached.
---@class moonshard.Comparison
---@field rules moonshard.Rules
---@field logical moonshard.Table
---@field states moonshard.SourceState[]
---@field on_source moonshard.OnSource
---@field parent_keys? table<string, string>
---@field moves_keys? boolean the rules give some key another place than the record does
---@field changed? table<moonshard.SourceState, moonshard.RuleChange> the sources whose record is of another rule
---@field relation? moonshard.Relation
---@field current? table<moonshard.SourceState, moonshard.PlacementRecord> from the rules; nil if there is no table

---@param logical moonshard.Table
---@param mismatch? string
---@param way_out? string
local function refuse_if(logical, mismatch, way_out)
  if not mismatch then return end
  errors.refuse('the rules for table "%s" do not match its databases: %s; %s', logical.name, mismatch,
    way_out or WAY_OUT)
end

---@param self moonshard.Comparison
function compare.check_distinct(self)
  local owner = {}
  for _, state in ipairs(self.states) do
    local place = state.database.instance .. " " .. (state.schema or "")
    refuse_if(self.logical, owner[place] and ('"%s" and "%s" are one database'):format(owner[place], state.source),
      "give each data source a database of its own")
    owner[place] = state.source
  end
end

---Rows in a physical table that the rules do not list would never be found.
---@param self moonshard.Comparison
function compare.check_unlisted(self)
  for _, state in ipairs(self.states) do
    for _, name in ipairs(state.unlisted) do
      refuse_if(self.logical, not self.on_source(state.source, stored_rows.is_empty, state, name)
        and ("%s.%s holds rows of it, and is not among its nodes"):format(state.source, name) or nil,
        "list that node, or empty, rename or drop it")
    end
  end
end

---@param self moonshard.Comparison
---@param record moonshard.PlacementRecord
---@return integer count of the record's data sources that the rules no longer lead to
---@return string? unknown_source one that the record does not list
local function lost_members(self, record)
  local unmatched, lost, unknown_source = {}, #record.members - (#self.logical.sources - #self.states), nil
  for _, id in ipairs(record.members) do unmatched[id] = (unmatched[id] or 0) + 1 end
  for _, state in ipairs(self.states) do
    local id = state.database.id or ""
    if (unmatched[id] or 0) > 0 then
      unmatched[id], lost = unmatched[id] - 1, lost - 1
    else
      unknown_source = state.source
    end
  end
  return math.max(lost, 0), unknown_source
end

local function members_mismatch(self, state)
  local lost, unknown_source = lost_members(self, state.record)
  if lost == 0 then return nil end
  if self.logical.kind == "single" then
    return ("it is %s, and these rules make it a single table"):format(description.text(state.record))
  end
  if unknown_source == state.source or not unknown_source then
    return ("it is on %d data sources, and these rules give it %d"):format(#state.record.members, #self.logical.sources)
  end
  return ('"%s" is not a database that "%s" has shared it with: is a URL wrong?'):format(unknown_source, state.source)
end

---The rules must lead to all of the table. That is enough for DROP TABLE, and for a single table.
---@param self moonshard.Comparison
function compare.check_coverage(self)
  compare.check_distinct(self)
  for _, state in ipairs(self.states) do
    if state.record then refuse_if(self.logical, members_mismatch(self, state)) end
  end
  compare.check_unlisted(self)
end

local function read_relation(control, state, logical)
  for _, node in ipairs(logical.nodes_on[state.source]) do
    local name = quote.qualified(state.schema, node.table)
    local row = state.relations[node.table] and control:read(queries.relation, { name }).rows[1]
    if row then
      local relation = json.decode(row[1])
      relation.column_named = {}
      for _, column in ipairs(relation.columns) do relation.column_named[column.name] = column end
      return relation
    end
  end
end

---Fills `relation` and `current`.
---@param self moonshard.Comparison
function compare.describe(self)
  local logical = self.logical
  for _, state in ipairs(self.states) do
    if state.has_nodes and not self.relation then
      self.relation = self.on_source(state.source, read_relation, state, logical)
    end
  end
  if not self.relation then return end
  local keys, is_recorded = description.key_types(logical, self.relation, self.parent_keys), false
  for _, state in ipairs(self.states) do is_recorded = is_recorded or state.record ~= nil end
  if not keys then
    return refuse_if(logical, is_recorded and "a sharding column is missing, or cannot place rows" or nil)
  end
  self.current = {}
  for _, state in ipairs(self.states) do
    local record = description.of(logical, state.source, keys)
    if description.has_plugin(record) then change.add_trials(logical, record) end
    self.current[state] = record
  end
end

local function check_rows(self, state, found)
  local logical, record = self.logical, self.current[state]
  refuse_if(logical, found.gains and #self.states < #logical.sources
    and "the change gives another place to keys of a data source that cannot be reached" or nil)
  for _, name in ipairs(found.suspects) do
    if state.relations[name] then
      refuse_if(logical, self.on_source(state.source, stored_rows.scan, logical, state, record, name))
    end
  end
  refuse_if(logical, self.on_source(state.source, stored_rows.sample, logical, state, record))
end

local function count_common(keys, others)
  local left, common = {}, 0
  for _, key in ipairs(keys) do left[key] = (left[key] or 0) + 1 end
  for _, key in ipairs(others) do
    if (left[key] or 0) > 0 then left[key], common = left[key] - 1, common + 1 end
  end
  return common
end

-- The copies of a broadcast table are read one after another while others may write. So it is enough that half of the
-- sampled primary keys are in both.
local function check_copies(self)
  local logical, model, model_keys, is_new = self.logical, nil, nil, false
  for _, state in ipairs(self.states) do
    local members = state.record and #state.record.members or #logical.sources
    refuse_if(logical, members ~= #logical.sources
      and ("it has copies on %d data sources, and these rules have %d"):format(members, #logical.sources)
      or not state.has_nodes and ('"%s" has no copy of it'):format(state.source) or nil,
      "copy it to every data source and run `moonshard adopt`")
    is_new = is_new or not state.record
  end
  for _, state in ipairs(is_new and self.states[2] and self.states or {}) do
    local keys = self.on_source(state.source, stored_rows.first_keys, state, self.relation)
    if keys and model then
      refuse_if(logical, 2 * count_common(keys, model_keys) < math.max(#keys, #model_keys)
        and ('its copies on "%s" and "%s" hold different rows'):format(model, state.source) or nil,
        "make them equal, with the help of `moonshard verify`")
    elseif keys then
      model, model_keys = state.source, keys
    end
  end
end

---Raises 0A000 unless the rules find every row, as far as records and samples can tell.
---@param self moonshard.Comparison
function compare.check(self)
  local logical, changes = self.logical, {}
  self.changed = {}
  compare.check_coverage(self)
  if logical.kind == "single" then return end
  compare.describe(self)
  if not self.current then return end
  for _, state in ipairs(self.states) do
    local old, new = state.record, self.current[state]
    local found = old and change.between(logical, old, new)
    self.changed[state] = found
    -- Until a handover is complete, rows may still have been placed by the rule before it.
    if old and old.replaces and not (found and (found.moves_keys or found.mismatch)) then
      found = change.between(logical, old.replaces, new)
    end
    changes[state], self.moves_keys = found or not old and { suspects = {} } or nil,
      self.moves_keys or found and found.moves_keys
    refuse_if(logical, changes[state] and changes[state].mismatch)
  end
  refuse_if(logical, missing_nodes.find(self),
    "restore the missing data source or node, or run `moonshard adopt` if it never had rows of this table")
  if logical.kind == "broadcast" then return check_copies(self) end
  for _, state in ipairs(self.states) do
    if changes[state] then check_rows(self, state, changes[state]) end
  end
end

return compare
