-- A connection's methods that add requests to its pipeline. Nothing here does I/O.
local buffer = require "string.buffer"
local encoded = require "moonshard.pg.encoded"
local errors = require "moonshard.util.errors"
local value = require "moonshard.util.value"
local wire = require "moonshard.ffi.wire"

---@class moonshard.Requests
local Requests = {}

local NO_PARAMS, UNNAMED = {}, ""
local EXECUTE_ALL = "E\0\0\0\9\0\0\0\0\0"

-- Keeps the parameters' texts alive while C copies them.
local texts = {}
local digits = buffer.new()

local function check_param_count(count)
  if count <= wire.MAX_PARAMS then return count end
  errors.raise("limit_exceeded", "a statement has %d parameters; PostgreSQL takes at most 65535 (pass an array)", count)
end

local function queue_parse(output, name, sql, types)
  wire.parse(output, name, sql, types, types and check_param_count(table.maxn(types)) or 0)
end

-- Most keys are integers. A string made of each would be garbage at once.
local function text_of_only(parameter)
  if type(parameter) ~= "number" or not (parameter % 1 == 0 and parameter > 0 and parameter < 2 ^ 53) then
    return value.text(parameter)
  end
  return (digits:reset():putf("%d", parameter))
end

local function queue_bind(output, portal, name, params)
  local count = check_param_count(params.n or #params)
  local only = count == 1 and portal == UNNAMED and text_of_only(params[1])
  if only then return wire.bind_one(output, name, only) end
  for i = 1, count do texts[i] = value.text(params[i]) end
  wire.bind(output, portal, name, texts, count)
  for i = 1, count do texts[i] = nil end
end

---Adds a statement to the pipeline. If this raises, call `discard`.
---@param self moonshard.Connection
---@param sql string
---@param params? table values, with their count in `n` if any is nil; or with `is_binary`, as `wire.bind_binary` takes
---@param types? table<integer, integer>
---@param row_limit? integer stops after these, in a portal that lasts as long as the transaction
---@return string? portal its name
function Requests.queue(self, sql, params, types, row_limit)
  local output, portal = self.channel.output, UNNAMED
  if row_limit then
    self.portals = (self.portals or 0) + 1
    portal = "moonshard_" .. self.portals
  end
  self.asked = self.asked + 1
  local bytes = not (params or types or row_limit) and encoded.statement(sql)
  if bytes then
    output:put(bytes)
    return nil
  end
  queue_parse(output, UNNAMED, sql, types)
  if params and params.is_binary then
    wire.bind_binary(output, portal, params)
  else
    queue_bind(output, portal, UNNAMED, params or NO_PARAMS)
  end
  wire.describe(output, "P", portal)
  wire.execute(output, portal, row_limit or 0)
  return row_limit and portal
end

---Like `queue`, for an entry of `prepared`. If it fails before it runs, the failure is marked `can_retry`.
---@param self moonshard.Connection
---@param entry moonshard.Prepared
---@param sql string
---@param params? table
---@param types? table<integer, integer> for a new entry
---@param guard_sql? string for a new entry: it is stale once this query's columns change
function Requests.queue_prepared(self, entry, sql, params, types, guard_sql)
  local output, is_new = self.channel.output, not entry.columns
  self.asked = self.asked + 1
  self.due[self.asked] = entry
  if guard_sql then
    entry.guard = entry.name .. "_guard"
    queue_parse(output, entry.guard, guard_sql)
  end
  if entry.guard then wire.describe(output, "S", entry.guard) end
  if is_new then
    queue_parse(output, entry.name, sql, types)
  elseif not params or (params.n or #params) == 0 then
    entry.run = entry.run or encoded.run(entry.name)
    output:put(entry.run)
    return
  end
  queue_bind(output, UNNAMED, entry.name, params or NO_PARAMS)
  -- The server refuses a statement whose columns have changed, so they are asked for only once.
  if is_new then wire.describe(output, "P", UNNAMED) end
  output:put(EXECUTE_ALL)
end

---Like `queue`, but there is no reply to read: its failure is that of the next request.
---@param self moonshard.Connection
---@param sql string
---@param params? table
function Requests.queue_unread(self, sql, params)
  self:queue(sql, params)
  self.unread = self.unread or {}
  self.unread[self.asked] = true
end

---Like `queue`, for the rows of a cursor that is open on the server.
---@param self moonshard.Connection
---@param portal string its name
---@param row_limit? integer
---@param like? { sql: string, params: table?, types: table? } is not run, but gives the columns their names
function Requests.queue_cursor(self, portal, row_limit, like)
  local output = self.channel.output
  self.asked = self.asked + 1
  if like then
    queue_parse(output, UNNAMED, like.sql, like.types)
    queue_bind(output, UNNAMED, UNNAMED, like.params or NO_PARAMS)
  end
  wire.describe(output, "P", like and UNNAMED or portal)
  wire.execute(output, portal, row_limit or 0)
end

---Adds a request for more of a portal's rows.
---@param self moonshard.Connection
---@param portal string
---@param row_limit integer
function Requests.queue_fetch(self, portal, row_limit)
  wire.execute(self.channel.output, portal, row_limit)
end

---Has a portal closed ahead of the next request. There is no reply to read.
---@param self moonshard.Connection
---@param portal string
function Requests.queue_close(self, portal)
  wire.frame(self.channel.output, "C", "P" .. portal .. "\0")
end

---Has the server parse a statement, and so lock its tables, without running it. There is no reply to read:
---its failure is that of the next request.
---@param self moonshard.Connection
---@param sql string
function Requests.queue_analysis(self, sql)
  local bytes = encoded.analysis(sql)
  if bytes then self.channel.output:put(bytes) else queue_parse(self.channel.output, UNNAMED, sql) end
end

---Like `queue_analysis`, for an entry of `prepared`. It is bound and not run, so the server parses it again only if
---its tables have changed. A request must follow.
---@param self moonshard.Connection
---@param entry moonshard.Prepared
---@param sql string with no parameters
function Requests.queue_validation(self, entry, sql)
  local output = self.channel.output
  if not entry.columns then queue_parse(output, entry.name, sql) end
  entry.run = entry.run or encoded.bind(entry.name)
  output:put(entry.run)
  self.validated[self.asked + 1] = entry
end

---Adds a request for a statement's columns and parameter types, without running it.
---@param self moonshard.Connection
---@param sql string
---@param types? table<integer, integer>
function Requests.queue_description(self, sql, types)
  self.asked = self.asked + 1
  queue_parse(self.channel.output, UNNAMED, sql, types)
  wire.describe(self.channel.output, "S", UNNAMED)
end

---@param self moonshard.Connection
---@return integer bytes
function Requests.queued_size(self)
  return #self.channel.output
end

return Requests
