-- What a data source's sslmode asks for, and the exchange that switches a new connection to TLS.
local tls = {}

local SSL_REQUEST = "\0\0\0\8\4\210\22\47"

---@class moonshard.TlsOptions
---@field host string for SNI, unless it is an address
---@field verifies_chain boolean
---@field verifies_name boolean
---@field root_file? string the only authorities to trust; nil for the host's own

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
  answer, why = socket:start_tls(options_of(source), deadline)
  if answer then return true end
  return nil, why == "timeout" and why or "TLS failed: " .. tostring(why), true
end

return tls
