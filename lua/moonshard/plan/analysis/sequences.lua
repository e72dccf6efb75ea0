-- Finds the data source that must make a query's calls of nextval and setval, and take its advisory locks.
local advisory_locks = require "moonshard.plan.analysis.advisory_locks"
local errors = require "moonshard.util.errors"
local references = require "moonshard.sql.references"
local tree = require "moonshard.sql.tree"

local sequences = {}

local USES_SEQUENCE = { nextval = true, setval = true }

local function is_use(node)
  return node.tag == "FuncCall" and node.args and USES_SEQUENCE[tree.builtin_name(node.funcname)]
    or advisory_locks.kind_of(node)
end

-- nextval($1) names no sequence that planning can see, so it goes to the default source.
local function source_of(context, argument)
  while argument.tag == "TypeCast" do
    argument = argument.arg
  end
  local written = argument.tag == "A_Const" and argument.sval and argument.sval.sval
  if not written then return context.rules.default_source end
  local statement = context.statement
  statement:pin(statement.tokens.slot[statement.token_at[argument.location]] --[[@as integer]])
  return context.rules:table(references.split_name(written)).sources[1]
end

---@param context moonshard.Context
---@param query moonshard.Query
---@return string? source nil if neither it nor its subqueries use a sequence or an advisory lock
function sequences.source(context, query)
  local facts, found = context.facts, nil
  if facts.uses_sequences == nil then facts.uses_sequences = tree.find(context.statement.root, is_use) ~= nil end
  if not facts.uses_sequences then return nil end
  tree.walk(query.node, function(node)
    if not is_use(node) then return end
    local source = advisory_locks.kind_of(node) and context.rules.default_source or source_of(context, node.args[1])
    if found and source ~= found then
      errors.refuse("one query cannot use sequences or advisory locks of two data sources")
    end
    found = source
  end)
  return found
end

return sequences
