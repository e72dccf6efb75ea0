-- Converts a client certificate and its key into plain PEM, which both hosts and libpq can read.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"

local certificate = {}

local REASONS = {
  [core.MS_CERTIFICATE_NO_KEY] = "there is no private key in PEM, DER or PKCS #12 form, or sslpassword is wrong",
  [core.MS_CERTIFICATE_NONE] = "there is no certificate in PEM or DER form",
  [core.MS_CERTIFICATE_MISMATCH] = "the key is not the certificate's",
  [core.MS_CERTIFICATE_SIZE] = "it is too large",
}

---@class moonshard.CertificatePem
---@field chain string the certificate, and then any intermediate ones
---@field key string not encrypted

---@param chain string
---@param key string
---@param password? string
---@return moonshard.CertificatePem? pem
---@return string? why
function certificate.to_pem(chain, key, password)
  local capacity = 2 * (#chain + #key) + 1024
  local out = ffi.new("char[?]", capacity)
  local length = core.ms_certificate_to_pem(chain, #chain, key, #key, password or "", out, capacity)
  if length <= 0 then return nil, REASONS[length] end
  local key_pem, chain_pem = ffi.string(out, length):match "^(.-END PRIVATE KEY%-+\n)(.*)$"
  return { chain = chain_pem, key = key_pem }
end

return certificate
