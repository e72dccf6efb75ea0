-- The loaded rules: the data sources, and which table a name in a statement means.
local layout = require "moonshard.topology.layout"
local names = require "moonshard.topology.names"

---@class moonshard.Rules
---@field path string
---@field sources moonshard.Source[]
---@field all_sources moonshard.Source[] with those of the other file, if there is a `previous` one
---@field previous? moonshard.Rules those that place the rows until a resharding has switched over
---@field source_names string[]
---@field source_named table<string, moonshard.Source>
---@field default_source string
---@field group_of table<string, string> the group that has taken a primary or a replica out of `sources`
---@field tables moonshard.Table[] in file order, under their folded names
---@field spellings moonshard.Table[] the same, and also as written where a name has capitals
---@field lookup_indexes? moonshard.LookupIndex[] those of all tables; nil if there are none
---@field directories? moonshard.Directory[] those that algorithms read; nil if there are none
---@field schema_file? string
---@field users? moonshard.User[] who may log in to `moonshard serve`
---@field database_name? string the only one that `moonshard serve` accepts
---@field props table<string, string>
---@field limits moonshard.Limits
---@field commit moonshard.CommitRules
---@field warnings moonshard.Finding[]
---@field ignored moonshard.Finding[]
---@field homes table<string, string> the source of tables in no rule, by schema, UNQUALIFIED or ANY
---@field encrypted table<string, moonshard.EncryptedColumns>
---@field masked table<string, table>
---@field local_functions table<string, true> by `name` or `schema.name`
---@field plugins moonshard.Registry the global ones as they were at the load, and the file's own
---@field decorators moonshard.Rewriter[] in order
---@field generators table<string, moonshard.Rewriter> by name in lower case
---@field protected named table<string, table<string, moonshard.Table>> by schema, UNQUALIFIED or ANY, then name
---@field protected line_of table<moonshard.Table, integer>
---@field protected implicit table<string, moonshard.Table>
local Rules = {}
Rules.__index = Rules

-- Keys that take the place of a schema: every schema, and a name written without one. No real name holds a NUL.
Rules.ANY, Rules.UNQUALIFIED = "\0any", "\0unqualified"

local NONE = {}

---@param schema string
---@return boolean
function Rules.is_system(schema)
  return schema == "information_schema" or schema:find "^pg_" ~= nil
end

---A relation that no rule names.
---@param source string
---@param name string
---@return moonshard.Table
function Rules.unlisted(source, name)
  local logical = layout.build("single", nil, name, { { source = source, table = name } }, names.keep)
  logical.implicit = true
  return logical
end

---@param schema string|nil
---@param name string both as PostgreSQL folded them
---@return moonshard.Table
function Rules:table(schema, name)
  local scope, source = schema or Rules.UNQUALIFIED, self.default_source
  if not Rules.is_system(scope) then
    local found = (self.named[scope] or NONE)[name] or self.named[Rules.ANY][name]
    if found then return found end
    source = self.homes[scope] or self.homes[Rules.ANY] or source
  end
  local key = scope .. "\0" .. name
  local implicit = self.implicit[key]
  if not implicit then
    implicit = Rules.unlisted(source, name)
    self.implicit[key] = implicit
  end
  return implicit
end

---@param name string
---@return boolean is_ruled a rule shards or copies a table of this name in one schema
function Rules:is_ruled_in_a_schema(name)
  for _, named in pairs(self.named) do
    if named[name] and named[name].schema and named[name].kind ~= "single" then return true end
  end
  return false
end

-- A rule with a schema also covers the bare name, since leaving a column unprotected is the worse mistake.
local function column_rules(all, schema, name)
  local found = all[(schema or "") .. "\0" .. name] or all["\0" .. name]
  for _, list in pairs(not found and not schema and all or {}) do
    if list.table == name and (not found or list.schema < found.schema) then found = list end
  end
  return found
end

---@param schema string|nil
---@param name string
---@return moonshard.EncryptedColumns|nil
function Rules:encrypted_columns(schema, name)
  return column_rules(self.encrypted, schema, name)
end

---@param schema string|nil
---@param name string
---@return table|nil columns a list of `{ table, name, mask }`, with a map of them in `named`
function Rules:masked_columns(schema, name)
  return column_rules(self.masked, schema, name)
end

---@param logical moonshard.Table one of `tables`
---@return integer line of its rule
function Rules:line(logical)
  return self.line_of[logical]
end

return Rules
