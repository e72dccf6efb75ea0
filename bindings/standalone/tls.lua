-- TLS for the standalone host's sockets: luaossl says what to verify, and cqueues moves the bytes.
local context = require "openssl.ssl.context"
local cqueues = require "cqueues"
local errno = require "cqueues.errno"
local pkey = require "openssl.pkey"
local ssl = require "openssl.ssl"
local store = require "openssl.x509.store"
local tasks = require "moonshard.standalone.tasks"
local verify_param = require "openssl.x509.verify_param"
local x509 = require "openssl.x509"
local x509_chain = require "openssl.x509.chain"

local tls = {}

local CHUNK_SIZE = 65536
local SYSTEM_SECONDS = 60

-- Reading the system's authorities takes tens of milliseconds.
local system, system_until = nil, 0

local function authorities(root_file)
  if root_file then return store.new():add(root_file) end
  if cqueues.monotime() >= system_until then
    system, system_until = store.new(), cqueues.monotime() + SYSTEM_SECONDS
    system:addDefaults()
  end
  return system
end

local function set_identity(settings, certificates, key_text)
  local chain, own = x509_chain.new(), nil
  for pem in certificates:gmatch "%-+BEGIN CERTIFICATE%-+.-%-+END CERTIFICATE%-+" do
    if own then chain:add(x509.new(pem)) else own = x509.new(pem) end
  end
  if not own then error("there is no PEM certificate in the first", 0) end
  local key = pkey.new(key_text)
  if key:toPEM "public" ~= own:getPublicKey():toPEM "public" then error("the key is not the certificate's", 0) end
  settings:setCertificate(own)
  settings:setCertificateChain(chain)
  settings:setPrivateKey(key)
end

local function new_session(options)
  local settings = context.new("TLS")
  settings:setOptions(context.OP_NO_SSLv3 + context.OP_NO_TLSv1 + context.OP_NO_TLSv1_1)
  settings:setVerify(options.verifies_chain and context.VERIFY_PEER or context.VERIFY_NONE)
  if options.verifies_chain then settings:setStore(authorities(options.root_file)) end
  if options.certificate then
    local is_set, why = pcall(set_identity, settings, options.certificate.chain, options.certificate.key)
    if not is_set then return nil, "cannot use the client certificate: " .. tostring(why) end
  end
  local host = options.host
  local is_address = host:find "^[%d.]+$" or host:find ":"
  if options.verifies_name then
    local expected = verify_param.new()
    if is_address then expected:setIP(host) else expected:setHost(host) end
    settings:setParam(expected)
  end
  local session = ssl.new(settings)
  if not is_address then session:setHostName(host) end
  return session
end

---@param owner any a connected cqueues socket
---@param options moonshard.TlsOptions
---@param deadline number
---@return true? secured
---@return string? failure
function tls.start(owner, options, deadline)
  if options.verifies_chain and not (options.root_file or options.verifies_name) then
    return nil, "verify-ca needs a file in sslrootcert, since a public authority vouches for any server"
  end
  local made, session, complaint = pcall(new_session, options)
  if not made then return nil, ("cannot use %s: %s"):format(options.root_file or "the system's store", session) end
  if not session then return nil, complaint end
  local secured, code = tasks.await(owner.starttls, owner, session, math.max(0, deadline - cqueues.monotime()))
  if secured then return true end
  if code == errno.ETIMEDOUT then return nil, "timeout" end
  local verdict, why = session:getVerifyResult()
  return nil, options.verifies_chain and verdict ~= 0 and why or errno.strerror(code)
end

local function read_file(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read "*a"
  file:close()
  return text or error(path .. " is not a file", 0)
end

local function new_server_context(certificate_file, key_file)
  local settings = context.new("TLS", true)
  settings:setOptions(context.OP_NO_SSLv3 + context.OP_NO_TLSv1 + context.OP_NO_TLSv1_1 + context.OP_NO_TICKET)
  set_identity(settings, read_file(certificate_file), read_file(key_file))
  return settings
end

---@param certificate_file string PEM: the server's certificate, and then any intermediate ones
---@param key_file string PEM
---@return any? context for accepting clients
---@return string? failure
function tls.server_context(certificate_file, key_file)
  local ok, made = pcall(new_server_context, certificate_file, key_file)
  if ok then return made end
  return nil, ("cannot use the certificate %s with the key %s: %s"):format(certificate_file, key_file, made)
end

local function failure_of(code)
  if code == errno.EAGAIN then return nil end
  return (not code or code == errno.EPIPE) and "closed" or errno.strerror(code)
end

---Never waits.
---@param owner any
---@return string? bytes
---@return string? failure nil too when nothing has arrived
function tls.read(owner)
  local bytes, code = owner:recv(-CHUNK_SIZE, "b")
  if bytes then return bytes end
  return nil, failure_of(code)
end

---Never waits.
---@param owner any
---@param bytes string
---@param sent integer how many it has taken already
---@return integer sent
---@return boolean done
---@return string? failure
function tls.write(owner, bytes, sent)
  local size, code = owner:send(bytes, sent + 1, #bytes, "bn")
  sent = sent + size
  return sent, sent == #bytes and select(2, owner:pending()) == 0, code and failure_of(code)
end

return tls
