-- Fills `$${NAME::default}` placeholders from the environment. No message shows a value.
local environment = {}

---@type fun(name: string): string?, string?
local getenv = os.getenv

---Has the host answer for the environment from now on.
---@param reader fun(name: string): string?, string? also says why a variable that seems unset may not be
function environment.read_with(reader)
  getenv = reader
end

---@param name string
---@return string? value nil also if it is empty
function environment.get(name)
  local value = getenv(name)
  return value ~= "" and value or nil
end

local function fill(text, report, line)
  local complete = true
  local function complain(...)
    complete = false
    report:problem(line, ...)
  end
  if text:gsub("%$%$%b{}", ""):find("$${", 1, true) then complain "a placeholder has no closing brace" end
  local filled = text:gsub("%$%$(%b{})", function(braced)
    local name, rest = braced:match "^{([%a_][%w_.]*)(.*)}$"
    local default = rest and rest:match "^::(.*)$"
    if not default and rest ~= "" then return complain "a placeholder must look like $${NAME} or $${NAME::default}" end
    local value, doubt = getenv(name)
    if doubt then return complain("cannot tell whether the environment variable %s is set: %s", name, doubt) end
    return value == "" and default or value or default
      or complain("the environment variable %s is not set, and has no default", name)
  end)
  return complete and filled or nil
end

---@param node moonshard.YamlNode a scalar
---@param report moonshard.Report
---@return string? text nil for a null, for a placeholder that gives nothing, and after a problem
function environment.text_of(node, report)
  if node.null then return nil end
  if not node.text:find("$${", 1, true) then return node.text end
  local text = fill(node.text, report, node.line)
  return text ~= "" and text or nil
end

return environment
