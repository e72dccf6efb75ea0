-- Keeps what currval and lastval give in a session. A server cannot tell, since its connections serve all sessions.
local errors = require "moonshard.util.errors"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"

local currval = {}

---@class moonshard.SequenceValues
---@field of table<string, string> the latest value of each sequence, by data source and oid
---@field last? string|false the key of the sequence that was drawn from last; false if that is not known
---@field is_partial? boolean a server may have drawn values that are not listed

local UNKNOWN = "%s is not known after a function, a trigger or a query that may have drawn values: use RETURNING"
local TOO_EARLY = "%s cannot be used in a statement that draws from the same sequence: use RETURNING"

local function key_of(call, source, oid)
  return (source or call.session.generation.rules.default_source) .. "\0" .. oid
end

---Call after a statement in which a server may have drawn values unseen. Those that were noted for it are kept.
---@param call moonshard.Execution
function currval.forget(call)
  call.session.sequence_values = { of = (call.whole or call).drawn or {}, last = false, is_partial = true }
end

---@param call moonshard.Execution
---@param oid any of the sequence; NULL if that is not known
---@param value any
---@param is_drawn boolean it is from nextval, and not from setval
---@param source? string if not the default one
function currval.note(call, oid, value, is_drawn, source)
  if type(oid) ~= "string" or type(value) ~= "string" then return currval.forget(call) end
  local session, whole, key = call.session, call.whole or call, key_of(call, source, oid)
  session.sequence_values, whole.drawn = session.sequence_values or { of = {} }, whole.drawn or {}
  session.sequence_values.of[key], whole.drawn[key] = value, value
  if is_drawn then session.sequence_values.last = key end
end

---Asks a server which sequence a call names.
---@param call moonshard.Execution
---@param use moonshard.SequenceCall
---@return any oid NULL if the argument is
---@return any name
function currval.resolve(call, use)
  local unit = render.unit(assert(use.name), call, { source = use.source })
  local row = result.raw(call.session.dispatcher:run({ unit })[1]).rows[1]
  return row[1], row[2]
end

local function last_value(call, values)
  if (call.whole or call).drawn then errors.refuse(TOO_EARLY, "lastval") end
  if values.last == false then errors.refuse(UNKNOWN, "lastval") end
  return values.of[values.last] or errors.raise("wrong_state", "lastval is not yet defined in this session")
end

local function current_value(call, values, use)
  local oid, name = currval.resolve(call, use)
  if type(oid) ~= "string" then return oid end
  local key, drawn = key_of(call, use.source, oid), (call.whole or call).drawn
  if drawn and drawn[key] then errors.refuse(TOO_EARLY, "currval") end
  for _, other in ipairs(use.beside or {}) do
    if currval.resolve(call, other) == oid then errors.refuse(TOO_EARLY, "currval") end
  end
  if not values.of[key] and values.is_partial then errors.refuse(UNKNOWN, "currval") end
  return values.of[key]
    or errors.raise("wrong_state", 'currval of sequence "%s" is not yet defined in this session', name)
end

---@param session moonshard.Session
---@param call moonshard.Execution
---@param use moonshard.SequenceCall of currval or lastval
---@return any value
function currval.value(session, call, use)
  local values = session.sequence_values or { of = {} }
  call.state[use] = call.state[use] or use.name and current_value(call, values, use) or last_value(call, values)
  return call.state[use]
end

return currval
