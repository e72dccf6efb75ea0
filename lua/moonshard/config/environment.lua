-- Fills `$${NAME::default}` placeholders from the environment. No message shows a value.
local environment = {}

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
    return os.getenv(name) or default or complain("the environment variable %s is not set, and has no default", name)
  end)
  return complete and filled or nil
end

-- A copy, since an alias may share the node with another part of the file.
local function changed(node, changes)
  return setmetatable(changes, { __index = node })
end

---@param node moonshard.YamlNode
---@param report moonshard.Report
---@return moonshard.YamlNode? filled nil after reporting why not
function environment.fill(node, report)
  if node.text then
    if not node.text:find("$${", 1, true) then return node end
    local text = fill(node.text, report, node.line)
    return text and changed(node, { text = text, null = text == "" })
  end
  if not node.entries then return node end
  local entries, complete = {}, true
  for i, entry in ipairs(node.entries) do
    local value = environment.fill(entry.value, report)
    entries[i], complete = changed(entry, { value = value }), complete and value ~= nil
  end
  return complete and changed(node, { entries = entries }) or nil
end

return environment
