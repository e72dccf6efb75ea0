-- Runs a statement in which a server draws from a sequence, and notes the values for currval and lastval.
local adopt = require "moonshard.exec.sequences.adopt"
local block = require "moonshard.session.block"
local currval = require "moonshard.exec.sequences.currval"
local cursor = require "moonshard.pg.cursor"
local definitions = require "moonshard.exec.sequences.definitions"
local draw = require "moonshard.exec.sequences.draw"
local relocate = require "moonshard.exec.sequences.relocate"
local result = require "moonshard.pg.result"
local unused = require "moonshard.exec.sequences.unused"

local sequences = {}

-- The values are in the result's last row: SELECT nextval('ids').
local function note_outputs(call, outputs, answer)
  local found = result.raw(answer)
  local last = found.rows[#found.rows]
  for _, use in ipairs(last and outputs or {}) do
    if type(last[use.column]) == "string" then
      currval.note(call, currval.resolve(call, use), last[use.column], not use.is_setval, use.source)
    end
  end
  local copy = cursor.of(answer.columns, found.rows, found.count, answer.tag)
  copy.source = answer.source
  return copy
end

-- The question follows the INSERT on its connection, in the same round trip.
local function insert_and_read_back(route, sql)
  local call, unit = route.call, route.units[1]
  local answers = call.session.dispatcher:run({ unit, { source = unit.source, sql = sql } }, true)
  local row = result.raw(answers[2]).rows[1]
  for i = 1, #row, 2 do currval.note(call, row[i], row[i + 1], true, unit.source) end
  if answers[1].columns[1] then answers[1].source = unit.source end
  return answers[1]
end

local function run_and_note(route, effects, execute)
  if effects.read_back and route.units then return insert_and_read_back(route, effects.read_back) end
  if not effects.outputs[1] then return execute(route) end
  route.call.streams = nil
  return note_outputs(route.call, effects.outputs, execute(route))
end

---Runs a statement whose plan has `sequence_effects`.
---@param route moonshard.Route
---@param execute fun(route: moonshard.Route): moonshard.Cursor
---@return moonshard.Cursor
function sequences.run(route, execute)
  local call, effects = route.call, assert(route.plan.sequence_effects)
  local session = call.session
  for _, owner in ipairs(effects.owners) do definitions.ensure(session, owner) end
  if effects.computed then unused.check(route, effects.computed) end
  local ok, answer
  -- The session of `engine:query` ends with its statement, so nothing could ask.
  if session.is_shared or session.block or (call.whole or call).request.script then
    ok, answer = pcall(run_and_note, route, effects, execute)
    local is_missed = not ok and (effects.read_back or effects.outputs[1]) or effects.read_back and not route.units
    if effects.is_unseen or is_missed then currval.forget(call) end
  else
    ok, answer = pcall(execute, route)
  end
  if effects.sets then draw.discard(session.generation) end
  if not ok then error(answer, 0) end
  return answer
end

local function run_and_relocate(route, execute)
  local session, answer = route.call.session, execute(route)
  relocate.run(session.dispatcher, session.generation.rules.default_source, route.plan.relocation)
  return answer
end

---Runs DDL, which may restart a sequence, or draw from one in a DO block.
---@param route moonshard.Route
---@param execute fun(route: moonshard.Route): moonshard.Cursor
---@return moonshard.Cursor
function sequences.run_ddl(route, execute)
  local session, plan = route.call.session, route.plan --[[@as moonshard.DdlPlan]]
  local dispatcher, item = session.dispatcher, plan.new_sequences
  local owner = plan.sequence_owner
  if owner then definitions.prepare(session, owner.schema, owner.name) end
  if plan.runs_code then currval.forget(route.call) end
  local answer = plan.relocation and block.atomically(session, run_and_relocate, route, execute) or execute(route)
  draw.discard(session.generation)
  if not item then return answer end
  -- Otherwise the first draw would take the table for an old one, and skip the values that were given by then.
  dispatcher:atomically(adopt.run, dispatcher, session.generation.rules, item.schema, item.name)
  return answer
end

return sequences
