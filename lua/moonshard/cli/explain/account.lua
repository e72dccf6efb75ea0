-- Plans a statement afresh, watching every pass, and gives all that was decided as plain data.
local directory = require "moonshard.topology.directory"
local executions = require "moonshard.route.execution"
local map = require("moonshard.util.collections").map
local null = require "moonshard.util.null"
local preview = require "moonshard.exec.preview"
local reasons = require "moonshard.cli.explain.reasons"
local router = require "moonshard.route.router"
local shape = require "moonshard.ffi.shape"
local text_of = require("moonshard.util.value").text

local HOLES = { table = "physical table", list = "the unit's list", sql = "SQL for the unit" }
local STORE_BYTES = 2 ^ 20

local function pieces_text(statement, pieces)
  local parts = {}
  for i, piece in ipairs(pieces) do
    parts[i] = type(piece) == "string" and piece or piece.nested and pieces_text(statement, piece.nested)
      or piece.first and statement:text_of(piece)
      or ("%s<%s>%s"):format(piece.before or "", HOLES[piece.as] or piece.as, piece.after or "")
  end
  return table.concat(parts)
end

local function describe_pass(rules, seen)
  local statement, tokens = seen.context.statement, {}
  for i, token in ipairs(seen.context.tokens) do
    tokens[i] = {
      generator = token.generator or "planner", action = token.action, at = statement:text_of(token),
      text = pieces_text(statement, token.pieces),
    }
  end
  local checks, transforms = {}, {}
  for i, check in ipairs(seen.context.checks) do checks[i] = check.author end
  for i, transform in ipairs(seen.context.transforms) do
    transforms[i] = { generator = transform.author, column = transform.position }
  end
  local decorator = seen.plan.kind == "rewrite" and rules.decorators[seen.plan.next - 1].name or "sharding"
  local sql = statement.text:gsub("^" .. shape.OPEN_LISTS, "")
  return { decorator = decorator, sql = sql, tokens = tokens, checks = checks, transforms = transforms }
end

local function describe_units(units)
  local described = {}
  for i, unit in ipairs(units or {}) do
    local params = {}
    for j = 1, #unit.params do params[j] = text_of(unit.params[j]) or null end
    described[i] = { source = unit.source, sql = unit.sql, params = params }
  end
  return described
end

local function describe_steps(steps)
  return map(steps, function(step)
    local sources = map(step.units or { step.finish }, function(unit) return unit.source end)
    return { name = step.label, detail = step.detail, sources = sources, inputs = describe_steps(step.inputs) }
  end)
end

---Raises what planning raises.
---@param engine moonshard.Engine
---@param request moonshard.Request
---@return table account docs/cli.md lists its fields
return function(engine, request)
  local store, observed, seen_for = router.new_store(engine.rules, STORE_BYTES), {}, {}
  -- A statement that needs several nodes is planned twice, and the second plan is the one that runs.
  function store.observe(part, plan, context)
    if not context or plan.opens_lists then return end
    if not seen_for[part] then
      seen_for[part] = { call = part }
      observed[#observed + 1] = seen_for[part]
    end
    seen_for[part].plan, seen_for[part].context = plan, context
  end
  local route = preview.route(executions.new(request), store, engine.current.offline)
  local account = {
    tier = route.tier, reason = route.reason, units = describe_units(route.units),
    finish = describe_units(route.finish), operators = describe_steps { route.step }, passes = {}, tables = {},
  }
  for i, seen in ipairs(observed) do
    account.passes[i] = describe_pass(engine.rules, seen)
    directory.within(directory.given_by(seen.call.vars), reasons.add, account.tables, route, seen.call,
      seen.context.facts)
  end
  return account
end
