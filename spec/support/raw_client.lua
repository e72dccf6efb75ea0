-- A client of PostgreSQL's protocol that sends whatever it is told to, one step at a time.
local assert = require "luassert"
local host = require "moonshard.standalone.host"
local int32 = require "moonshard.server.int32"
local scram = require "moonshard.ffi.scram"

local VERSION_3 = 0x30000

local function message(kind, body)
  return kind .. int32.encode(#body + 4) .. body
end

local Raw = {}
Raw.__index = Raw

local function connect(port)
  return setmetatable({ socket = assert(host.connect("127.0.0.1", port, host.now() + 30)), bytes = "" }, Raw)
end

function Raw:send(bytes)
  assert(self.socket:send(bytes))
  return self
end

-- Nil once the server has closed the connection.
function Raw:take(count)
  while #self.bytes < count do
    local more, why = self.socket:receive(host.now() + 30)
    assert(why ~= "timeout", "the server does not answer")
    if not more then return nil end
    self.bytes = self.bytes .. more
  end
  local taken = self.bytes:sub(1, count)
  self.bytes = self.bytes:sub(count + 1)
  return taken
end

function Raw:read()
  local header = self:take(5)
  if header then return header:sub(1, 1), self:take(int32.decode(header:sub(2)) - 4) end
end

-- Reads up to ReadyForQuery or the end, and gives the SQLSTATE of an error, or else "ok" or "closed".
function Raw:outcome()
  local sqlstate
  while true do
    local kind, body = self:read()
    if kind == "K" then self.key = body end
    if kind == "E" then sqlstate = body:match "%zC(%w+)" end
    if not kind or kind == "Z" then return sqlstate or kind and "ok" or "closed" end
  end
end

function Raw:query(sql)
  return self:send(message("Q", sql .. "\0")):outcome()
end

function Raw:start(user, version, extra, database)
  local parameters = "user\0" .. user .. "\0database\0" .. (database or "tracker") .. "\0" .. (extra or "") .. "\0"
  return self:send(message("", int32.encode(version or VERSION_3) .. parameters))
end

function Raw:challenge()
  assert.same({ "R", "\0\0\0\10SCRAM-SHA-256\0\0" }, { self:read() })
  self:send(message("p", "SCRAM-SHA-256\0" .. int32.encode(11) .. "n,,n=,r=abc"))
  return select(2, self:read()):sub(5)
end

function Raw:prove(password)
  local challenge = self:challenge()
  local nonce, salt, iterations = challenge:match "^r=(.*),s=(.*),i=(%d+)$"
  local final = "c=biws,r=" .. nonce
  local proof = scram.prove(password or "secret", salt, tonumber(iterations),
    "n=,r=abc," .. challenge .. "," .. final)
  return self:send(message("p", final .. ",p=" .. proof)):outcome()
end

return { connect = connect, message = message }
