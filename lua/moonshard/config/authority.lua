-- `authority:`, or the rule `!AUTHORITY`: who may log in to `moonshard serve`.
-- An embedded engine has no log-in, and must load a proxy's file as it is. So what `serve` cannot honour does not stop
-- the load: it shuts that user out, with a warning.
local Report = require "moonshard.config.report"
local form = require "moonshard.config.form"

local authority = { tag = "!AUTHORITY" }

---@class moonshard.User
---@field name string
---@field host? string the client's address, in which % stands for any text; nil for all
---@field password? string
---@field verifier? moonshard.ScramVerifier in place of the password
---@field vars table<string, string|integer> for the sessions' `vars`

local function ignore_others()
  return form.ignored
end

local USER = form.record({ user = form.string, password = form.string, vars = form.map(form.string) }, ignore_others)

-- ShardingSphere before 5.3 writes a user as `name@host:password`.
local function read_user(node, report, path, line)
  if not node.text then return USER.read(node, report, path, line) end
  local user, password = (form.string.read(node, report, path, line) or ""):match "^(.-):(.*)$"
  return { user = user, password = password }
end

local PRIVILEGE = form.record({ type = form.string }, ignore_others)

local SECTION = form.record({ users = form.list { read = read_user }, privilege = PRIVILEGE, provider = PRIVILEGE },
  ignore_others)

-- Problems become warnings: a host that only embeds the engine need not have the passwords in its environment.
local function read_section(node, report, path, line)
  local own = Report.new(report.file)
  own.ignored = report.ignored
  local section = SECTION.read(node, own, path, line)
  for _, problem in ipairs(own.problems) do report:warn(problem.line, "for moonshard serve: %s", problem.message) end
  return section
end

---@type moonshard.Form
authority.form = { read = read_section }

local function verifier_of(text)
  local iterations, salt, stored_key, server_key =
    text:match "^SCRAM%-SHA%-256%$([1-9]%d*):([%w+/]+=?=?)%$([%w+/]+=):([%w+/]+=)$"
  if not iterations or #iterations > 9 or #stored_key ~= 44 or #server_key ~= 44 then return nil end
  return { iterations = tonumber(iterations), salt = salt, stored_key = stored_key, server_key = server_key }
end

---@return moonshard.User? user
---@return string? fault
local function user_of(record)
  local name, host = (record.user or ""):match "^(.*)@(.*)$"
  name = name or record.user or ""
  if name == "" then return nil, "it has no name" end
  if (record.password or "") == "" then return nil, "it has no password" end
  if record.faulty then return nil, "a part of it cannot be read" end
  local user = { name = name, host = host ~= "" and host ~= "%" and host or nil, vars = {} }
  if record.password:find "^SCRAM%-SHA%-256%$" then
    user.verifier = verifier_of(record.password)
    if not user.verifier then return nil, "its SCRAM verifier is not whole; copy it from pg_authid.rolpassword" end
  else
    user.password = record.password
  end
  for _, entry in ipairs(record.vars or {}) do
    local number = entry.value and entry.value:find "^%-?%d+$" and tonumber(entry.value)
    user.vars[entry.name] = number and ("%.0f"):format(number) == entry.value and number or entry.value
  end
  return user
end

---@param section moonshard.Record
---@param rules moonshard.Builder
---@param report moonshard.Report
function authority.apply(section, rules, report)
  local privilege, line = section.privilege or section.provider, section.lines.privilege or section.lines.provider
  if line and not (privilege and privilege.type or ""):upper():find "^ALL_.*PERMITTED$" then
    return report:warn(line, "moonshard serve lets none of these users in, since the only type of privilege that it "
      .. "supports is ALL_PERMITTED")
  end
  rules.users = rules.users or {}
  for _, item in ipairs(section.users or {}) do
    local user, fault = user_of(item.value)
    if user then
      table.insert(rules.users, user)
    else
      report:warn(item.line, "this user cannot log in to moonshard serve: %s", fault)
    end
  end
end

return authority
