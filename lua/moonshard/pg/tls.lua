-- What a data source's sslmode asks for, and the exchange that switches a new connection to TLS.
local certificates = require "moonshard.ffi.certificate"

local tls = {}

local SSL_REQUEST = "\0\0\0\8\4\210\22\47"
local MOST_FILE_BYTES = 2 ^ 20

---@class moonshard.TlsOptions
---@field host string for SNI, unless it is an address
---@field verifies_chain boolean
---@field verifies_name boolean
---@field root_file? string the only authorities to trust; nil for the host's own
---@field certificate? moonshard.CertificatePem the client's

---@class moonshard.ClientCertificate
---@field file string
---@field key_file string
---@field password? string
---@field as_loaded? moonshard.CertificatePem what the files held when the rules were loaded

---@alias moonshard.Transport "plain"|"offer"|"demand"

local ATTEMPTS = { disable = { "plain" }, allow = { "plain", "demand" }, prefer = { "offer", "plain" } }
local DEMAND = { "demand" }

---As in libpq, a Unix socket never uses TLS.
---@param source moonshard.Source
---@return moonshard.Transport[] attempts in order
function tls.attempts(source)
  local mode = source.host:sub(1, 1) ~= "/" and source.options.sslmode or "disable"
  return ATTEMPTS[mode] or DEMAND
end

-- Opening an encrypted key is slow on purpose, so each certificate's last conversion is kept.
---@type table<moonshard.ClientCertificate, { chain: string, key: string, pem: moonshard.CertificatePem }>
local converted = setmetatable({}, { __mode = "k" })

local function read_file(path)
  local file, why = io.open(path, "rb")
  if not file then return nil, why end
  local text = file:read(MOST_FILE_BYTES)
  file:close()
  return text or ""
end

---Reads the files anew, so that a renewed certificate needs no reload. If they are of no use, as between the renewal
---of the one and of the other, it gives what they held before.
---@param certificate moonshard.ClientCertificate
---@return moonshard.CertificatePem? pem
---@return string? why
function tls.read_certificate(certificate)
  local chain, no_chain = read_file(certificate.file)
  local key, no_key = read_file(certificate.key_file)
  local last, pem, why = converted[certificate], nil, no_chain or no_key
  if last and last.chain == chain and last.key == key then return last.pem end
  if chain and key then
    pem, why = certificates.to_pem(chain, key, certificate.password)
    if pem then converted[certificate] = { chain = chain, key = key, pem = pem } end
  end
  pem = pem or last and last.pem or certificate.as_loaded
  if pem then return pem end
  return nil, ("cannot use the client certificate %s with the key %s: %s")
    :format(certificate.file, certificate.key_file, why)
end

local function options_of(source)
  local mode, root = source.options.sslmode, source.options.sslrootcert
  -- As in libpq, naming an authority makes `require` check it.
  local verifies = mode == "verify-ca" or mode == "verify-full" or mode == "require" and root ~= nil
  return {
    host = source.host, verifies_chain = verifies, verifies_name = mode == "verify-full",
    root_file = verifies and root ~= "system" and root or nil,
  }
end

---@param socket moonshard.Socket
---@param source moonshard.Source
---@param transport "offer"|"demand"
---@param deadline number
---@return boolean? secured nil if the socket is now useless
---@return string? why
---@return boolean? in_handshake
function tls.negotiate(socket, source, transport, deadline)
  local answer, why = socket:send(SSL_REQUEST, deadline)
  if not answer then return nil, why end
  local reply
  reply, why = socket:receive(deadline)
  if not reply then return nil, why end
  if reply == "N" and transport == "offer" then return false end
  if reply == "N" then return nil, "the server does not offer TLS, which sslmode demands" end
  -- Bytes after the S, or the text of an error, could come from anyone.
  if reply ~= "S" then return nil, "the server gave no proper answer to the request for TLS" end
  local options = options_of(source)
  if source.certificate then
    options.certificate, why = tls.read_certificate(source.certificate)
    if not options.certificate then return nil, why end
  end
  answer, why = socket:start_tls(options, deadline)
  if answer then return true end
  return nil, why == "timeout" and why or "TLS failed: " .. tostring(why), true
end

return tls
