-- Looks up the index names in a statement.
local ddl_spans = require "moonshard.sql.ddl_spans"
local errors = require "moonshard.util.errors"

local index_uses = {}

---@param draft moonshard.Draft
---@param range_var moonshard.Node names an index
---@return moonshard.NameUse
function index_uses.of(draft, range_var)
  local span = ddl_spans.bare_name(draft.statement, range_var)
  return draft:index_use(range_var.schemaname, range_var.relname, span)
end

---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param name string
---@return string? table another table of the subject's schema that has an index of this name
function index_uses.rival(draft, subject, name)
  local relation = draft.catalog:get(subject.schema, subject.name)
  local owner = draft.catalog:index(subject.schema, name)
  if not owner or owner == subject.name then return nil end
  local other = draft.catalog:get(subject.schema, owner)
  if relation and other and relation.schema ~= other.schema then return nil end
  return owner
end

---Two tables' indexes named idx are stored as idx_a_0 and idx_b_0, so no server sees the clash. We raise 42P07.
---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param name string
function index_uses.check_free(draft, subject, name)
  if index_uses.rival(draft, subject, name) then
    errors.raise("duplicate_table", 'relation "%s" already exists', name)
  end
end

return index_uses
