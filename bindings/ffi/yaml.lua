-- Reads one YAML document into a tree that keeps tags, line numbers and the order of keys.
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local yaml = {}

yaml.MAX_BYTES = 16 * 1024 * 1024
yaml.MAX_DEPTH = 64
yaml.MAX_NODES = 1000000

---Scalars are not typed: `1`, `no` and `0123` are all text. An alias is the very node that it names.
---@class moonshard.YamlNode
---@field kind "scalar"|"list"|"map"
---@field line integer
---@field tag? string
---@field anchor? string
---@field text? string
---@field null? boolean an unquoted scalar that is empty, `~` or `null`
---@field plain? boolean a scalar without quotes
---@field items? moonshard.YamlNode[]
---@field entries? { key: string, line: integer, value: moonshard.YamlNode }[] with merge keys applied
---@field size integer nodes in it, with aliases expanded
---@field height integer levels in it, with aliases expanded

local NULLS = { [""] = true, ["~"] = true, null = true, Null = true, NULL = true }

local Reader = {}
Reader.__index = Reader

function Reader:problem(line, format, ...)
  self.problems[#self.problems + 1] = { line = line, message = format:format(...) }
end

function Reader:stop(line, format, ...)
  self:problem(line, format, ...)
  error(self)
end

local function optional_string(pointer)
  return pointer ~= nil and ffi.string(pointer) or nil
end

---Accounts for a child, so that whoever walks the tree does bounded work even through aliases.
function Reader:adopt(parent, child)
  parent.size, parent.height = parent.size + child.size, math.max(parent.height, child.height + 1)
  if parent.size > yaml.MAX_NODES then
    self:stop(parent.line, "more than %d YAML nodes, with aliases expanded", yaml.MAX_NODES)
  end
  if parent.height > yaml.MAX_DEPTH then self:stop(parent.line, "nested deeper than %d levels", yaml.MAX_DEPTH) end
end

function Reader:fill_list(list, depth)
  list.items = {}
  while true do
    local item = self:node(depth)
    if not item then break end
    self:adopt(list, item)
    list.items[#list.items + 1] = item
  end
end

---A map's own keys win over merged ones, and an earlier merged map wins over a later one.
function Reader:merge(map, merged, line, line_of)
  for _, other in ipairs(merged.items or { merged }) do
    if not other.entries then self:problem(line, "<< takes a map or a list of maps") end
    for _, entry in ipairs(other.entries or {}) do
      if not line_of[entry.key] then line_of[entry.key], map.entries[#map.entries + 1] = entry.line, entry end
    end
  end
end

function Reader:fill_map(map, depth)
  local line_of, merged = {}, nil
  map.entries = {}
  while true do
    local key = self:node(depth)
    if not key then break end
    local value = self:node(depth)
    self:adopt(map, key)
    self:adopt(map, value)
    if not key.text then
      self:problem(key.line, "a key must be text, not a %s", key.kind)
    elseif line_of[key.text] then
      self:problem(key.line, 'duplicate key "%s" (first on line %d)', key.text, line_of[key.text])
    elseif key.text == "<<" then
      line_of[key.text], merged = key.line, value
    else
      line_of[key.text], map.entries[#map.entries + 1] = key.line, { key = key.text, line = key.line, value = value }
    end
  end
  if merged then self:merge(map, merged, line_of["<<"], line_of) end
end

---Returns the next whole node, or nil at the end of the enclosing one.
function Reader:node(depth)
  local event = self.event
  core.ms_yaml_next(self.handle, event)
  local kind, line, anchor = event.kind, event.line, optional_string(event.anchor)
  if kind == core.MS_YAML_CLOSE or kind == core.MS_YAML_FINISHED then return nil end
  if kind == core.MS_YAML_ERROR then self:stop(line, "invalid YAML: %s", ffi.string(event.text, event.length)) end
  if kind == core.MS_YAML_ALIAS then
    -- An anchor is known only once its node is complete, so no alias can make a cycle.
    return self.anchors[anchor] or self:stop(line, "an alias names no earlier anchor; quote a value that starts with *")
  end
  self.count = self.count + 1
  if self.count > yaml.MAX_NODES then self:stop(line, "more than %d YAML nodes", yaml.MAX_NODES) end
  if depth > yaml.MAX_DEPTH then self:stop(line, "nested deeper than %d levels", yaml.MAX_DEPTH) end
  local node = { line = line, tag = optional_string(event.tag), anchor = anchor, size = 1, height = 1 }
  if kind == core.MS_YAML_SCALAR then
    node.kind, node.text, node.plain = "scalar", ffi.string(event.text, event.length), event.plain or nil
    node.null = event.plain and NULLS[node.text] and node.tag ~= "tag:yaml.org,2002:str" or nil
  elseif kind == core.MS_YAML_LIST then
    node.kind = "list"
    self:fill_list(node, depth + 1)
  else
    node.kind = "map"
    self:fill_map(node, depth + 1)
  end
  if anchor then self.anchors[anchor] = node end
  return node
end

function Reader:document()
  local root = self:node(1) or { kind = "scalar", line = 1, text = "", null = true, size = 1, height = 1 }
  while true do
    local extra = self:node(1)
    if not extra then return root end
    if not extra.null then self:stop(extra.line, "a second YAML document; only one is read") end
  end
end

---@param text string UTF-8, or UTF-16 with a byte order mark
---@return moonshard.YamlNode|nil root nil when the text cannot be read to its end
---@return { line: integer, message: string }[] problems
function yaml.parse(text)
  if #text > yaml.MAX_BYTES then
    return nil, { { line = 1, message = ("larger than %d bytes"):format(yaml.MAX_BYTES) } }
  end
  local reader = setmetatable({ event = ffi.new "ms_yaml_event", anchors = {}, problems = {}, count = 0 }, Reader)
  reader.handle = core.ms_yaml_open(text, #text)
  if reader.handle == nil then errors.raise("out_of_memory", "out of memory while reading YAML") end
  local ok, root = pcall(reader.document, reader)
  core.ms_yaml_close(reader.handle)
  if not ok and root ~= reader then error(root, 0) end
  return ok and root or nil, reader.problems
end

return yaml
