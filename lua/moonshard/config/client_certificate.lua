-- Settles a data source's client certificate from sslcert, sslkey and sslpassword.
local environment = require "moonshard.config.environment"
local paths = require "moonshard.config.paths"
local tls = require "moonshard.pg.tls"

local client_certificate = {}

local function take(options, name)
  local value = options[name]
  options[name] = nil
  return value ~= "" and value or nil
end

local function file_of(written, variable, report)
  if written then return paths.beside(report.file, written) end
  local inherited = environment.get(variable)
  -- As in libpq, a default that names no file is no request.
  return inherited and paths.read(inherited, 1) and paths.beside("", inherited) or nil
end

---Removes the three parameters from the options.
---@param options table<string, string?>
---@param report moonshard.Report
---@param line integer
---@param subject string begins each message
---@return moonshard.ClientCertificate? certificate
---@return string? request the parameter by which the rules ask for it
function client_certificate.settle(options, report, line, subject)
  local cert, key, password = take(options, "sslcert"), take(options, "sslkey"), take(options, "sslpassword")
  local request = cert and "sslcert" or key and "sslkey" or nil
  local cert_file, key_file = file_of(cert, "PGSSLCERT", report), file_of(key, "PGSSLKEY", report)
  if not (request or cert_file) then
    if password then report:problem(line, "%s has an sslpassword, but no sslkey", subject) end
    return nil
  end
  local certificate = { file = cert_file or key_file, key_file = key_file or cert_file, password = password }
  -- nginx loads the rules as root, and its workers may not be able to read the key. A failure is only a warning, since
  -- rules are also loaded just to plan and test.
  local pem, why = tls.read_certificate(certificate)
  certificate.as_loaded = pem
  if not pem then report:warn(line, "%s: %s", subject, why) end
  return certificate, request
end

return client_certificate
