-- Rows pulled from the shards, kept in the form in which one server takes them back.
local arrays = require "moonshard.ffi.arrays"
local casts = require "moonshard.exec.spool.casts"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"

local spool = {}

---SQL text, or a value that is bound once however often this table is written.
---@alias moonshard.SqlPiece string|{ value: any }

---@class moonshard.SpoolOptions
---@field dispatcher moonshard.Dispatcher
---@field limits moonshard.Limits
---@field spent { rows: integer?, bytes: integer? } shared by all that one statement holds
---@field label string the logical tables, for messages
---@field origin moonshard.SourceSql SQL that gives these columns
---@field collations? boolean a column may have a collation that is not its type's
---@field domains? boolean a column may be of a domain, which its rows must have again
---@field memo table lives as long as the plan

---@class moonshard.Spool
---@field count integer
---@field columns moonshard.ResultColumn[]
---@field longest integer[] bytes in each column's longest text; empty with no rows
---@field source string where the types were looked up
---@field from moonshard.SqlPiece[] a FROM item `moonshard_rows` whose columns c1, c2... are the shards' text
---@field types moonshard.Type[]
---@field type_sql string[]
---@field typed string[] each column with its type and collation; reading one that has no such form refuses
local Spool = {}
Spool.__index = Spool

local function exceeded(options, unit)
  errors.raise("limit_exceeded", "the statement needs more than %d %s from the shards, reached while reading %s: "
    .. "narrow it, or raise max-gather-%s", options.limits[unit], unit, options.label, unit)
end

local function drain(cursor, builders, longest, options)
  local spent, limits, count = options.spent, options.limits, 0
  for batch in cursor.next, cursor do
    spent.rows, spent.bytes = (spent.rows or 0) + batch.count, (spent.bytes or 0) + #batch.bytes
    if spent.rows > limits.rows then exceeded(options, "rows") end
    if spent.bytes > limits.bytes then exceeded(options, "bytes") end
    arrays.append(builders, batch.bytes, longest)
    count = count + batch.count
  end
  return count
end

local function from_item(builders, count)
  if not builders[1] then
    return { "(SELECT FROM pg_catalog.generate_series(1, ", { value = count }, "::bigint)) AS moonshard_rows" }
  end
  local pieces, names = {}, {}
  for i, builder in ipairs(builders) do
    pieces[2 * i - 1] = i == 1 and "unnest(" or "::text[], "
    pieces[2 * i] = { value = arrays.finish(builder) }
    names[i] = "c" .. i
  end
  pieces[#pieces + 1] = "::text[]) AS moonshard_rows(" .. table.concat(names, ", ") .. ")"
  return pieces
end

---Drains and closes a cursor. Raises 54000 as soon as the statement holds more than its limits.
---@param cursor moonshard.Cursor
---@param options moonshard.SpoolOptions
---@return moonshard.Spool
function spool.collect(cursor, options)
  local columns = cursor.columns
  local builders, longest = arrays.begin(#columns), {}
  local ok, count = pcall(drain, cursor, builders, longest, options)
  cursor:close()
  if not ok then
    for _, builder in ipairs(builders) do builder:free() end
    error(count, 0)
  end
  local found = casts.of(columns, options)
  return setmetatable({
    count = count,
    columns = columns,
    longest = longest,
    source = options.origin.source,
    from = from_item(builders, count),
    types = found.types,
    type_sql = found.type_sql,
    typed = cursor.exact_text == false and found.typed_if_inexact or found.typed,
  }, Spool)
end

---@param source string
---@param pieces moonshard.SqlPiece[]
---@return moonshard.SourceSql
function spool.unit(source, pieces)
  local parts, params = {}, {}
  for i, piece in ipairs(pieces) do
    if type(piece) == "table" then params[#params + 1] = piece.value end
    parts[i] = type(piece) == "table" and "$" .. #params or piece
  end
  return { source = source, sql = table.concat(parts), params = params }
end

---@param names? string[] for the columns, in place of their own
---@param values? string[] SQL for the columns, in place of `typed`
---@return string list a select list
function Spool:targets(names, values)
  local targets = {}
  for i, column in ipairs(self.columns) do
    targets[i] = (values or self.typed)[i] .. " AS " .. quote.name(names and names[i] or column.name)
  end
  return table.concat(targets, ", ")
end

---@param before string
---@param after? string
---@return moonshard.SqlPiece[] pieces `from`, with SQL around it
function Spool:between(before, after)
  local pieces = table.move(self.from, 1, #self.from, 2, { before })
  pieces[#pieces + 1] = after
  return pieces
end

---@param position integer
---@return string? array the column's values as an array literal, if the rows are in memory
function Spool:column(position)
  local piece = self.from and self.from[2 * position]
  return type(piece) == "table" and piece.value or nil
end

---@param names? string[] for the columns, in place of their own
---@return moonshard.SqlPiece[] query
function Spool:select(names)
  return self:between("SELECT " .. self:targets(names) .. " FROM ")
end

return spool
