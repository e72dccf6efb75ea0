-- Reads the options of COPY, and checks them as PostgreSQL does. The parser has already turned the old syntax,
-- such as `CSV HEADER FORCE NOT NULL a`, into these.
local errors = require "moonshard.util.errors"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local copy_options = {}

---@class moonshard.CopyOptions: moonshard.CopyFormat
---@field header? boolean|"match"
---@field freeze? boolean
---@field encoding? string nil for UTF-8
---@field force_not_null? string[]
---@field force_null? string[]
---@field force_quote? string[]|"*"

local FORMATS = word_set "text csv binary"
local NEWER = word_set "default on_error log_verbosity reject_limit"
local ONLY_FROM = word_set "force_not_null force_null"
local CSV_ONLY = { "quote", "escape", "force_quote", "force_not_null", "force_null" }
local BOOLEANS = { ["true"] = true, on = true, ["1"] = true, ["false"] = false, off = false, ["0"] = false }

local function text_of(option)
  local arg = option.arg
  if not arg then errors.raise("syntax", "%s requires a parameter", option.defname) end
  if arg.tag == "Boolean" then return tostring(arg.boolval or false) end
  return arg.tag == "Integer" and tostring(arg.ival or 0) or arg.sval or arg.fval or ""
end

local function boolean(option, others)
  local value = BOOLEANS[option.arg and text_of(option):lower() or "true"]
  if value == nil then errors.raise("syntax", "%s requires a Boolean value%s", option.defname, others or "") end
  return value
end

local function names(option)
  if not (option.arg and option.arg.items) then
    errors.raise("bad_parameter", 'argument to option "%s" must be a list of column names', option.defname)
  end
  return tree.names(option.arg.items)
end

local READERS = {
  format = text_of, delimiter = text_of, null = text_of, quote = text_of, escape = text_of, encoding = text_of,
  freeze = boolean, force_not_null = names, force_null = names,
  header = function(option)
    return option.arg and text_of(option):lower() == "match" and "match" or boolean(option, ' or "match"')
  end,
  force_quote = function(option) return option.arg and option.arg.tag == "A_Star" and "*" or names(option) end,
}

local function check_presence(given)
  for _, name in ipairs(given.format == "binary" and { "delimiter", "null" } or {}) do
    if given[name] then errors.raise("syntax", "cannot specify %s in BINARY mode", name:upper()) end
  end
  if given.format == "binary" and given.header then errors.refuse("cannot specify HEADER in BINARY mode") end
  for _, name in ipairs(given.format ~= "csv" and CSV_ONLY or {}) do
    if given[name] then errors.refuse("COPY %s available only in CSV mode", (name:gsub("_", " "))) end
  end
end

local function check_characters(given)
  local is_csv, delimiter, null = given.format == "csv", given.delimiter, given.null
  for _, name in ipairs { "delimiter", "quote", "escape" } do
    if #given[name] ~= 1 then errors.refuse("COPY %s must be a single one-byte character", name) end
  end
  if delimiter:find "[\r\n]" then
    errors.raise("bad_parameter", "COPY delimiter cannot be newline or carriage return")
  elseif null:find "[\r\n]" then
    errors.raise("bad_parameter", "COPY null representation cannot use newline or carriage return")
  elseif not is_csv and delimiter:find "[\\.a-z0-9]" then
    errors.raise("bad_parameter", 'COPY delimiter cannot be "%s"', delimiter)
  elseif is_csv and delimiter == given.quote then
    errors.raise("bad_parameter", "COPY delimiter and quote must be different")
  elseif null:find(delimiter, 1, true) then
    errors.refuse("COPY delimiter must not appear in the NULL specification")
  elseif is_csv and null:find(given.quote, 1, true) then
    errors.refuse("CSV quote character must not appear in the NULL specification")
  end
end

---@param list? moonshard.Node[]
---@param is_from boolean
---@return moonshard.CopyOptions options with the defaults filled in
function copy_options.read(list, is_from)
  local given = {}
  for _, option in ipairs(list or {}) do
    local name = option.defname
    if NEWER[name] then errors.refuse("COPY option %s is not supported: leave it out", name:upper()) end
    if not READERS[name] then errors.raise("syntax", 'option "%s" not recognized', name) end
    if given[name] ~= nil then errors.raise("syntax", "conflicting or redundant options") end
    if is_from and name == "force_quote" or not is_from and ONLY_FROM[name] then
      errors.refuse("COPY %s only available using COPY %s", name:gsub("_", " "), is_from and "TO" or "FROM")
    end
    given[name] = READERS[name](option)
  end
  if given.header == "match" and not is_from then errors.refuse('cannot use "match" with HEADER in COPY TO') end
  given.format = given.format or "text"
  if not FORMATS[given.format] then errors.raise("bad_parameter", 'COPY format "%s" not recognized', given.format) end
  check_presence(given)
  local is_csv = given.format == "csv"
  given.delimiter, given.null = given.delimiter or is_csv and "," or "\t", given.null or is_csv and "" or "\\N"
  given.quote = given.quote or '"'
  given.escape = given.escape or given.quote
  check_characters(given)
  local encoding = given.encoding and given.encoding:lower():gsub("%W", "")
  if encoding == "utf8" or encoding == "unicode" or given.format == "binary" then given.encoding = nil end
  return given
end

return copy_options
