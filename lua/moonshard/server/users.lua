-- Finds the user that a client claims to be, and the SCRAM verifier that its proof must match.
local hmac = require "openssl.hmac"
local rand = require "openssl.rand"
local scram = require "moonshard.ffi.scram"

local users = {}

-- PostgreSQL's.
local ITERATIONS = 4096
-- Made before the workers start, so that all of them give one name the same salt.
local SALT_KEY = rand.bytes(32)
local BASE64 = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
local IS_LOOPBACK = { ["127.0.0.1"] = true, ["::1"] = true }

-- Sixteen bytes in base64, as PostgreSQL's salts are. It depends only on the name, so asking twice does not show
-- whether the user exists.
local function salt_for(name)
  local digest, digits = hmac.new(SALT_KEY, "sha256"):final(name), {}
  for i = 1, 22 do
    local value = bit.band(digest:byte(i), i < 22 and 63 or 48)
    digits[i] = BASE64:sub(value + 1, value + 1)
  end
  return table.concat(digits) .. "=="
end

local function is_from(host, address)
  if not host then return true end
  if host == "localhost" then return not address or IS_LOOPBACK[address] end
  local pattern = host:lower():gsub("%p", function(mark) return mark == "%" and ".*" or "%" .. mark end)
  return address and address:find("^" .. pattern .. "$")
end

---@class moonshard.Users
---@field private list moonshard.User[]
---@field private verifiers moonshard.ScramVerifier[]
---@field private decoy moonshard.ScramVerifier of a password that nobody knows
local Users = {}
Users.__index = Users

---Hashes all the passwords now. Doing so at log-in would show, by the time taken, which users exist.
---@param list moonshard.User[]
---@return moonshard.Users
function users.new(list)
  local verifiers = {}
  for i, user in ipairs(list) do
    verifiers[i] = user.verifier or scram.derive(assert(user.password), salt_for(user.name), ITERATIONS)
  end
  local decoy = scram.derive(scram.nonce(), salt_for "", 1)
  return setmetatable({ list = list, verifiers = verifiers, decoy = decoy }, Users)
end

---@param name string
---@param address? string the client's; nil on a Unix socket
---@return moonshard.User? user the first that has this name and allows this address
---@return moonshard.ScramVerifier verifier if there is no such user, one that looks real and that no password matches
function Users:find(name, address)
  local found, verifier = nil, { iterations = ITERATIONS, salt = salt_for(name), stored_key = self.decoy.stored_key,
    server_key = self.decoy.server_key }
  for i, user in ipairs(self.list) do
    if not found and user.name == name and is_from(user.host, address) then
      found, verifier = user, self.verifiers[i]
    end
  end
  return found, verifier
end

return users
