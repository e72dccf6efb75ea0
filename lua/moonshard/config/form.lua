-- Describes what a part of a rules file may hold, and reads YAML nodes by that description.
local environment = require "moonshard.config.environment"
local props = require "moonshard.util.props"
local sorted_keys = require("moonshard.util.collections").sorted_keys
local suggest = require "moonshard.util.suggest"

local form = {}

---`read` returns plain data, or nil after reporting why not. `path` names the node in messages.
---@class moonshard.Form
---@field read fun(node: moonshard.YamlNode, report: moonshard.Report, path: string, line: integer): any
---@field required? boolean

---A record's keys as fields, and where they stood.
---@class moonshard.Record
---@field line integer
---@field lines table<string, integer> by key; a key that is present has a line even when its value was unusable
---@field faulty boolean a problem was reported inside it
---@field [string] any

---@alias moonshard.Entry { name: string, line: integer, value: any }

local function below(path, key)
  return path == "" and key or path .. "." .. key
end

local function children(node, field, report, path, line)
  if node.null then return {} end
  local wanted = field == "items" and "a list" or "a map"
  return node[field] or report:problem(line, "%s must be %s", path == "" and "the file" or path, wanted)
end

---@param schema moonshard.PropSchema
---@return moonshard.Form
function form.scalar(schema)
  local function read(node, report, path, line)
    if not node.text then return report:problem(line, "%s must be a single value, not a %s", path, node.kind) end
    if (node.tag and not node.tag:find "^tag:yaml%.org,2002:") or (node.anchor and node.text == "") then
      return report:problem(line, "%s starts with ! or &, which YAML does not read as text; put it in quotes", path)
    end
    local text = environment.text_of(node, report)
    if not text then return nil end
    if text:find("\0", 1, true) then return report:problem(line, "%s holds a NUL character", path) end
    local value, complaint = props.convert(schema, text)
    if complaint then report:problem(line, "%s %s", path, complaint) end
    return value
  end
  return { read = read }
end

form.string = form.scalar { type = "string" }
form.boolean = form.scalar { type = "boolean" }

---Accepts anything, and lists it as ignored.
---@type moonshard.Form
form.ignored = { read = function(_, report, path, line) report:ignore(line, path) end }

---Accepts anything, and hands the node over unread.
---@type moonshard.Form
form.node = { read = function(node) return node end }

---Stops the load: to skip this would change where rows go or what protects them.
---@param what string
---@return moonshard.Form
function form.unsupported(what)
  return { read = function(_, report, path, line) report:problem(line, "%s: %s not supported", path, what) end }
end

---@param inner moonshard.Form
---@return moonshard.Form
function form.required(inner)
  return { read = inner.read, required = true }
end

---Reads as a list of `{ line, value }`, without the items that are unusable.
---@param inner moonshard.Form
---@return moonshard.Form
function form.list(inner)
  local function read(node, report, path, line)
    local items = {}
    for i, item in ipairs(children(node, "items", report, path, line) or {}) do
      local value = inner.read(item, report, ("%s[%d]"):format(path, i), item.line)
      if value ~= nil then items[#items + 1] = { line = item.line, value = value } end
    end
    return items
  end
  return { read = read }
end

---A map whose keys the user chooses. Reads as a list of entries; an unusable one has no value.
---@param inner moonshard.Form
---@return moonshard.Form
function form.map(inner)
  local function read(node, report, path, line)
    local entries = {}
    for i, entry in ipairs(children(node, "entries", report, path, line) or {}) do
      local value = inner.read(entry.value, report, below(path, entry.key), entry.line)
      entries[i] = { name = entry.key, line = entry.line, value = value }
    end
    return entries
  end
  return { read = read }
end

---A map with fixed keys.
---@param fields table<string, moonshard.Form>
---@param other? fun(key: string, node: moonshard.YamlNode, is_near: boolean): moonshard.Form|nil for any other key
---@return moonshard.Form
function form.record(fields, other)
  local names = sorted_keys(fields)

  local function read(node, report, path, line)
    local entries = children(node, "entries", report, path, line)
    if not entries then return nil end
    local record, misspelt, problems_before = { line = line, lines = {} }, {}, #report.problems
    for _, entry in ipairs(entries) do
      local key, field = entry.key, fields[entry.key]
      if field then
        local told = #report.problems
        record[key], record.lines[key] = field.read(entry.value, report, below(path, key), entry.line), entry.line
        -- Left empty, or filled with nothing from the environment.
        if field.required and record[key] == nil and #report.problems == told then record.lines[key] = nil end
      else
        local meant = suggest.among(key, names)
        local fallback = other and other(key, node, meant ~= nil)
        if fallback then
          fallback.read(entry.value, report, below(path, key), entry.line)
        else
          misspelt[meant or key] = true
          report:problem(entry.line, 'unknown key "%s"%s%s', key, path == "" and "" or " in " .. path,
            suggest.advice(key, names))
        end
      end
    end
    for _, name in ipairs(names) do
      if fields[name].required and not record.lines[name] and not misspelt[name] then
        report:problem(line, "%s is required", below(path, name))
      end
    end
    record.faulty = #report.problems > problems_before
    return record
  end
  return { read = read }
end

---Adds keys that all take one form.
---@param fields table<string, moonshard.Form>
---@param shared moonshard.Form
---@param names string separated by white space
---@return table<string, moonshard.Form> fields
function form.add(fields, shared, names)
  for name in names:gmatch "%S+" do fields[name] = shared end
  return fields
end

return form
