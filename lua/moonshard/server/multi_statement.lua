-- A text of several statements, such as `INSERT ...; SELECT ...`, for callers that answer each by itself.
local parse = require "moonshard.ffi.parse"
local shape = require "moonshard.ffi.shape"
local transaction = require "moonshard.server.transaction"

local multi_statement = {}

---@param text string
---@return boolean
function multi_statement.has_several(text)
  local first = text:find(";", 1, true)
  return first ~= nil and first < #text and shape.try_scan(text) and shape.state.statements > 1
end

---As in PostgreSQL, statements outside a transaction block commit or fail together. So each is given with a block
---open, and the caller ends an implicit one after the last.
---@param session moonshard.Session
---@param text string
---@return fun(): string?, string?, boolean? iterator gives a statement, the text before it, and whether it is the last
function multi_statement.each(session, text)
  local spans, i = shape.split(text), 0
  -- A syntax error anywhere means that nothing runs.
  parse.statement(text)
  return function()
    i = i + 1
    local span = spans[i]
    if not span then return nil end
    transaction.begin_implicit(session)
    return text:sub(span.start + 1, span.stop), text:sub(1, span.start), i == #spans
  end
end

return multi_statement
