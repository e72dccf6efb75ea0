-- Answers a server's request for a password: SCRAM-SHA-256, MD5 or clear text.
local scram = require "moonshard.ffi.scram"

local auth = {}

local OK, CLEAR_TEXT, MD5, SASL, SASL_CONTINUE, SASL_FINAL = 0, 3, 5, 10, 11, 12
local MECHANISM = "SCRAM-SHA-256"
-- No channel binding; `biws` is the same in base64.
local GS2_HEADER, GS2_HEADER_BASE64 = "n,,", "biws"

---@param channel moonshard.Channel
---@return integer request
---@return string data
local function receive_request(channel)
  local type, body = channel:receive(-1)
  if type == "E" then error(channel:server_error(body), 0) end
  if type ~= "R" or #body < 4 or body:sub(1, 3) ~= "\0\0\0" then channel:unexpected(type) end
  return body:byte(4), body:sub(5)
end

local function expect(channel, wanted)
  local request, data = receive_request(channel)
  if request ~= wanted then channel:fail("protocol_violation", "the server skipped a step of authentication") end
  return data
end

local function exchange_scram(channel, password)
  local nonce = scram.nonce()
  -- PostgreSQL takes the user's name from the start-up message.
  local client_first = "n=,r=" .. nonce
  local opening = GS2_HEADER .. client_first
  channel:send("p", MECHANISM .. "\0" .. string.char(0, 0, 0, #opening) .. opening)

  local server_first = expect(channel, SASL_CONTINUE)
  local joint_nonce, salt, iterations = server_first:match("^r=([^,%z]+),s=([%w+/=]+),i=(%d+)$")
  if not joint_nonce or #joint_nonce <= #nonce or joint_nonce:sub(1, #nonce) ~= nonce then
    channel:fail("protocol_violation", "the server sent a malformed SCRAM challenge")
  end
  local client_final = ("c=%s,r=%s"):format(GS2_HEADER_BASE64, joint_nonce)
  local transcript = client_first .. "," .. server_first .. "," .. client_final
  local proof, keys = scram.prove(password, salt, tonumber(iterations) or 0, transcript)
  if not proof then channel:fail("protocol_violation", "the server's SCRAM salt or iteration count is unusable") end
  channel:send("p", client_final .. ",p=" .. proof)

  if not scram.verify(keys, expect(channel, SASL_FINAL):match("^v=(.*)$") or "") then
    channel:fail("cannot_connect", "the server could not prove that it knows the password")
  end
end

---Follows the start-up message, and returns once the server has accepted the user.
---@param channel moonshard.Channel
---@param user string
---@param password? string
function auth.authenticate(channel, user, password)
  local request, data = receive_request(channel)
  if request == OK then return end
  local is_scram = request == SASL and ("\0" .. data):find("\0" .. MECHANISM .. "\0", 1, true)
  if not (is_scram or request == MD5 and #data == 4 or request == CLEAR_TEXT) then
    channel:fail("cannot_connect", "the server wants an unsupported kind of authentication (code %d)", request)
  end
  if not password or password == "" then
    return channel:fail("bad_password", 'the server wants a password for user "%s", and the rules give none', user)
  end
  if is_scram then
    exchange_scram(channel, password)
  else
    channel:send("p", (request == MD5 and scram.md5(user, password, data) or password) .. "\0")
  end
  expect(channel, OK)
end

return auth
