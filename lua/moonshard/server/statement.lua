-- A statement that Parse has made: its description, and what Bind makes of its values and formats.
local errors = require "moonshard.util.errors"
local null = require "moonshard.util.null"
local shape = require "moonshard.ffi.shape"

local statements = {}

-- text, text[] and varchar
local IS_TEXT = { [25] = true, [1009] = true, [1043] = true }

---Those with names are in `session.prepared`, beside the ones of SQL's PREPARE.
---@class moonshard.ClientStatement
---@field text string
---@field declared? integer[] the types that Parse gave, with 0 for one that is left open
---@field types? integer[] those of all its parameters, once it is described
---@field columns? moonshard.ResultColumn[] once it is described or has run, if it gives rows
---@field described? moonshard.ResultColumn[] those of its description, which also name their tables
---@field made_at? number by the host's clock, if it has a name
---@field only_reads? boolean once it is described, if it is a query or a write: running it has no effect

local function chosen_types(list)
  local types
  for i, oid in ipairs(list or {}) do
    if oid ~= 0 then
      types = types or {}
      types[i] = oid
    end
  end
  return types
end

---Has a server check the statement, and fills in `types` and `columns`.
---@param statement moonshard.ClientStatement
---@param session moonshard.Session
function statements.describe(statement, session)
  if statement.types then return end
  local columns, types, plan = session:describe(statement.text, chosen_types(statement.declared))
  types = table.move(types, 1, #types, 1, {})
  for i, oid in ipairs(statement.declared or {}) do types[i] = oid ~= 0 and oid or types[i] or 0 end
  statement.columns, statement.described, statement.types = columns, columns, types
  statement.only_reads = plan and plan.kind == "read" and not (plan.may_write or plan.locks)
end

---@param statement moonshard.ClientStatement
---@return boolean may_be one that has an effect and also gives rows, such as INSERT ... RETURNING
function statements.writes_and_returns(statement)
  if statement.only_reads ~= nil then return not statement.only_reads and statement.columns ~= nil end
  return statement.text:find "[Rr][Ee][Tt][Uu][Rr][Nn][Ii][Nn][Gg]" ~= nil
end

---@param codes integer[] the format codes of a Bind: one for all, or one for each
---@param count integer
---@param what string
---@return boolean[]? is_binary nil if all are text
function statements.formats(codes, count, what)
  if #codes > 1 and #codes ~= count then
    errors.raise("protocol_violation", "bind message has %d formats for %d %s", #codes, count, what)
  end
  local is_binary, has_binary = {}, false
  for i = 1, count do
    local code = codes[i] or codes[1]
    if code > 1 then errors.raise("bad_parameter", "unsupported format code: %d", code) end
    is_binary[i], has_binary = code == 1, has_binary or code == 1
  end
  return has_binary and is_binary or nil
end

-- Clients send the same unnamed statement again and again, so the last scan is remembered.
local scanned_text, scanned_count = "", 0

local function highest_parameter(text)
  if text ~= scanned_text then
    scanned_text, scanned_count = text, shape.try_scan(text) and shape.state.max_param or 0
  end
  return scanned_count
end

local function count_of(statement)
  if statement.types then return #statement.types end
  return math.max(statement.declared and #statement.declared or 0, highest_parameter(statement.text))
end

---@param statement moonshard.ClientStatement
---@param values any[] those of a Bind
local function check_count(statement, values)
  if #values == count_of(statement) then return end
  errors.raise("protocol_violation", "bind message supplies %d parameters, but the prepared statement requires %d",
    #values, count_of(statement))
end
statements.check_count = check_count

local function decode_binary(statement, session, values, is_binary)
  local binary = {}
  for i, value in ipairs(values) do
    binary[i] = is_binary[i] and value ~= null and value or nil
    if binary[i] and (statement.declared and statement.declared[i] or 0) == 0 then
      statements.describe(statement, session)
    end
  end
  if not next(binary) then return end
  local texts = session:from_binary(binary, statement.types or statement.declared)
  for i in pairs(binary) do values[i] = texts[i] end
end

---Turns the values of a Bind into the parameters of the statement, in place.
---@param statement moonshard.ClientStatement
---@param session moonshard.Session
---@param values any[]
---@param codes? integer[]
---@return table<integer, integer>? types for the servers
function statements.bind(statement, session, values, codes)
  local declared = statement.declared
  -- Only a server can tell whether `$1` is a parameter: in CREATE FUNCTION it is not.
  if #values ~= count_of(statement) then statements.describe(statement, session) end
  if statement.types then check_count(statement, values) end
  local is_binary = codes and statements.formats(codes, #values, "parameters")
  if is_binary then decode_binary(statement, session, values, is_binary) end
  if not declared then return nil end
  -- Parse may declare more parameters than the text uses.
  if #values == #declared then
    for i = #values, highest_parameter(statement.text) + 1, -1 do values[i] = nil end
  end
  return chosen_types(declared)
end

---Has a server read the values of a Bind, without running the statement. A bad one is raised.
---@param statement moonshard.ClientStatement
---@param session moonshard.Session
---@param values any[] as `bind` left them
function statements.check_values(statement, session, values)
  local types = assert(statement.types)
  local tests, checked, checked_types = {}, {}, {}
  for i, value in ipairs(values) do
    -- Any text is valid. It may also be meant for an encrypted column, and then no server must see it.
    if value ~= null and not IS_TEXT[types[i]] then
      local number = #tests + 1
      tests[number], checked[number], checked_types[number] = ("$%d IS NULL"):format(number), value, types[i]
    end
  end
  if tests[1] then session:cursor("SELECT " .. table.concat(tests, " OR "), false, checked, checked_types) end
end

---A client that has been told a statement's columns would misread others, as after ALTER TABLE.
---@param statement moonshard.ClientStatement
---@param columns moonshard.ResultColumn[] those of a run
function statements.check_columns(statement, columns)
  local known = statement.columns or columns
  local is_same = #known == #columns
  for i = 1, is_same and known ~= columns and #known or 0 do is_same = is_same and known[i].type == columns[i].type end
  if is_same then
    statement.columns = columns
    return
  end
  local failure = errors.new(errors.sqlstate.refused, "cached plan must not change result type")
  -- JDBC and asyncpg prepare the statement again when they see this routine.
  failure.reported = { R = "RevalidateCachedQuery" }
  error(failure, 0)
end

return statements
