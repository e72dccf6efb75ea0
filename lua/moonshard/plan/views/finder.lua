-- Finds the views that their own data source cannot answer, and which must therefore be inlined.
-- Any other view is left to PostgreSQL, as a single table is.
local Context = require "moonshard.rewrite.context"
local Rules = require "moonshard.topology.rules"
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"
local passes = require "moonshard.rewrite.passes"
local quote = require "moonshard.sql.quote"
local resolve = require "moonshard.sql.resolve"

---@class moonshard.ViewDefinition
---@field query string as `pg_get_viewdef` prints it for the session
---@field barrier boolean it has security_barrier
---@field access "own"|"shared"|"partial"|"denied" the view runs with the current role's privileges; or that role and
---the owner may both read all its tables; or they may not; or the role may not read the view
---@field writes string those of "insert update delete" that the role may do, and that only pass on to the table

---@class moonshard.InlinedView
---@field statement moonshard.Statement its query, resolved against the stored columns
---@field reason? string why it is inlined, as in `uses the sharded table "t"`
---@field row_security? boolean one of its tables has that
---@field is_decorated? boolean a user's decorator changes its query, or that of a view inside
---@field is_decorated_by_name? boolean one changes only the statements that name the view, which inlining would undo

---@alias moonshard.ViewSetting { rules: moonshard.Rules, catalog: moonshard.Catalog, reader: table? }

---@class moonshard.ViewFinder
---@field context moonshard.ViewSetting
---@field views moonshard.TableUse[] the inlined ones that it has met, at any depth
---@field private known table<moonshard.Relation, moonshard.InlinedView|"open">
local Finder = {}
Finder.__index = Finder

---@param context moonshard.ViewSetting
---@return moonshard.ViewFinder
function Finder.new(context)
  return setmetatable({ context = context, views = {}, known = {} }, Finder)
end

local function is_decorated(context, sql)
  local decorators, sharding = passes.decorators(context.rules)
  for i = 1, sharding - 1 do
    if not decorators[i].built_in then
      local trial = Context.new(assert(Statement.parse(sql)), context.rules, context.catalog, context.reader)
      trial.is_early = true
      resolve.statement(trial.statement, trial.statement.root, context.rules, passes.catalog(trial, i))
      local ok = pcall(trial.decorate, trial, decorators[i], "decorate")
      if not ok or trial.tokens[1] or trial.transforms[1] or trial.checks[1] or trial.reshaped_by == i then
        return true
      end
    end
  end
  return false
end

---Tells why a data source cannot read a table or a view by itself.
---@param item moonshard.Item
---@param source string
---@return string? reason
---@return moonshard.InlinedView? view if the item is one
function Finder:obstacle(item, source)
  local rules, logical = self.context.rules, assert(item.table)
  local schema, name = item.node.schemaname, item.node.relname
  if logical.kind == "sharded" then return ('uses the sharded table "%s"'):format(name) end
  local inner = self:inlined(item)
  if inner then return inner.reason, inner end
  if not logical.nodes_on[source] then return ('uses "%s" of data source "%s"'):format(name, logical.sources[1]) end
  if rules:masked_columns(schema, name) or rules:encrypted_columns(schema, name) then
    return ('uses the masked or encrypted table "%s"'):format(name)
  end
end

---@private
function Finder:examine(item)
  local context, sql = self.context, item.relation.view.query
  local found = { statement = assert(Statement.parse(sql)) }
  resolve.statement(found.statement, found.statement.root, context.rules, context.catalog)
  found.is_decorated = is_decorated(context, sql)
  for _, used in ipairs(found.statement.tables) do
    local reason, inner = self:obstacle(used, item.table.sources[1])
    found.reason = found.reason or reason
    found.row_security = found.row_security or (inner or used.relation or {}).row_security
    found.is_decorated = found.is_decorated or inner and inner.is_decorated
  end
  found.reason = found.reason or found.is_decorated and "uses a table that a decorator applies to" or nil
  if not found.reason then return found end
  local name = quote.qualified(item.node.schemaname, item.node.relname)
  found.is_decorated_by_name = not found.is_decorated and is_decorated(context, "SELECT * FROM " .. name)
  table.insert(self.views, { table = item.table, relation = item.relation, schema = item.node.schemaname })
  return found
end

---@param item { node: table, table: moonshard.Table, relation: moonshard.Relation? } one of a statement's tables
---@return moonshard.InlinedView? view nil unless it is a view that must be inlined
function Finder:inlined(item)
  local relation = item.relation
  if not (relation and relation.view) or item.table.kind ~= "single" or Rules.is_system(relation.schema) then
    return nil
  end
  local found = self.known[relation]
  if found == "open" then
    errors.raise("bad_definition", 'infinite recursion detected in rules for relation "%s"', relation.name)
  elseif not found then
    self.known[relation] = "open"
    found = self:examine(item)
    self.known[relation] = found
  end
  ---@cast found moonshard.InlinedView
  return found.reason and found or nil
end

return Finder
