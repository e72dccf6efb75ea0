-- Digests, ciphers and text encodings. Each function gives nil for input that it cannot take.
-- Plugins get this table as `plugin.crypto`, so its functions are public.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"

local cipher = {}

local SPARE = core.MS_DIGEST_MAX

local function finish(out, length)
  return length >= 0 and ffi.string(out, length) or nil
end

local function buffer_for(bytes)
  return ffi.new("uint8_t[?]", 2 * #bytes + SPARE)
end

---@param name string such as "SHA256"
---@param bytes string
---@param key? string makes it an HMAC
---@return string?
function cipher.digest(name, bytes, key)
  local out = buffer_for("")
  return finish(out, core.ms_cipher_digest(name, key, key and #key or 0, bytes, #bytes, out))
end

---@param name string such as "AES-128-ECB"
---@param key string 16 bytes
---@param iv? string 16 bytes
---@param encrypts boolean
---@param bytes string?
---@return string?
function cipher.block(name, key, iv, encrypts, bytes)
  assert(#key == core.MS_CIPHER_BLOCK and #(iv or key) == core.MS_CIPHER_BLOCK)
  if not bytes then return nil end
  local out = buffer_for(bytes)
  return finish(out, core.ms_cipher_block(name, key, iv, encrypts, bytes, #bytes, out))
end

local function sealing(run)
  return function(key, bytes)
    assert(#key == core.MS_SEAL_KEY)
    local out = bytes and buffer_for(bytes)
    return bytes and finish(out, run(key, bytes, #bytes, out))
  end
end

local function coding(run)
  return function(bytes)
    local out = bytes and buffer_for(bytes)
    return bytes and finish(out, run(bytes, #bytes, out))
  end
end

cipher.seal, cipher.open = sealing(core.ms_cipher_seal), sealing(core.ms_cipher_open)
cipher.to_base64, cipher.from_base64 = coding(core.ms_cipher_to_base64), coding(core.ms_cipher_from_base64)
cipher.from_hex = coding(core.ms_cipher_from_hex)

local to_upper_hex = coding(core.ms_cipher_to_hex)

---@param bytes string?
---@return string? hex in lower case
function cipher.to_hex(bytes)
  return bytes and to_upper_hex(bytes):lower()
end

return cipher
