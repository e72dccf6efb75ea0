-- Rows pulled from the shards, kept in the form in which one server takes them back.
local array = require "moonshard.sql.array"
local arrays = require "moonshard.ffi.arrays"
local casts = require "moonshard.exec.spool.casts"
local clone = require "table.clone"
local errors = require "moonshard.util.errors"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local spool = {}

-- A spool that has somewhere to spill holds no more than this.
local SPILL_BYTES = 4 * 2 ^ 20
local QUOTE = ('"'):byte()
local TYPE_IS_MISSING = "SELECT pg_catalog.to_regtype($1) IS NULL"

---SQL text, or a value that is bound once however often this table is written.
---@alias moonshard.SqlPiece string|{ value: any }

---@class moonshard.SpoolOptions
---@field dispatcher moonshard.Dispatcher
---@field limits moonshard.Limits
---@field spent { rows: integer?, bytes: integer?, held: integer? } shared by all of one statement's spools
---@field label string the logical tables, for messages
---@field origin moonshard.SourceSql SQL that gives these columns
---@field collations? boolean a column may have a collation that is not its type's
---@field domains? boolean a column may be of a domain, which its rows must have again
---@field memo table lives as long as the plan
---@field spill? fun(empty: fun(): moonshard.Spool): moonshard.Spill? is asked once, when the rows have become many

---@class moonshard.Spool
---@field count integer
---@field columns moonshard.ResultColumn[]
---@field longest integer[] bytes in each column's longest text; empty with no rows
---@field source string where the types were looked up
---@field from moonshard.SqlPiece[] a FROM item `moonshard_rows` whose columns c1, c2... are the shards' text
---@field table? moonshard.SpillTable has the rows, if they have spilled. Only its source can then read `from`.
---@field everywhere? moonshard.SqlPiece[] reads a copy of the rows, which each source that they are sent to has
---@field is_subset? boolean it has only some of the rows that were fetched
---@field parsed? (string|lightuserdata)[][] the columns that `values` has given
---@field key_sets? table<moonshard.KeySource, moonshard.KeySet|false> those that were asked for
---@field types moonshard.Type[]
---@field type_sql string[]
---@field typed string[] each column with its type and collation; reading one that has no such form refuses
local Spool = {}
Spool.__index = Spool

local function exceeded(options, unit)
  errors.raise("limit_exceeded", "the statement needs more than %d %s from the shards, reached while reading %s: "
    .. "narrow it, or raise max-gather-%s", options.limits[unit], unit, options.label, unit)
end

local function charge(options, batch)
  local spent, limits = options.spent, options.limits
  spent.rows, spent.bytes = (spent.rows or 0) + batch.count, (spent.bytes or 0) + #batch.bytes
  if spent.rows > limits.rows then exceeded(options, "rows") end
  if spent.bytes > limits.bytes then exceeded(options, "bytes") end
end

local function hold(self, builders, batch, options)
  local spent, limit = options.spent, options.limits.held_bytes
  spent.held = (spent.held or 0) + #batch.bytes
  if spent.held > limit then
    errors.raise("limit_exceeded", "the statement must hold more than %d bytes from the shards in memory, reached "
      .. "while reading %s: narrow it, or raise max-gather-bytes. Only a read outside a transaction can use a "
      .. "temporary table instead, and INSERT ... SELECT an unlogged one if its role may create tables",
      limit, options.label)
  end
  arrays.append(builders, batch.bytes, self.longest)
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

local function find_types(self, cursor, options)
  local found = casts.of(self.columns, options)
  self.types, self.type_sql = found.types, found.type_sql
  self.typed = cursor.exact_text == false and found.typed_if_inexact or found.typed
end

local function drain(self, cursor, builders, options)
  local function pull()
    local batch = cursor:next()
    if not batch then return nil end
    charge(options, batch)
    self.count = self.count + batch.count
    return batch
  end
  local first, bytes, spill = {}, 0, nil
  while options.spill and bytes <= SPILL_BYTES do
    local batch = pull()
    if not batch then break end
    first[#first + 1], bytes = batch, bytes + #batch.bytes
  end
  if options.spill and bytes > SPILL_BYTES then
    spill = options.spill(function()
      find_types(self, cursor, options)
      self.from = from_item(builders, 0)
      return self
    end)
  end
  for batch in function() return table.remove(first, 1) or pull() end do
    if spill then spill:add(batch) else hold(self, builders, batch, options) end
  end
  if not spill then return end
  self.from, self.table = { spill:finish() .. " AS moonshard_rows" }, spill.table
end

---Drains and closes a cursor. Raises 54000 as soon as the statement has fetched more than its limits.
---@param cursor moonshard.Cursor
---@param options moonshard.SpoolOptions
---@return moonshard.Spool
function spool.collect(cursor, options)
  local columns = cursor.columns
  local self = setmetatable({ count = 0, columns = columns, longest = {}, source = options.origin.source }, Spool)
  local builders = arrays.begin(#columns)
  local ok, failure = pcall(drain, self, cursor, builders, options)
  cursor:close()
  if not ok then
    for _, builder in ipairs(builders) do builder:free() end
    error(failure, 0)
  end
  if not self.types then find_types(self, cursor, options) end
  if not self.table then self.from = from_item(builders, self.count) end
  if self.table and self.table.is_typed then
    self.typed = {}
    for i = 1, #self.columns do self.typed[i] = "moonshard_rows.c" .. i end
  end
  return self
end

---Refuses if a column holds the rows of a table that a data source does not have.
---@param dispatcher moonshard.Dispatcher
---@param source string
function Spool:check_row_types(dispatcher, source)
  for i, column_type in ipairs(source ~= self.source and self.types or {}) do
    local question = column_type.is_row and { source = source, sql = TYPE_IS_MISSING, params = { column_type.sql } }
    if question and result.first_column(dispatcher:run({ question })[1])[1] == "t" then
      errors.refuse('column "%s" holds rows of %s, a type that data source "%s" does not have',
        self.columns[i].name, column_type.sql, source)
    end
  end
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

-- A spool writes `{"7",NULL,"8"}`. With no escapes, plain searches can split that, and LuaJIT compiles those.
local function elements_of(literal)
  if literal:find("\\", 1, true) then return array.parse(literal) end
  local elements, count, at = {}, 0, 2
  while at < #literal do
    count = count + 1
    if literal:byte(at) == QUOTE then
      local stop = assert(literal:find('"', at + 1, true))
      elements[count], at = literal:sub(at + 1, stop - 1), stop + 2
    else
      elements[count], at = null, at + #"NULL,"
    end
  end
  return elements
end

---@param position integer
---@return (string|lightuserdata)[]? values a column's text and NULLs, if the rows are in memory
function Spool:values(position)
  local literal = self:column(position)
  self.parsed = self.parsed or {}
  self.parsed[position] = self.parsed[position] or literal and elements_of(literal)
  return self.parsed[position]
end

---@param numbers integer[] of some rows, which must be in memory
---@return moonshard.Spool
function Spool:subset(numbers)
  local part = setmetatable(clone(self), Spool)
  part.count, part.from, part.parsed, part.key_sets, part.is_subset = #numbers, clone(self.from), {}, nil, true
  for position = 1, #self.columns do
    local all, own = assert(self:values(position)), {}
    for i, number in ipairs(numbers) do own[i] = all[number] end
    part.parsed[position], part.from[2 * position] = own, { value = array.parameter(own) }
  end
  return part
end

---@param names? string[] for the columns, in place of their own
---@return moonshard.SqlPiece[] query
function Spool:select(names)
  return self:between("SELECT " .. self:targets(names) .. " FROM ")
end

return spool
