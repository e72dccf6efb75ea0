-- Finds slips in how passwords and keys are written, before any message could repeat a piece of one.
local collections = require "moonshard.util.collections"
local tree = require "moonshard.compat.dialects.tree"

local secrets = {}

local BOOLEANS = collections.word_set "yes Yes YES no No NO on On ON off Off OFF True TRUE False FALSE"

-- Unquoted values that Java's YAML reader converts and then prints differently: 010 becomes 8, and 1.50 becomes 1.5.
local RETYPED = {
  "^[-+]?0[0-7_]+$", "^[-+]?0x[%x_]+$", "^[-+]?0b[01_]+$", "^%+%d[%d_]*$", "^%-?%d+_[%d_]*$", "^[-+]?%d[%d_]*:[%d:.]+$",
  "^[-+]?[%d_]*%.[%d_]*%d$", "^[-+]?%.?%d[%d_.]*[eE][-+]?%d+$", "^%d%d%d%d%-%d%d%-%d%d$",
}

local function is_cipher_input(key)
  return key == "salt" or key == "key" or key:find "[-.]key[-.]value$" or key:find "^sm4%-[ki]"
end

local function is_secret(key)
  return key:find "[pP]assword$" or key:find "[uU]rl$" or is_cipher_input(key)
end

local function is_retyped(node)
  if not node.plain or node.tag then return false end
  return BOOLEANS[node.text] or collections.any(RETYPED, function(pattern) return node.text:find(pattern) end)
end

---@param node moonshard.YamlNode
---@param report moonshard.Report
---@return moonshard.YamlNode checked without the keys that are pieces of a secret
function secrets.check(node, report)
  if node.items then
    local items = collections.map(node.items, function(item) return secrets.check(item, report) end)
    return setmetatable({ items = items }, { __index = node }) --[[@as moonshard.YamlNode]]
  end
  local last_secret
  return tree.rebuild(node, function(entry)
    local key, value = entry.key, entry.value
    local joined = key:match "^([%w.-]+)[:= ]"
    if joined and is_secret(joined) then
      return report:problem(entry.line, '"%s" must be followed by a colon and a space', joined)
    end
    if last_secret and last_secret.line == entry.line and value.null and value.text == "" and not is_secret(key) then
      return report:problem(entry.line, 'a comma ends the value of "%s"; put the value in quotes', last_secret.key)
    end
    last_secret = value.plain and is_secret(key) and entry or nil
    if is_cipher_input(key) and is_retyped(value) then
      report:warn(entry.line, 'ShardingSphere reads this unquoted "%s" as a number, date or boolean, and so may have '
        .. "used other text; put the text that it used in quotes", key)
    end
    return tree.entry(key, secrets.check(value, report), entry.line)
  end)
end

return secrets
