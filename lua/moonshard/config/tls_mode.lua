-- Settles a data source's sslmode and sslrootcert from all the places that can ask for TLS.
local environment = require "moonshard.config.environment"
local paths = require "moonshard.config.paths"

local tls_mode = {}

local MODES = { "disable", "allow", "prefer", "require", "verify-ca", "verify-full" }
local RANK = {}
for rank, mode in ipairs(MODES) do RANK[mode] = rank end

local SWITCHES = { [""] = true, ["true"] = true, ["false"] = false }

local function is_weak(mode)
  return RANK[mode] < RANK.require
end

local function checked(mode, what, complain)
  if not mode or RANK[mode] then return mode end
  complain(("has %s that must be one of %s"):format(what, table.concat(MODES, ", ")))
end

local function is_on(options, name, complain)
  local value = options[name]
  options[name] = nil
  if value and SWITCHES[value:lower()] == nil then complain(("must have true or false for %s"):format(name)) end
  return value and SWITCHES[value:lower()]
end

local function root_of(options, report)
  local given = options.sslrootcert ~= "" and options.sslrootcert
  local root = given or environment.get "PGSSLROOTCERT"
  if not root or root == "system" then return root end
  -- A path in the environment is relative to the working directory, not to the rules.
  return paths.beside(given and report.file or "", root)
end

---Leaves `sslmode` set, and removes `ssl` and `useSSL`. As in libpq, the environment gives only defaults.
---@param options table<string, string?>
---@param report moonshard.Report
---@param line integer
---@param subject string begins each message
---@param certificate? string the parameter that names a client certificate, which is of no use without TLS
function tls_mode.settle(options, report, line, subject, certificate)
  local function complain(complaint) report:problem(line, "%s %s", subject, complaint) end
  local ssl, use_ssl = is_on(options, "ssl", complain), is_on(options, "useSSL", complain)
  local root, mode = root_of(options, report), checked(options.sslmode, "an sslmode", complain)
  local inherited = checked(environment.get "PGSSLMODE", "a PGSSLMODE in the environment", complain)
  local request = ssl and "ssl=true" or root == "system" and "sslrootcert=system" or use_ssl and "useSSL=true"
    or certificate
  if mode and is_weak(mode) and request then
    complain(("has %s, which asks for TLS, and sslmode=%s, which allows plain text; remove one"):format(request, mode))
  elseif mode and inherited and is_weak(mode) and not is_weak(inherited) then
    report:warn(line, "%s has sslmode=%s, which overrides PGSSLMODE=%s", subject, mode, inherited)
  end
  if not mode and request and (not inherited or is_weak(inherited)) then
    -- useSSL is the MySQL driver's word, and there it does not check the server.
    mode = (request == "useSSL=true" or request == certificate) and "require" or "verify-full"
  end
  options.sslmode, options.sslrootcert = mode or ssl and "verify-full" or inherited or "prefer", root
end

return tls_mode
