-- Compares one table's rule with what its data sources remember and hold, and brings their records up to date.
local change = require "moonshard.exec.record.change"
local description = require "moonshard.exec.record.description"
local errors = require "moonshard.util.errors"
local json = require "cjson"
local queries = require "moonshard.exec.catalog.introspect_sql"
local quote = require "moonshard.sql.quote"
local store = require "moonshard.exec.record.store"
local stored_rows = require "moonshard.exec.record.stored_rows"

local compare = {}

local WAY_OUT = "restore the rules that placed its rows, or move the rows and run `moonshard adopt`"

---Calls a function with a connection to a data source.
---@alias moonshard.Visit fun(source: string, fn: function, ...: any): any

---One table on those of its data sources that could be reached.
---@class moonshard.Comparison
---@field rules moonshard.Rules
---@field logical moonshard.Table
---@field shares moonshard.Share[]
---@field visit moonshard.Visit
---@field parent_keys? table<string, string>
---@field moves_keys? boolean the rules give some key another place than the record does
---@field changed? table<moonshard.Share, moonshard.RuleChange> the shares whose record is of another rule
---@field relation? moonshard.Relation
---@field current? table<moonshard.Share, moonshard.PlacementRecord> what the rules say; nil if there is no such table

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
  for _, share in ipairs(self.shares) do
    local place = share.database.instance .. " " .. (share.schema or "")
    refuse_if(self.logical, owner[place] and ('"%s" and "%s" are one database'):format(owner[place], share.source),
      "give each data source a database of its own")
    owner[place] = share.source
  end
end

---Rows in a physical table that the rules do not list would never be found.
---@param self moonshard.Comparison
function compare.check_unlisted(self)
  for _, share in ipairs(self.shares) do
    for _, name in ipairs(share.unlisted) do
      refuse_if(self.logical, not self.visit(share.source, stored_rows.is_empty, share, name)
        and ("%s.%s holds rows of it, and is not among its nodes"):format(share.source, name) or nil,
        "list that node, or empty, rename or drop it")
    end
  end
end

---@param self moonshard.Comparison
---@param record moonshard.PlacementRecord
---@return integer count of the record's data sources that the rules no longer lead to
---@return string? stranger a data source that the record does not know
function compare.lost_members(self, record)
  local unmatched, lost, stranger = {}, #record.members - (#self.logical.sources - #self.shares), nil
  for _, id in ipairs(record.members) do unmatched[id] = (unmatched[id] or 0) + 1 end
  for _, share in ipairs(self.shares) do
    local id = share.database.id or ""
    if (unmatched[id] or 0) > 0 then unmatched[id], lost = unmatched[id] - 1, lost - 1 else stranger = share.source end
  end
  return math.max(lost, 0), stranger
end

