-- Reads and builds YAML nodes for a translation. No node is changed, since an alias may share it.
local tree = {}

---@alias moonshard.YamlEntry { key: string, line: integer, value: moonshard.YamlNode }

---@param line integer
---@param text string
---@return moonshard.YamlNode
function tree.text(line, text)
  return { kind = "scalar", line = line, text = text, size = 1, height = 1 }
end

---@param line integer
---@param items moonshard.YamlNode[]
---@return moonshard.YamlNode
function tree.list(line, items)
  return { kind = "list", line = line, items = items, size = 1, height = 1 }
end

---@param line integer
---@param entries moonshard.YamlEntry[]
---@param tag? string
---@return moonshard.YamlNode
function tree.map(line, entries, tag)
  return { kind = "map", line = line, entries = entries, tag = tag, size = 1, height = 1 }
end

---@param key string
---@param value moonshard.YamlNode|nil
---@param line? integer
---@return moonshard.YamlEntry|nil entry nil without a value
function tree.entry(key, value, line)
  return value and { key = key, line = line or value.line, value = value }
end

---A map of those entries that are not nil.
---@param line integer
---@param ... moonshard.YamlEntry|nil
---@return moonshard.YamlNode
function tree.record(line, ...)
  local entries = {}
  for i = 1, select("#", ...) do entries[#entries + 1] = select(i, ...) end
  return tree.map(line, entries)
end

---@param node moonshard.YamlNode|nil
---@param key string
---@return moonshard.YamlNode|nil value nil also where it is left empty
function tree.get(node, key)
  for _, entry in ipairs(node and node.entries or {}) do
    if entry.key == key and not entry.value.null then return entry.value end
  end
end

---Copies a map with each entry replaced by what `change` returns; nil drops it. Other nodes stay as they are.
---@param node moonshard.YamlNode
---@param change fun(entry: moonshard.YamlEntry): moonshard.YamlEntry|nil
---@return moonshard.YamlNode
function tree.rebuild(node, change)
  if not node.entries then return node end
  local entries = {}
  for _, entry in ipairs(node.entries) do entries[#entries + 1] = change(entry) end
  return tree.map(node.line, entries, node.tag)
end

---@param node moonshard.YamlNode
---@param new_name table<string, string>
---@return moonshard.YamlNode
function tree.rename(node, new_name)
  return tree.rebuild(node, function(entry)
    return tree.entry(new_name[entry.key] or entry.key, entry.value, entry.line)
  end)
end

---@param node moonshard.YamlNode
---@param tag string
---@param line integer
---@return moonshard.YamlNode rule an item of `rules`
function tree.tagged(node, tag, line)
  return setmetatable({ tag = tag, line = line }, { __index = node }) --[[@as moonshard.YamlNode]]
end

return tree
