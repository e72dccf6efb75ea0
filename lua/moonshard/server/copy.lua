-- COPY FROM STDIN and COPY TO STDOUT, between a client's CopyData messages and the session.
local errors = require "moonshard.util.errors"
local parse = require "moonshard.ffi.parse"
local replies = require "moonshard.server.replies"
local wire = require "moonshard.ffi.wire"

local copy = {}

-- A shard would say so too, but only once the client had sent rows.
local function check_writable(session)
  local open = session.block and session.dispatcher.transaction
  if open and not open.failed and open.modes and open.modes.transaction_read_only == "on" then
    error(errors.new("25006", "cannot execute COPY FROM in a read-only transaction"), 0)
  end
end

local function copy_in(conversation, text)
  check_writable(conversation.session)
  local has_ended, stopped = false, nil
  local function next_chunk()
    while not has_ended do
      local type, body = conversation:read()
      if type == "d" then return body end
      -- Flush and Sync mean nothing here: libpq sends Sync after Execute before it knows that this is a COPY.
      has_ended = type ~= "H" and type ~= "S"
      if type == "f" then
        stopped = errors.new(errors.sqlstate.timeout, "COPY from stdin failed: " .. body:sub(1, -2))
      elseif has_ended and type ~= "c" then
        stopped = errors.new(errors.sqlstate.protocol_violation, type
          and ("unexpected message type 0x%02X during COPY from stdin"):format(type:byte())
          or "the client left during COPY from stdin")
      end
    end
    return nil, stopped and stopped.message
  end
  local ok, answer = conversation.session:try_copy_from(text, next_chunk, function(format)
    conversation:confirm()
    replies.copy_response(conversation.output, "G", format)
    conversation:flush()
  end)
  if not ok then error(stopped or answer, 0) end
  return answer.affected_rows
end

-- The last byte of the binary row or trailer at `at`, which the header may precede.
local function binary_row_end(chunk, at)
  if chunk:sub(at, at + 5) == "PGCOPY" then at = at + 19 end
  local high, low = chunk:byte(at, at + 1)
  if not low or high == 255 then return #chunk end
  at = at + 2
  for _ = 1, high * 256 + low do
    local a, b, c, d = chunk:byte(at, at + 3)
    at = at + 4 + (a == 255 and 0 or ((a * 256 + b) * 256 + c) * 256 + d)
  end
  return at - 1
end

local function line_end(chunk, at)
  return chunk:find("\n", at, true) or #chunk
end

-- In CSV, a line break between quotes belongs to the value.
local function csv_row_end(options)
  local quote = options.quote or '"'
  local escape = options.escape or quote
  local special = "[\n" .. (quote .. escape):gsub("%W", "%%%0") .. "]"
  return function(chunk, at)
    local is_quoted = false
    while true do
      at = chunk:find(special, at)
      if not at then return #chunk end
      local found = chunk:sub(at, at)
      if found == "\n" and not is_quoted then return at end
      if found == quote then is_quoted = not is_quoted elseif is_quoted and found == escape then at = at + 1 end
      at = at + 1
    end
  end
end

local function options_of(node)
  local options = {}
  for _, option in ipairs(node.options or {}) do
    local given = option.DefElem
    options[given.defname] = given.arg and given.arg.String and given.arg.String.sval
  end
  return options
end

-- Clients count on one row in each CopyData message.
local function copy_out(conversation, text, node)
  local output, options, header, row_end = conversation.output, options_of(node), "", line_end
  local function start(format)
    conversation:confirm()
    replies.copy_response(output, "H", format)
    row_end = format.binary and binary_row_end or options.format == "csv" and csv_row_end(options) or line_end
    header = format.binary and "due" or ""
  end
  local function write(chunk)
    -- The binary header goes with the first row.
    if header == "due" then
      header = chunk
      return
    end
    local at = 1
    chunk, header = header .. chunk, ""
    while at <= #chunk do
      local stop = row_end(chunk, at)
      wire.frame(output, "d", chunk:sub(at, stop))
      at = stop + 1
    end
    conversation:flush_if_full()
  end
  local outcome, message, sqlstate = conversation.session:copy_to(text, write, start)
  if not outcome then error(errors.new(assert(sqlstate), assert(message)), 0) end
  output:put(replies.COPY_DONE)
  return outcome.affected_rows
end

---@param conversation moonshard.Conversation
---@param text string a COPY statement
---@return string tag
function copy.run(conversation, text)
  local node = parse.statement(text)[1].stmt.CopyStmt
  return ("COPY %d"):format(node.is_from and copy_in(conversation, text) or copy_out(conversation, text, node))
end

return copy
