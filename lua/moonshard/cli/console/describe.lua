-- The shell's `\d`: the rules' tables, or one table's columns and placement.
local catalog = require "moonshard.catalog"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local quote = require "moonshard.sql.quote"
local table_text = require "moonshard.cli.table_text"
local terminal = require "moonshard.cli.terminal"
local wording = require "moonshard.admin.wording"

local describe = {}

local INT4 = 23

---@param logical moonshard.Table
---@return string name as SQL
function describe.name(logical)
  return quote.qualified(logical.schema, logical.name)
end

local function placement(logical)
  local link = logical.parent_link
  if link then return ("with its %s, by %s"):format(link.parent.name, link.join_key) end
  local parts = {}
  for _, level in ipairs { "database", "table" } do
    local strategy = logical[level]
    if strategy then
      local key = strategy.kind == "hint" and "hint" or table.concat(strategy.columns, ", ")
      parts[#parts + 1] = ("%s by %s (%s)"):format(level, key, strategy.algorithm_type)
    end
  end
  return parts[1] and table.concat(parts, ", ") or "on " .. table.concat(logical.sources, ", ")
end

---@param rules moonshard.Rules
---@return string
function describe.tables(rules)
  local rows = {}
  for i, logical in ipairs(rules.tables) do
    rows[i] = { describe.name(logical), wording.kind(logical), tostring(#logical.nodes), placement(logical) }
  end
  local columns = { { name = "table" }, { name = "kind" }, { name = "nodes", type = INT4 }, { name = "placed" } }
  return table_text { columns = columns, rows = rows }
end

-- Reads `name` or `schema.name`, either of which may be quoted.
local function split_name(text)
  local parts, at = {}, 1
  repeat
    local start = at
    while text:find('^"[^"]*"', at) do at = text:match('^"[^"]*"()', at) end
    local quoted = at > start and text:sub(start + 1, at - 2):gsub('""', '"')
    if not quoted then at = text:match('^[^.%s"]*()', at) end
    parts[#parts + 1] = quoted or text:sub(start, at - 1):lower()
    local separator = text:sub(at, at)
    if parts[#parts] == "" or #parts > 2 or separator ~= "." and separator ~= "" then
      errors.raise("syntax", "%s is not the name of a table", text)
    end
    at = at + 1
  until separator == ""
  return parts[2] and parts[1], parts[#parts]
end

local function columns_text(relation)
  local rows = {}
  for i, column in ipairs(relation.columns) do
    rows[i] = { column.name, column.type_sql, column.not_null and "not null" or "",
      column.identity and "identity" or column.default or "" }
  end
  local columns = { { name = "column" }, { name = "type" }, { name = "nullable" }, { name = "default" } }
  return (table_text { columns = columns, rows = rows }:gsub("\n[^\n]*$", ""))
end

---@param session moonshard.Session
---@param text string the table's name as SQL
---@param is_offline boolean
---@return string
function describe.table(session, text, is_offline)
  local schema, name = split_name(text)
  local engine = session.generation
  local logical = engine.rules:table(schema, name)
  local known = is_offline and engine.offline() or introspect.catalog(session.dispatcher, engine.rules, catalog.new())
  local relation = known:get(schema, name)
  if not relation and logical.implicit then errors.raise("undefined_table", "there is no table %s", text) end

  local missing = is_offline and "Its columns are not known without a database or a schema file."
    or "It has not been created."
  local lines = { terminal.safe(("Table %s, %s"):format(text, logical.kind)),
    relation and columns_text(relation) or missing }
  local function add(format, ...) lines[#lines + 1] = terminal.safe(format:format(...)) end
  local primary_key = relation and relation.primary_key and table.concat(relation.primary_key, ", ")
  if primary_key then add("Primary key: %s", primary_key) end
  for _, index in ipairs(relation and relation.indexes or {}) do
    local columns = table.concat(index.columns, ", ")
    if columns ~= primary_key then add("%s: %s", index.unique and "Unique" or "Index", columns) end
  end
  if logical.key then add("Generated key: %s (%s)", logical.key.column, logical.key.generator_name) end
  add("Placed: %s", placement(logical))
  for _, source in ipairs(logical.sources) do
    local names = {}
    for i, node in ipairs(logical.nodes_on[source]) do names[i] = node.table end
    add("  %s: %s", source, table.concat(names, ", "))
  end
  return table.concat(lines, "\n")
end

return describe
