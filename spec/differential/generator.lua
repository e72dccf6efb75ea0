-- Makes the statement that a seed and a number stand for. Its variants have the same shape and other values.
local Dice = require "spec.differential.dice"

local MAX_DEPTH, MAX_NESTED = 3, 4
local PARTS = { "expressions", "aggregates", "predicates", "from", "select", "queries", "joins", "writes", "merge" }

local Generator = setmetatable({}, Dice)
Generator.__index = Generator

-- Each rule of the grammar is a branch of the dice, so the shrinker can simplify it alone.
for _, part in ipairs(PARTS) do
  for name, rule in pairs(require("spec.differential.grammar." .. part)) do
    Generator[name] = function(g, ...) return g:branch(rule, ...) end
  end
end

function Generator:fresh_name(prefix)
  self.names = self.names + 1
  return prefix .. self.names
end

-- Whether there is room for one more nested query; a yes uses it up.
function Generator:may_nest(scope)
  if scope.depth >= MAX_DEPTH or self.nested >= MAX_NESTED or (scope.rows or 0) > 400 then return false end
  self.nested = self.nested + 1
  return true
end

-- Returns a mark that becomes a $n once the text is whole, since some text is made and then dropped.
function Generator:parameter(domain, value)
  local earlier = self.last_parameter[domain]
  if self:chance(20) and earlier then return earlier end
  self.values[#self.values + 1] = value
  self.last_parameter[domain] = "\1" .. #self.values .. "\2"
  return self.last_parameter[domain]
end

local function number_parameters(g, text)
  local marks, numbers, params = {}, {}, {}
  for mark in text:gmatch "\1(%d+)\2" do
    if not numbers[mark] then
      numbers[mark] = true
      table.insert(marks, g:chance(20) and 1 or #marks + 1, mark)
    end
  end
  for n, mark in ipairs(marks) do numbers[mark], params[n] = "$" .. n, g.values[tonumber(mark)] end
  return text:gsub("\1(%d+)\2", numbers), params
end

-- `case` is { seed, number, variant, muted?, writes?, joins? } and `data` comes from model.survey.
-- Returns { sql, params, sorted, choices, targets? }; muting one of `choices` gives a simpler statement.
return function(data, case)
  local g = setmetatable(Dice.new(case.seed, case.number, case.variant, case.muted), Generator)
  g.data, g.names, g.nested, g.values, g.last_parameter, g.unaliased = data, 0, 0, {}, {}, {}
  g.parameter_share, g.mistake_wanted = g:pick { 0, 0, 30, 90 }, g:chance(3)
  -- Left to chance, few joins would lie on the keys, where the planner takes its short cuts.
  g.on_keys = g:chance(45)
  if case.joins then g.mistake_wanted = false end
  local query = case.writes and g:write() or case.joins and g:join_statement()
    or g:query({ ctes = {}, depth = 0 }, { outermost = true })
  local choices = { unpack(g.trail) }
  local sql, params = number_parameters(g, query.sql)
  return { sql = sql, params = params, sorted = query.sorted, choices = choices, targets = query.targets }
end
