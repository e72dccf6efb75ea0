-- The messages that PostgreSQL's protocol lets a server send at odd moments, fed to a connection a byte at a time.
local connections = require "moonshard.pg.connection"

local function message(type, body)
  return type .. string.char(0, 0, 0, #(body or "") + 4) .. (body or "")
end

local function failure(sqlstate, rest)
  return message("E", "SERROR\0C" .. sqlstate .. "\0Mno\0" .. (rest or "") .. "\0")
end

local READY = message("Z", "I")
local GREETING = message("R", "\0\0\0\0") .. message("N", "SWARNING\0C01000\0Mhello\0\0")
  .. message("S", "client_encoding\0UTF8\0") .. message("S", "standard_conforming_strings\0on\0") .. READY
local BOUND = message "1" .. message "2"
local ONE_COLUMN, ROW = message("T", "\0\1x\0" .. ("\0"):rep(18)), message("D", "\0\1\0\0\0\1a")
local UNASKED = message("N", "SNOTICE\0C00000\0Mpsst\0\0") .. message("A", "\0\0\0\1news\0\0")
  .. message("S", "of_the_future\0on\0")

local function answered_by(bytes)
  local stream, at = GREETING .. bytes, 0
  local socket = { send = function() return true end, close = function() end }
  function socket.receive()
    at = at + 1
    if at > #stream then return nil, "closed" end
    return stream:sub(at, at)
  end
  local source = {
    name = "ds_0", host = "nowhere", port = 1, user = "u", options = {}, pool = { connect_timeout = 1 },
  }
  local connection = connections.open(source, { now = function() return 0 end, connect = function() return socket end })
  connection:queue "SELECT"
  connection:flush()
  return connection
end

describe("a connection", function()
  it("takes notices, notifications and unknown settings between any two messages", function()
    local messages = { "", message "1", message "2", ONE_COLUMN, ROW, ROW, message("C", "SELECT 2\0"), READY }
    local connection = answered_by(table.concat(messages, UNASKED))
    local reply = assert(connection:read())
    assert.same({ ROW, ROW, 2 }, { reply[1].bytes, reply[2].bytes, reply.count })
    assert.is_nil(connection:finish())
  end)

  it("takes the answer to an empty query", function()
    local connection = answered_by(BOUND .. message "n" .. message "I" .. READY)
    assert.equal("", assert(connection:read()).tag)
    assert.is_nil(connection:finish())
  end)

  it("stops at a suspended portal", function()
    local connection = answered_by(BOUND .. ONE_COLUMN .. ROW .. message "s" .. READY)
    assert.is_true(assert(connection:read()).unfinished)
    assert.is_nil(connection:finish())
  end)

  it("takes an error after some rows, with fields that it does not know and a translated severity", function()
    local connection = answered_by(BOUND .. ONE_COLUMN .. ROW
      .. message("E", "Mno\0!new\0C22012\0SFEHLER\0VERROR\0Dwhy\0Hhow\0P3\0\0") .. READY)
    local _, found = connection:read()
    assert.same({ "22012", "no", "why", "how", 3 },
      { found.sqlstate, found.message, found.detail, found.hint, found.position })
    assert.is_nil(connection:finish())
  end)

  it("takes any number of errors before ReadyForQuery, and reports the first", function()
    local connection = answered_by(BOUND .. message "n" .. message("C", "DELETE 1\0")
      .. failure "40001" .. failure "57014" .. READY)
    assert(connection:read())
    assert.equal("40001", connection:finish().sqlstate)
    assert.equal("idle", connection.status)
  end)

  for _, type in ipairs { "G", "H", "W" } do
    it("hangs up on the COPY response " .. type, function()
      local connection = answered_by(BOUND .. message "n" .. message(type, "\0\0\0"))
      assert.equal("0A000", select(2, pcall(connection.read, connection)).sqlstate)
      assert.is_true(connection:is_closed())
    end)
  end
end)
