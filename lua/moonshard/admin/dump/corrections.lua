-- Edits what pg_dump wrote about the stored objects, so that it describes the logical ones.
local lengths = require "moonshard.plugins.decorators.encrypt.lengths"
local object_names = require "moonshard.catalog.object_names"
local parse = require "moonshard.ffi.parse"
local quote = require "moonshard.sql.quote"
local view_sql = require "moonshard.exec.catalog.view_sql"

local corrections = {}

local VARCHAR_HEADER = 4

local function words_of(sql)
  local tokens, words = parse.tokens(sql), {}
  for i = 1, tokens.n do words[i] = sql:sub(tokens.start[i] + 1, tokens.stop[i]) end
  return words, tokens
end

---Replaces whole names, and leaves strings and function bodies alone.
---@param sql string
---@param names table<string, string> new by old, both as SQL
---@return string
function corrections.rename(sql, names)
  if not next(names) then return sql end
  local parts, at = {}, 0
  local words, tokens = words_of(sql)
  for i, word in ipairs(words) do
    if names[word] then parts[#parts + 1], at = sql:sub(at + 1, tokens.start[i]) .. names[word], tokens.stop[i] end
  end
  return table.concat(parts) .. sql:sub(at + 1)
end

---The names that the user gave to a node's indexes and constraints: `by_user` for `by_user_t_order`.
---@param node moonshard.DumpRelation
---@param names table<string, string> gets them
function corrections.add_part_names(node, names)
  for name, form in pairs(object_names.forms(node.parts, node.logical.name, node.name)) do
    if form == "given" then
      names[quote.name(object_names.on_node(name, form, node.logical.name, node.name))] = quote.name(name)
    end
  end
end

---Gives a materialized view its user's query back. See session/materialize.lua.
---@param sql string
---@return string
function corrections.materialized_view(sql)
  local words, tokens = words_of(sql)
  local with, depth, close = nil, 0, nil
  for i, word in ipairs(words) do
    if word == view_sql.KEPT_QUERY and words[i - 1] == "WITH" then with = with or i - 1 end
    if with and not close and (word == "(" or word == ")") then
      depth = depth + (word == "(" and 1 or -1)
      close = depth == 0 and i or nil
    elseif close and word == ";" then
      return sql:sub(1, tokens.start[with]) .. sql:sub(tokens.start[with + 4] + 1, tokens.stop[close - 1])
        .. "\n  WITH NO DATA" .. sql:sub(tokens.start[i] + 1)
    end
  end
  return sql
end

local function mentions(sql, relation)
  local words = words_of(sql)
  for i = 3, #words do
    if words[i - 1] == "." and words[i - 2] .. "." .. words[i] == relation.sql then return true end
  end
  return false
end

-- pg_dump writes each column of a CREATE TABLE on a line of its own.
local function without_column(sql, name)
  local line = "\n    " .. quote.name(name):gsub("%p", "%%%0") .. " [^\n]*"
  return (sql:gsub(line .. ",\n", "\n", 1):gsub("," .. line, "", 1))
end

local function declared_length(digits)
  local limit = lengths.limit(tonumber(digits) --[[@as integer]] + VARCHAR_HEADER)
  return limit and ("character varying(%d)"):format(limit)
end

---Puts each encrypted column of a table in the place of its stored columns.
---@param entry moonshard.DumpEntry
---@param relation moonshard.DumpRelation
---@param columns moonshard.EncryptedColumns
function corrections.decrypt(entry, relation, columns)
  if not mentions(entry.sql, relation) then return end
  local names, is_table = {}, entry.type == "TABLE" and entry.name == relation.name
  for _, column in ipairs(columns) do
    for _, stored in ipairs(column.stored) do
      names[quote.name(stored.column)] = quote.name(column.name)
      if is_table and stored ~= column.cipher then entry.sql = without_column(entry.sql, stored.column) end
    end
  end
  if is_table then entry.sql = entry.sql:gsub("character varying%((%d+)%)", declared_length) end
  entry.sql = corrections.rename(entry.sql, names)
end

return corrections
