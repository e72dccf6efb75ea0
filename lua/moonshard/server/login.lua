-- A connection's first messages: requests for encryption, the start-up packet, and SCRAM-SHA-256 (RFC 5802).
-- A refusal is raised, and the caller sends it as FATAL.
local errors = require "moonshard.util.errors"
local int32 = require "moonshard.server.int32"
local scram = require "moonshard.ffi.scram"
local wire = require "moonshard.ffi.wire"

local login = {}

local VERSION_3, CANCEL_REQUEST, SSL_REQUEST, GSS_REQUEST = 0x30000, 80877102, 80877103, 80877104
local AUTHENTICATED, SASL, SASL_CONTINUE, SASL_FINAL = 0, 10, 11, 12
local MECHANISM = "SCRAM-SHA-256"
-- How a client says that it uses no channel binding, and the same in base64, as its last message repeats it.
local NO_BINDING = { ["n,,"] = "biws", ["y,,"] = "eSws" }

local function violation(message)
  errors.raise("protocol_violation", "%s", message)
end

local function answer_encryption(client, context)
  -- Bytes that came before the handshake must not pass for encrypted ones.
  if context and #client.input > 0 then violation "received unencrypted data after SSL request" end
  client.output:put(context and "S" or "N")
  if client:flush() and context and not client.stream:start_tls(context, client.deadline) then client.is_gone = true end
end

local function read_parameters(client, version, body)
  local major, minor = bit.rshift(version, 16), bit.band(version, 0xffff)
  if major ~= 3 then errors.refuse("unsupported frontend protocol %d.%d: server supports 3.0 to 3.0", major, minor) end
  local parameters, extensions = client.parameters, {}
  for name, value in body:gmatch "(%Z+)%z(%Z*)%z" do
    if name:find "^_pq_%." then extensions[#extensions + 1] = name .. "\0" else parameters[name] = value end
  end
  if minor > 0 or extensions[1] then
    wire.frame(client.output, "v", int32.encode(VERSION_3) .. int32.encode(#extensions) .. table.concat(extensions))
  end
  if (parameters.user or "") == "" then
    error(errors.new("28000", "no PostgreSQL user name specified in startup packet"), 0)
  end
  if (parameters.database or "") == "" then parameters.database = parameters.user end
end

---Reads up to the start-up packet, and fills in `client.parameters`.
---@param client moonshard.Client
---@param tls_context? any
---@return "login"|"cancel"|nil purpose nil if the client has left
---@return string? key what a request to cancel names
function login.open(client, tls_context)
  local was_asked = {}
  while true do
    local code, body = client:read_startup()
    if not code then return nil end
    if code == CANCEL_REQUEST then return "cancel", body end
    if code ~= SSL_REQUEST and code ~= GSS_REQUEST or was_asked[code] or client.stream.is_secure then
      read_parameters(client, code, body)
      return "login"
    end
    was_asked[code] = true
    answer_encryption(client, code == SSL_REQUEST and client.stream.address and tls_context)
  end
end

local function ask(client, step, text)
  wire.frame(client.output, "R", int32.encode(step) .. text)
  client:flush()
  local kind, body = client:read()
  if kind and kind ~= "p" then violation(("expected SASL response, got message type %d"):format(kind:byte())) end
  return kind and body
end

---@param client moonshard.Client
---@param users moonshard.Users
---@return moonshard.User? user nil if the client has left, as psql does to ask for the password
function login.authenticate(client, users)
  local name = client.parameters.user
  local user, verifier = users:find(name, client.stream.address)
  local initial = ask(client, SASL, MECHANISM .. "\0\0")
  if not initial then return nil end
  local mechanism, length, first = initial:match "^(%Z*)%z(....)(%Z*)$"
  if mechanism ~= MECHANISM then violation "client selected an invalid SASL authentication mechanism" end
  local binding, first_bare = NO_BINDING[first:sub(1, 3)], first:sub(4)
  local nonce = first_bare:match "^n=[^,]*,r=([!-+\45-~]+)"
  if not (binding and nonce) or int32.decode(length) ~= #first then violation "malformed SCRAM message" end

  nonce = nonce .. scram.nonce()
  local challenge = ("r=%s,s=%s,i=%d"):format(nonce, verifier.salt, verifier.iterations)
  local final = ask(client, SASL_CONTINUE, challenge)
  if not final then return nil end
  local final_bare, proof = final:match "^(%Z*),p=([%w+/=]+)$"
  local expected = ("c=%s,r=%s,"):format(binding, nonce)
  if not final_bare or (final_bare .. ","):sub(1, #expected) ~= expected then violation "malformed SCRAM message" end
  local signature = scram.check(verifier, first_bare .. "," .. challenge .. "," .. final_bare, proof)
  if not (signature and user) then
    errors.raise("bad_password", 'password authentication failed for user "%s"', name)
  end
  wire.frame(client.output, "R", int32.encode(SASL_FINAL) .. "v=" .. signature)
  wire.frame(client.output, "R", int32.encode(AUTHENTICATED))
  return user
end

return login
