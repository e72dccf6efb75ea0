-- Runs the decorators. Each one before sharding that changes anything has a pass of its own: the SQL that it writes is
-- parsed and planned like a new statement, starting with the next decorator.
local Context = require "moonshard.rewrite.context"
local derived_table = require "moonshard.rewrite.derived_table"
local logical_relation = require "moonshard.catalog.logical_relation"
local plugin_errors = require "moonshard.util.plugin_errors"
local registry = require "moonshard.registry"
local resolve = require "moonshard.sql.resolve"
local sample = require "moonshard.rewrite.sample"
local template = require "moonshard.rewrite.template"

local passes = {}

---@param rules moonshard.Rules
---@return moonshard.Rewriter[] decorators
---@return integer sharding its place among them
function passes.decorators(rules)
  local decorators = rules.decorators
  for i, decorator in ipairs(decorators) do
    if decorator.name == "sharding" then return decorators, i end
  end
  error("the sharding decorator is not registered")
end

local function are_logical_columns(columns)
  if type(columns) ~= "table" then return false end
  for _, column in ipairs(columns) do
    local stored = type(column) == "table" and type(column.name) == "string" and column.stored
    if type(stored) ~= "table" or not stored[1] then return false end
    for _, entry in ipairs(stored) do
      if type(entry) ~= "table" or type(entry.column) ~= "string" then return false end
    end
  end
  return true
end

---The catalog as the statement's author sees it: with the columns that the decorators still to come provide.
---@param context moonshard.Context
---@param first integer
---@return moonshard.Catalog
function passes.catalog(context, first)
  local decorators, sharding = passes.decorators(context.rules)
  local stored, logical = context.catalog, {}

  local function logical_columns(decorator, schema, name)
    local columns = decorator.logical_columns and context:run(decorator, decorator.logical_columns, schema, name)
    if columns and not are_logical_columns(columns) then
      plugin_errors.returned(registry.title(decorator), decorator.logical_columns, columns,
        "a list of { name, stored = { { column }, ... } }")
    end
    return columns
  end

  function logical.get(_, schema, name)
    local relation = stored:get(schema, name)
    for i = sharding - 1, first, -1 do
      local columns = relation and logical_columns(decorators[i], schema, name)
      -- Sharding must see the table as it is stored, so this decorator has its pass even if it writes nothing.
      if relation and columns then relation, context.reshaped_by = logical_relation(columns, relation), i end
    end
    return relation
  end

  function logical.named_columns(_, schema, name)
    local names = {}
    for i = first, sharding - 1 do
      for _, column in ipairs(logical_columns(decorators[i], schema, name) or {}) do names[#names + 1] = column.name end
    end
    return names
  end

  return logical
end

-- `id IN (1, 2, 3)` is parsed as `id IN (1)`, so that lists of all lengths share a plan. A user's plugin may want each
-- item, though. It is run on a short sample first, to see whether it touches anything inside a list.
local function enters_list(context, i, method, analyse)
  local decorators, sharding = passes.decorators(context.rules)
  local decorator = decorators[i]
  local runs = decorator[method] or method == "decorate" and decorator.generators
  local short = runs and not decorator.built_in and sample.of(context.statement)
  if not short then return false end
  local trial = Context.new(short.statement, context.rules, context.catalog, context.reader)
  trial.sample, trial.is_early = short, i < sharding
  if method == "decorate" then
    resolve.statement(short.statement, short.statement.root, context.rules, passes.catalog(trial, i))
    if i > sharding then analyse(trial) end
  end
  trial:decorate(decorator, method)
  return trial.entered_list
end

local function opening_pass(context, next_decorator)
  local steps = template.with_open_lists(context)
  return { kind = "rewrite", template = steps, next = next_decorator, transforms = {}, opens_lists = true }
end

---@param context moonshard.Context
---@param first integer
---@param method "decorate"|"decorate_definition"
---@param analyse? fun(context: moonshard.Context) finds what plugins after sharding may ask about a query
---@return moonshard.Plan? plan the first pass, if any decorator needs one
function passes.first_pass(context, first, method, analyse)
  local decorators, sharding = passes.decorators(context.rules)
  context.is_early = true
  for i = first, sharding - 1 do
    if enters_list(context, i, method) then return opening_pass(context, i) end
    context:decorate(decorators[i], method)
    if next(context.derived) then context:run(decorators[i], function() derived_table.mend(context) end) end
    if context.tokens[1] or context.transforms[1] or context.checks[1] or context.reshaped_by == i then
      context:check_overlaps()
      local steps = template.whole(context)
      for n, check in ipairs(context.checks) do table.insert(steps.open, n, { hole = check }) end
      return {
        kind = "rewrite", template = steps, next = i + 1,
        transforms = context.transforms, lists_columns = context.reshaped_by ~= nil,
      }
    end
  end
  context.is_early = false
  for i = sharding + 1, #decorators do
    if enters_list(context, i, method, analyse) then return opening_pass(context, sharding) end
  end
end

---Runs sharding and the decorators after it. They share one context, so their holes are filled for each unit.
---@param context moonshard.Context
---@param method "decorate"|"decorate_definition"
function passes.last_pass(context, method)
  local decorators, sharding = passes.decorators(context.rules)
  context.facts.decorator = sharding
  for i = sharding, #decorators do context:decorate(decorators[i], method) end
  context:check_overlaps()
end

return passes
