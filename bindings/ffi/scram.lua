-- The cryptography of SCRAM-SHA-256 and MD5 authentication.
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local scram = {}

---@return string
function scram.nonce()
  local out = ffi.new("char[?]", core.MS_SCRAM_NONCE_SIZE)
  if not core.ms_scram_nonce(out) then errors.raise("system", "OpenSSL has no random bytes") end
  return ffi.string(out)
end

---@param password string
---@param salt string in base64
---@param iterations number
---@param transcript string the RFC's AuthMessage
---@return string? proof in base64; nil if the salt or the count is unusable
---@return ffi.cdata*? keys for `scram.verify`
function scram.prove(password, salt, iterations, transcript)
  local keys = ffi.new("ms_scram_keys") --[[@as any]]
  if not core.ms_scram_prove(password, salt, iterations, transcript, keys) then return nil end
  return ffi.string(keys.client_proof), keys
end

---@param keys ffi.cdata*?
---@param signature string in base64
---@return boolean
function scram.verify(keys, signature)
  return keys ~= nil and core.ms_scram_verify(keys, signature, #signature)
end

---What a server keeps of a password. The salt and the keys are in base64.
---@class moonshard.ScramVerifier
---@field iterations integer
---@field salt string
---@field stored_key string
---@field server_key string

---@param password string
---@param salt string in base64
---@param iterations integer
---@return moonshard.ScramVerifier
function scram.derive(password, salt, iterations)
  local keys = ffi.new("ms_scram_verifier") --[[@as any]]
  if not core.ms_scram_derive(password, salt, iterations, keys) then errors.raise("system", "OpenSSL made no key") end
  return { iterations = iterations, salt = salt, stored_key = ffi.string(keys.stored_key),
    server_key = ffi.string(keys.server_key) }
end

---@param verifier moonshard.ScramVerifier
---@param transcript string the RFC's AuthMessage
---@param proof string the client's, in base64
---@return string? signature the server's, in base64; nil if the proof is wrong
function scram.check(verifier, transcript, proof)
  local out = ffi.new("char[?]", core.MS_SCRAM_DIGEST_SIZE)
  if not core.ms_scram_check(verifier.stored_key, verifier.server_key, transcript, proof, out) then return nil end
  return ffi.string(out)
end

---@param user string
---@param password string
---@param salt string 4 bytes
---@return string
function scram.md5(user, password, salt)
  assert(#salt == 4, "an MD5 salt has 4 bytes")
  local out = ffi.new("char[?]", core.MS_SCRAM_MD5_SIZE)
  if not core.ms_scram_md5(user, password, salt, out) then errors.raise("system", "OpenSSL does not offer MD5") end
  return ffi.string(out)
end

return scram
