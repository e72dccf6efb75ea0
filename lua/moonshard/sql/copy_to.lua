-- Reads a COPY ... TO STDOUT statement, and checks its options as PostgreSQL does.
local errors = require "moonshard.util.errors"
local parse = require "moonshard.ffi.parse"
local word_set = require("moonshard.util.collections").word_set

local copy_to = {}

---@class moonshard.CopyTo: moonshard.LineFormat
---@field query? string
---@field may_write? boolean the query is not a plain SELECT
---@field schema? string
---@field table? string
---@field columns? string[]
---@field is_binary boolean
---@field header boolean
---@field force_quote? string[]|"*"
---@field encoding? string unless it is UTF-8

local IS_OPTION = word_set "format delimiter null header quote escape force_quote encoding freeze"
local ONLY_FROM = word_set "force_not_null force_null default on_error reject_limit log_verbosity"
local IS_FORMAT = word_set "text csv binary"
local BOOLEANS = { ["true"] = true, on = true, ["1"] = true, ["false"] = false, off = false, ["0"] = false }

local function names_of(list)
  local names = {}
  for i, item in ipairs(list) do names[i] = item.String.sval end
  return names
end

local function value_of(option)
  local name, arg = option.defname, option.arg
  if name == "force_quote" then
    if arg and (arg.A_Star or arg.List) then return arg.List and names_of(arg.List.items) or "*" end
    errors.raise("bad_parameter", 'argument to option "%s" must be a list of column names', name)
  end
  local text = arg and (arg.String and (arg.String.sval or "") or arg.Integer and tostring(arg.Integer.ival or 0)
    or arg.Boolean and tostring(arg.Boolean.boolval == true))
  if name ~= "header" and name ~= "freeze" then
    return text or errors.raise("syntax", "%s requires a parameter", name)
  end
  text = (text or "true"):lower()
  if text == "match" and name == "header" then errors.refuse('cannot use "match" with HEADER in COPY TO') end
  if BOOLEANS[text] == nil then errors.raise("syntax", "%s requires a Boolean value", name) end
  return BOOLEANS[text]
end

local function given_options(list)
  local given = {}
  for _, item in ipairs(list or {}) do
    local name = item.DefElem.defname
    if ONLY_FROM[name] then errors.refuse("COPY %s is only available using COPY FROM", (name:gsub("_", " "))) end
    if not IS_OPTION[name] then errors.raise("syntax", 'option "%s" not recognized', name) end
    if given[name] ~= nil then errors.raise("syntax", "conflicting or redundant options") end
    given[name] = value_of(item.DefElem)
  end
  return given
end

local function check_fit(given, format)
  if not IS_FORMAT[format] then errors.raise("bad_parameter", 'COPY format "%s" not recognized', format) end
  for _, name in ipairs(format == "binary" and { "delimiter", "null" } or {}) do
    if given[name] then errors.raise("syntax", "cannot specify %s in BINARY mode", name:upper()) end
  end
  if format == "binary" and given.header then errors.refuse("cannot specify HEADER in BINARY mode") end
  for _, name in ipairs(format ~= "csv" and { "quote", "escape", "force_quote" } or {}) do
    if given[name] then errors.refuse("COPY %s available only in CSV mode", (name:gsub("_", " "))) end
  end
end

local function check_characters(copy)
  for _, name in ipairs { "delimiter", "quote", "escape" } do
    if #copy[name] ~= 1 then errors.refuse("COPY %s must be a single one-byte character", name) end
  end
  if (copy.delimiter .. copy.null):find "[\r\n]" then
    errors.raise("bad_parameter", "COPY delimiter and null representation cannot use newline or carriage return")
  elseif not copy.is_csv and copy.delimiter:find "[\\.a-z0-9]" then
    errors.raise("bad_parameter", 'COPY delimiter cannot be "%s"', copy.delimiter)
  elseif copy.is_csv and copy.delimiter == copy.quote then
    errors.raise("bad_parameter", "COPY delimiter and quote must be different")
  elseif copy.null:find(copy.delimiter, 1, true) then
    errors.refuse("COPY delimiter must not appear in the NULL specification")
  elseif copy.is_csv and copy.null:find(copy.quote, 1, true) then
    errors.refuse("CSV quote character must not appear in the NULL specification")
  end
end

-- COPY (query) TO STDOUT
local function query_of(sql, tokens)
  local open, depth = nil, 0
  for i = 1, tokens.n do
    if tokens.kind[i] == "(" then open, depth = open or i, depth + 1 end
    if tokens.kind[i] == ")" then depth = depth - 1 end
    if open and depth == 0 then return sql:sub(tokens.stop[open] + 1, tokens.start[i]) end
  end
end

---@param sql string
---@return moonshard.CopyTo
function copy_to.parse(sql)
  local statements, tokens = parse.statement(sql)
  local node = #statements == 1 and statements[1].stmt.CopyStmt ---@type any
  if not node or node.is_from then errors.refuse("copy_to takes one COPY ... TO STDOUT statement") end
  if node.filename then errors.refuse("COPY cannot write a file on a server, or run a program: use TO STDOUT") end
  local read = node.query and node.query.SelectStmt
  if read and read.intoClause then errors.refuse("COPY (SELECT INTO) is not supported") end
  local given = given_options(node.options)
  local format = given.format or "text"
  check_fit(given, format)
  local is_csv, relation = format == "csv", node.relation or {}
  ---@type moonshard.CopyTo
  local copy = {
    query = node.query and query_of(sql, tokens), may_write = node.query and (not read or read.withClause ~= nil),
    schema = relation.schemaname, table = relation.relname, columns = node.attlist and names_of(node.attlist),
    is_csv = is_csv, is_binary = format == "binary", header = given.header == true, force_quote = given.force_quote,
    delimiter = given.delimiter or (is_csv and "," or "\t"), null = given.null or (is_csv and "" or "\\N"),
    quote = given.quote or '"', escape = given.escape or given.quote or '"',
    encoding = given.encoding and not given.encoding:lower():find "^utf%W?8$" and given.encoding or nil,
  }
  check_characters(copy)
  local write = node.query and not read and select(2, next(node.query))
  if write and not write.returningList then errors.refuse("COPY query must have a RETURNING clause") end
  return copy
end

return copy_to
