-- The output formats of `run` and `shell`. CSV and JSON give each row's text at once, so that results can stream.
local json = require "cjson"
local null = require "moonshard.util.null"
local table_text = require "moonshard.cli.table_text"

---@class moonshard.RowWriter
---@field head string
---@field row fun(texts: any[]): string
---@field tail fun(): string

---@type table<string, fun(columns: { name: string, type: integer }[], expanded?: boolean): moonshard.RowWriter>
local formats = {}

function formats.table(columns, expanded)
  local result = { columns = columns, rows = {} }
  return {
    head = "",
    row = function(texts)
      result.rows[#result.rows + 1] = texts
      return ""
    end,
    tail = function() return table_text(result, expanded) .. "\n" end,
  }
end

-- As COPY writes it: NULL is nothing at all, and `\.` would end the data if it were not quoted.
local function csv_line(texts)
  local fields = {}
  for i, text in ipairs(texts) do
    local is_quoted = text ~= null and (text == "" or text == "\\." or text:find '[",\r\n]')
    fields[i] = is_quoted and '"' .. text:gsub('"', '""') .. '"' or text == null and "" or text
  end
  return table.concat(fields, ",") .. "\n"
end

function formats.csv(columns)
  local names = {}
  for i, column in ipairs(columns) do names[i] = column.name end
  return { head = csv_line(names), row = csv_line, tail = function() return "" end }
end

local BOOL, INT8 = 16, 20
-- int2, int4, float4 and float8.
local FITS_A_DOUBLE = { [21] = true, [23] = true, [700] = true, [701] = true }
local EXACT_DIGITS = 14

-- bigint and numeric become strings, as in the Lua API, because most JSON readers round long numbers.
local function json_value(text, type)
  if text == null then return "null" end
  if type == BOOL then return text == "t" and "true" or "false" end
  local is_number = FITS_A_DOUBLE[type] and text:find "^%-?%d" or type == INT8 and #text:match "%d+" <= EXACT_DIGITS
  return is_number and text or json.encode(text)
end

-- A repeated name gets the first of the suffixes _2, _3, ... that no other column has.
local function json_keys(columns)
  local keys, taken, used = {}, {}, {}
  for _, column in ipairs(columns) do taken[column.name] = true end
  for i, column in ipairs(columns) do
    local name, suffix = column.name, 1
    while used[column.name] and taken[name] do
      suffix = suffix + 1
      name = column.name .. "_" .. suffix
    end
    keys[i], taken[name], used[column.name] = json.encode(name) .. ":", true, true
  end
  return keys
end

function formats.json(columns)
  local keys, fields, is_empty = json_keys(columns), {}, true
  return {
    head = "[",
    row = function(texts)
      for i, key in ipairs(keys) do fields[i] = key .. json_value(texts[i], columns[i].type) end
      local opening = is_empty and "\n{" or ",\n{"
      is_empty = false
      return opening .. table.concat(fields, ",") .. "}"
    end,
    tail = function() return is_empty and "]\n" or "\n]\n" end,
  }
end

return formats
