-- Refuses a time written as 'now' or 'today' where servers would read it by different clocks.
-- Only PostgreSQL knows whether such a value is a time or a text, so it is asked to analyse a misspelt copy:
--   UPDATE t SET label = 'today', made = $1  ->  UPDATE t_0 SET label = 'moonshardclock', made = 'moonshardclock'
-- If it rejects that word as a date or a time, the statement is refused.
local Statement = require "moonshard.sql.statement"
local block = require "moonshard.session.block"
local clock = require "moonshard.sql.clock"
local errors = require "moonshard.util.errors"
local physical_text = require "moonshard.plan.physical_text"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local resolve = require "moonshard.sql.resolve"
local shape = require "moonshard.ffi.shape"
local shared_clock = require "moonshard.session.clock"
local text_of = require("moonshard.util.value").text

local clock_words = {}

local MISSPELT = "moonshardclock"
local BAD_TIME = "22007"
-- A text without any of these has no clock word in a literal. The last two can spell one with escapes.
local SIGNS = { "now", "today", "tomorrow", "yesterday", "\\", "u&'" }
local REFUSAL = "each node would read a time written as '%s' by its own clock: use now() or CURRENT_DATE"

local function word_of(value)
  local text = type(value) == "table" and text_of(value) or value
  return type(text) == "string" and clock.word_in_value(text) or nil, text
end

---@param sql string
---@param params any[]
---@return boolean
local function may_have_word(sql, params)
  for i = 1, #params do
    if word_of(params[i]) then return true end
  end
  local lower = sql:lower()
  for _, sign in ipairs(SIGNS) do
    if lower:find(sign, 1, true) then return true end
  end
  return false
end

clock_words.may_have_word = may_have_word

-- The literals and parameters that have a clock word, in text order.
local function find_values(sql, params)
  local found = {}
  shape.ensure(sql)
  for i = 0, shape.state.cell_count - 1 do
    local kind, content = shape.cell(i)
    local word, text = word_of(kind == shape.PARAM and params[content] or content)
    local cell = shape.state.cells[i]
    if word and not sql:find("^::text%f[^%w_]", cell.stop + 1) then
      found[#found + 1] = { start = cell.start, stop = cell.stop, word = word, text = text }
    end
  end
  return found
end

local function misspell(sql, values, first, last)
  local pieces, from = {}, 1
  for i = first, last do
    local value = values[i]
    local text = value.text:gsub("%a+", function(word) return clock.word_in(word) and MISSPELT end)
    pieces[#pieces + 1] = ("%s %s "):format(sql:sub(from, value.start), quote.string(text))
    from = value.stop + 1
  end
  return table.concat(pieces) .. sql:sub(from)
end

-- Returns the server's complaint about the statement, if it has one. That leaves a transaction block usable.
local function analyse(session, source, sql)
  local depth = session.block and block.savepoint(session)
  local ok, answer = pcall(session.dispatcher.describe, session.dispatcher, source, sql)
  local failure = not ok and answer or nil --[[@as any]]
  if failure and not (errors.is(failure) and failure.sqlstate:find "^[24]2") then error(failure, 0) end
  if depth and failure then block.rollback_to(session, depth, true) end
  if depth then block.release(session, depth) end
  return failure
end

-- A server stops at the first bad value. That may be an enum's label 'today', which then hides the values after it.
local function find_time(session, unit, values, first, last)
  local failure = analyse(session, unit.source, misspell(unit.sql, values, first, last))
  if not (failure and failure.sqlstate:find "^22") then return nil end
  if first == last then
    return failure.sqlstate == BAD_TIME and failure.message:find(MISSPELT, 1, true) and values[first].word or nil
  end
  local middle = math.floor((first + last) / 2)
  return find_time(session, unit, values, first, middle) or find_time(session, unit, values, middle + 1, last)
end

local function whole_statement(call, catalog)
  local statement, rules = assert(Statement.parse(call.request.text)), call.session.generation.rules
  resolve.statement(statement, statement.root, rules, catalog)
  local template, place = physical_text.of(statement, rules, catalog)
  return template and place and render.unit(template, call, place)
end

local function has_one_clock(route)
  if route.distributed or route.units[2] then return false end
  local first = shared_clock.source(route.call)
  return not (first and route.units[1]) or first == route.units[1].source
end

---@param route moonshard.Route of a query or a write
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
function clock_words.check(route, catalog_for)
  local call = route.call
  local text, params = call.request.text, call.request.params
  if has_one_clock(route) or not may_have_word(text, params) then return end
  local given = find_values(text, params)[1]
  if not given then return end
  local units = not route.distributed and route.units or {}
  local unit = not units[2] and units[1] or whole_statement(call, catalog_for(call))
  if not unit then errors.refuse(REFUSAL .. ", or add ::text to it if it is no time", given.word) end
  ---@cast unit moonshard.Unit
  local values = find_values(unit.sql, unit.params)
  local word = values[1] and find_time(call.session, unit, values, 1, #values)
  if word then errors.refuse(REFUSAL, word) end
end

return clock_words
