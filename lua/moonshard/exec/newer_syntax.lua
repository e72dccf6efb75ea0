-- Tells a syntax error from syntax that a data source knows and the engine's older grammar does not.
local errors = require "moonshard.util.errors"
local parse = require "moonshard.ffi.parse"

local newer_syntax = {}

-- A literal may be meant for an encrypted column, and a server logs the statements that it rejects.
local PLACEHOLDERS = { string = "''", number = "1" }

local function without_literals(text)
  local tokens, parts = parse.tokens(text), {}
  for i = 1, tokens.n do
    parts[i] = PLACEHOLDERS[tokens.kind[i]] or text:sub(tokens.start[i] + 1, tokens.stop[i])
  end
  return table.concat(parts, " ")
end

-- The text is sent with a stray bracket after it, so it can never run. A server reports only the first syntax error:
-- if that is the bracket, it has parsed all that comes before.
local function server_parses(dispatcher, source, text)
  local sql = without_literals(text) .. " ; )"
  local _, failure = pcall(dispatcher.run, dispatcher, { { source = source, sql = sql } })
  local characters = select(2, sql:gsub("[^\128-\191]", ""))
  return errors.is(failure) and failure.sqlstate == errors.sqlstate.syntax and failure.position == characters
end

local function is_ungrammatical(text, failure)
  if not errors.is(failure) or failure.sqlstate ~= errors.sqlstate.syntax or failure.source then return false end
  return pcall(parse.tokens, text) and not pcall(parse.statement, text)
end

---@param call moonshard.Execution
---@param failure any what planning the call raised
---@return any failure a refusal if the default source can parse what the engine cannot, else the same one
function newer_syntax.explain(call, failure)
  local session = call.session --[[@as moonshard.Session]]
  if not is_ungrammatical(call.request.text, failure) then return failure end
  if not server_parses(session.dispatcher, session.generation.rules.default_source, call.request.text) then
    return failure
  end
  local refusal = errors.new(errors.sqlstate.refused,
    ("the server knows this syntax, but moonshard was built with the grammar of PostgreSQL %d: "
      .. "write the statement as that version would take it (%s)"):format(parse.version, failure.message))
  refusal.position = failure.position
  return refusal
end

return newer_syntax