local function members_mismatch(self, share)
  local lost, stranger = compare.lost_members(self, share.record)
  if lost == 0 then return nil end
  if self.logical.kind == "single" then
    return ("it is %s, and these rules make it a single table"):format(description.text(share.record))
  end
  if stranger == share.source or not stranger then
    return ("it is on %d data sources, and these rules give it %d"):format(#share.record.members, #self.logical.sources)
  end
  return ('"%s" is not a database that "%s" has shared it with: is a URL wrong?'):format(stranger, share.source)
end

---The rules must lead to all of the table. That is enough for DROP TABLE, and for a single table.
---@param self moonshard.Comparison
function compare.check_coverage(self)
  compare.check_distinct(self)
  for _, share in ipairs(self.shares) do
    if share.record then refuse_if(self.logical, members_mismatch(self, share)) end
  end
  compare.check_unlisted(self)
end

local function read_relation(control, share, logical)
  for _, node in ipairs(logical.nodes_on[share.source]) do
    local name = quote.name(share.schema) .. "." .. quote.name(node.table)
    local row = share.relations[node.table] and control:read(queries.relation, { name }).rows[1]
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
  for _, share in ipairs(self.shares) do
    self.relation = self.relation or share.has_nodes and self.visit(share.source, read_relation, share, logical) or nil
  end
  if not self.relation then return end
  local keys, is_recorded = description.key_types(logical, self.relation, self.parent_keys), false
  for _, share in ipairs(self.shares) do is_recorded = is_recorded or share.record ~= nil end
  if not keys then
    return refuse_if(logical, is_recorded and "a sharding column is missing, or cannot place rows" or nil)
  end
  self.current = {}
  for _, share in ipairs(self.shares) do
    local record = description.of(logical, share.source, keys)
    if description.has_plugin(record) then change.add_trials(logical, record) end
    self.current[share] = record
  end
end

local function check_rows(self, share, found)
  local logical, record = self.logical, self.current[share]
  refuse_if(logical, found.gains and #self.shares < #logical.sources
    and "the change gives another place to keys of a data source that cannot be reached" or nil)
  for _, name in ipairs(found.suspects) do
    if share.relations[name] then
      refuse_if(logical, self.visit(share.source, stored_rows.scan, logical, share, record, name))
    end
  end
  refuse_if(logical, self.visit(share.source, stored_rows.sample, logical, share, record))
end

local function count_common(keys, others)
  local left, common = {}, 0
  for _, key in ipairs(keys) do left[key] = (left[key] or 0) + 1 end
  for _, key in ipairs(others) do
    if (left[key] or 0) > 0 then left[key], common = left[key] - 1, common + 1 end
  end
  return common
end

-- The copies are read one after another while others may write, so they need agree only on half of their keys.
local function check_copies(self)
  local logical, model, model_keys, is_new = self.logical, nil, nil, false
  for _, share in ipairs(self.shares) do
    local members = share.record and #share.record.members or #logical.sources
    refuse_if(logical, members ~= #logical.sources
      and ("it has copies on %d data sources, and these rules have %d"):format(members, #logical.sources)
      or not share.has_nodes and ('"%s" has no copy of it'):format(share.source) or nil,
      "copy it to every data source and run `moonshard adopt`")
    is_new = is_new or not share.record
  end
  for _, share in ipairs(is_new and self.shares[2] and self.shares or {}) do
    local keys = self.visit(share.source, stored_rows.first_keys, share, self.relation)
    if keys and model then
      refuse_if(logical, 2 * count_common(keys, model_keys) < math.max(#keys, #model_keys)
        and ('its copies on "%s" and "%s" hold different rows'):format(model, share.source) or nil,
        "make them equal, with the help of `moonshard verify`")
    elseif keys then
      model, model_keys = share.source, keys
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
  for _, share in ipairs(self.shares) do
    local old, new = share.record, self.current[share]
    local found = old and change.between(logical, old, new)
    self.changed[share] = found
    -- Until a handover is complete, rows may still have been placed by the rule before it.
    if old and old.replaces and not (found and (found.moves_keys or found.mismatch)) then
      found = change.between(logical, old.replaces, new)
    end
    changes[share], self.moves_keys = found or not old and { suspects = {} } or nil,
      self.moves_keys or found and found.moves_keys
    refuse_if(logical, changes[share] and changes[share].mismatch)
  end
  if logical.kind == "broadcast" then return check_copies(self) end
  for _, share in ipairs(self.shares) do
    if changes[share] then check_rows(self, share, changes[share]) end
  end
end

local function ruled_names(rules)
  local list = {}
  for _, logical in ipairs(rules.tables) do list[#list + 1] = logical.kind ~= "single" and logical.name or nil end
  table.sort(list)
  return list
end

local function row_for(self, share, members)
  local record, oids = self.current[share], {}
  -- A host whose rules still list these may write to them, so they stay under watch until they are dropped.
  table.move(share.unlisted, 1, #share.unlisted, #record.nodes + 1, record.nodes)
  for _, name in ipairs(record.nodes) do oids[#oids + 1] = share.relations[name] and share.relations[name].oid end
  record.members, record.declared_with = members, share.record and share.record.declared_with
  if not oids[1] or description.is_same(record, share.record) and #oids == #share.standing then return nil end
  record.declared_with = ruled_names(self.rules)
  return { schema = share.schema, name = share.name, replaces = share.version, record = record, oids = oids }
end

local function by_id(a, b)
  return a.database.id < b.database.id
end

---Records the current rules. All sources get their ids first, and each record lists them, so the next use can finish
---what a crash leaves half done. Racing writers go through the sources in one order, so the first write decides.
---@param self moonshard.Comparison after `describe`, with a share of every source
---@return boolean written false if someone else wrote first
function compare.record(self)
  local shares, members = table.move(self.shares, 1, #self.shares, 1, {}), {}
  for i, share in ipairs(shares) do
    local database = share.database
    if not (database.id and database.placement_table.oid) then self.visit(share.source, store.prepare, database) end
    members[i] = database.id
  end
  table.sort(shares, by_id)
  table.sort(members)
  for _, share in ipairs(shares) do
    local row = row_for(self, share, members)
    if row then
      if not self.visit(share.source, store.write, share.database, row) then return false end
      local standing = {}
      for _, name in ipairs(row.record.nodes) do standing[#standing + 1] = share.relations[name] and name end
      share.version, share.record, share.standing = share.version + 1, row.record, standing
    end
  end
  return true
end

---Puts back the records that a handover was to replace.
---@param self moonshard.Comparison
function compare.restore(self)
  for _, share in ipairs(self.shares) do
    local old, oids = share.record and share.record.replaces, {}
    for _, name in ipairs(old and old.nodes or {}) do oids[#oids + 1] = (share.relations[name] or {}).oid end
    if old then
      self.visit(share.source, store.write, share.database,
        { schema = share.schema, name = share.name, replaces = share.version, record = old, oids = oids })
    end
  end
end

return compare
