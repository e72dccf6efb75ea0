-- How the commands name tables, nodes, strategies and keys.
local canonical = require "moonshard.key.canonical"
local key_text = require("moonshard.key").text
local map = require("moonshard.util.collections").map
local quote = require "moonshard.sql.quote"

local wording = {}

local MOST_LISTED = 6

---@param logical moonshard.Table
---@return string
function wording.table(logical)
  return (logical.schema and logical.schema .. "." or "") .. logical.name
end

---@param logical moonshard.Table
---@return "sharded"|"child"|"broadcast"|"single"
function wording.kind(logical)
  return logical.parent_link and "child" or logical.kind
end

---@param node moonshard.DataNode
---@return string
function wording.node(node)
  return node.source .. "." .. node.table
end

---@param list moonshard.DataNode[]
---@return string[]
function wording.nodes(list)
  return map(list, wording.node)
end

---@param names string[]
---@return string list with the middle of a long one left out
function wording.list(names)
  if #names <= MOST_LISTED then return table.concat(names, ", ") end
  return ("%s, ... %d more ..., %s"):format(table.concat(names, ", ", 1, 3), #names - 4, names[#names])
end

---@param strategy moonshard.Strategy
---@return string
function wording.strategy(strategy)
  local input = strategy.columns[1] and table.concat(strategy.columns, ", ") or "a hint"
  return ("%s by %s (%s)"):format(input, strategy.algorithm_name, strategy.algorithm_type)
end

---@param key any as the router reads it
---@param type_name? string
---@return string sql or "?" for a key that is not certain
function wording.key(key, type_name)
  if type(key) == "userdata" then return "NULL" end
  if type(key) == "table" then return "DEFAULT" end
  if key == nil then return "?" end
  local family, text = canonical.family(type_name or ""), key_text(key, type_name)
  return (family == "integer" or family == "numeric" or family == "bool") and text or quote.string(text)
end

return wording
