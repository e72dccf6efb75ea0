-- COPY ... TO STDOUT. It runs as a streamed SELECT, so snapshots, encryption, masks and decorators apply as they do to
-- any query, and the core writes the rows in COPY's format.
--   COPY t (a, b) TO STDOUT  ->  SELECT a, b FROM ONLY t
-- Only PostgreSQL knows each type's binary form, and each encoding. So for those, a server converts every batch.
local bit = require "bit"
local block = require "moonshard.session.block"
local catalog = require "moonshard.catalog"
local collections = require "moonshard.util.collections"
local copy_out = require "moonshard.ffi.copy_out"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local json = require "cjson"
local parse = require("moonshard.sql.copy_to").parse
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local copy_to = {}

local BINARY_HEADER, BINARY_TRAILER = "PGCOPY\n\255\r\n\0" .. ("\0"):rep(8), "\255\255"
local NOT_TABLES = {
  v = "view", m = "materialized view", f = "foreign table", S = "sequence", p = "partitioned table",
}
local TYPE_NAMES = [[
SELECT pg_catalog.format_type(type, -1) FROM pg_catalog.unnest($1::pg_catalog.oid[]) WITH ORDINALITY t (type, n)
ORDER BY n]]
local RECORDS = [[
SELECT pg_catalog.encode(pg_catalog.string_agg(pg_catalog.record_send(ROW(%s)), '' ORDER BY n), 'hex')
FROM pg_catalog.json_array_elements($1::pg_catalog.json) WITH ORDINALITY t (r, n)]]
local CONVERT = "SELECT pg_catalog.encode(pg_catalog.convert_to($1, $2), 'hex')"

local function fail(sqlstate, format, ...)
  error(errors.new(sqlstate, format:format(...)), 0)
end

local function must(answer, message, sqlstate)
  return answer or fail(sqlstate, "%s", message)
end

local function ask(session, source, sql, params)
  session.dispatcher.deadline:set(nil)
  local unit = { source = source or session.generation.rules.default_source, sql = sql, params = params }
  return result.first_column(session.dispatcher:run({ unit })[1])
end

-- In a query, `t.ctid` and `t.to_json` would be valid too.
local function check_columns(session, copy, relation)
  local encrypted = session.generation.rules:encrypted_columns(copy.schema, copy.table) or {}
  for _, names in ipairs { copy.columns or {}, copy.force_quote ~= "*" and copy.force_quote or {} } do
    for _, name in ipairs(names) do
      local column = relation.column_named[name]
      if column and column.generated then fail("42P10", 'column "%s" is a generated column', name) end
      if not (column or collections.any(encrypted, function(each) return each.name == name end)) then
        fail("42703", 'column "%s" of relation "%s" does not exist', name, copy.table)
      end
    end
  end
end

local function table_query(session, copy)
  local known = (session.block and session.block.schema_cache or session.generation.schema_cache)
  local scope = session.dispatcher.settings.scope
  session.dispatcher.deadline:set(nil)
  local store = (scope and known:within(scope) or known).catalog
  local relation = introspect.catalog(session.dispatcher, session.generation.rules, store, {})
    :get(copy.schema, copy.table)
  if relation and NOT_TABLES[relation.kind] then
    fail("42809", 'cannot copy from %s "%s": use COPY (SELECT ...) TO', NOT_TABLES[relation.kind], copy.table)
  end
  local from, is_generated, seen = " FROM ONLY " .. quote.qualified(copy.schema, copy.table), {}, {}
  for _, column in ipairs(relation and relation.columns or {}) do
    is_generated[column.name] = column.generated or nil
  end
  if relation then check_columns(session, copy, relation) end
  if not (copy.columns or next(is_generated)) then return "SELECT *" .. from end
  local list = {}
  for _, name in ipairs(copy.columns or {}) do
    if seen[name] then fail("42701", 'column "%s" specified more than once', name) end
    seen[name], list[#list + 1] = true, quote.name(copy.table) .. "." .. quote.name(name)
  end
  for _, column in ipairs(copy.columns and {} or must(session:raw("SELECT *" .. from .. " LIMIT 0")).columns) do
    if not is_generated[column.name] then list[#list + 1] = quote.name(column.name) end
  end
  return "SELECT " .. table.concat(list, ", ") .. from
end

-- Each source has its own numbers for the user's types, so those of a read are asked for by name.
local function type_names(session, query, rows)
  local oids, aliases, asked, places = {}, {}, {}, {}
  for i, column in ipairs(rows.columns) do
    oids[i], aliases[i] = column.type, "c" .. i
    if column.type >= catalog.FIRST_USER_OID and not rows.source then
      asked[#asked + 1], places[#places + 1] = ("pg_catalog.pg_typeof(c%d)::pg_catalog.text"):format(i), i
    end
  end
  local names = ask(session, rows.source, TYPE_NAMES, { "{" .. table.concat(oids, ",") .. "}" })
  if not asked[1] then return names end
  local sql = ("SELECT %s FROM (SELECT 1) one LEFT JOIN (SELECT * FROM (%s\n) q LIMIT 0) q (%s) ON true")
    :format(table.concat(asked, ", "), query, table.concat(aliases, ", "))
  for i, name in ipairs(must(session:raw(sql)).rows[1]) do names[places[i]] = name end
  return names
end

-- The positions of the columns that a decorator has changed, such as decrypted ones. No server may see those.
local function transformed(rows)
  local positions = {}
  for _, step in ipairs(rows.steps or {}) do positions[step.position] = true end
  return positions
end

-- A tuple is laid out like the body of a DataRow, and the binary form of a text is that text.
local function with_texts(tuples, rows, positions)
  local parts, at = {}, 1
  for _, row in ipairs(rows) do
    parts[#parts + 1], at = tuples:sub(at, at + 1), at + 2
    for i, value in ipairs(row) do
      local a, b, c, d = tuples:byte(at, at + 3)
      local after = at + 4 + (a == 255 and 0 or ((a * 256 + b) * 256 + c) * 256 + d)
      local n = positions[i] and type(value) == "string" and #value
      parts[#parts + 1] = n and string.char(bit.rshift(n, 24), bit.band(bit.rshift(n, 16), 255),
        bit.band(bit.rshift(n, 8), 255), bit.band(n, 255)) .. value or tuples:sub(at, after - 1)
      at = after
    end
  end
  return table.concat(parts)
end

---@return fun(batch: moonshard.Batch): string format
---@return string head
---@return string tail
local function binary_format(session, query, rows)
  local casts = {}
  for i, name in ipairs(type_names(session, query, rows)) do casts[i] = ("(r ->> %d)::%s"):format(i - 1, name) end
  local sql, hidden = RECORDS:format(table.concat(casts, ", ")), transformed(rows)
  return function(batch)
    if batch.count == 0 then return "" end
    local sent = result.raw_rows(batch, rows.columns)
    for position in pairs(hidden) do
      for _, row in ipairs(sent) do row[position] = json.null end
    end
    local tuples = copy_out.tuples(copy_out.unhex(ask(session, nil, sql, { json.encode(sent) })[1] --[[@as string]]))
    return next(hidden) and with_texts(tuples, result.raw_rows(batch, rows.columns), hidden) or tuples
  end, BINARY_HEADER, BINARY_TRAILER
end

local function forced_columns(copy, names)
  if copy.force_quote == "*" then return ("\1"):rep(#names) end
  local flags = collections.map(names, function() return "\0" end)
  for _, name in ipairs(copy.force_quote or {}) do
    -- Of several columns with that name, it means the first.
    local position = collections.index_of(names, name)
    if position then
      flags[position] = "\1"
    else
      fail(copy.columns and "42P10" or "42703", 'FORCE_QUOTE column "%s" not referenced by COPY', name)
    end
  end
  return table.concat(flags)
end

local function line_format(session, copy, columns)
  local names = {}
  for i, column in ipairs(columns) do names[i] = column.name end
  local function encoded(text)
    if not copy.encoding then return text end
    return copy_out.unhex(ask(session, nil, CONVERT, { text, copy.encoding })[1] --[[@as string]])
  end
  local forced, header = forced_columns(copy, names), copy.header and cursor.of(columns, { names }):next()
  return function(batch) return encoded(copy_out.lines(copy, forced, batch)) end,
    encoded(header and copy_out.lines(copy, ("\0"):rep(#names), header) or ""), ""
end

local function writer(sink)
  return function(chunk)
    if chunk == "" then return end
    local ok, message
    if type(sink) == "function" then ok, message = sink(chunk) else ok, message = sink:write(chunk) end
    if not ok and message then fail("58030", "could not write the data of COPY: %s", tostring(message)) end
  end
end

local function run(work, session, sql, write, on_start)
  local copy = parse(sql)
  if session.block then session.dispatcher.transaction:check_usable() end
  if copy.is_binary and session.dispatcher.settings.inexact then
    errors.refuse("binary COPY cannot run while a setting such as DateStyle makes values print inexactly: reset it")
  end
  -- As on one server, a write is undone if its rows cannot be delivered.
  work.began = copy.may_write and not session.block and must(session:query "BEGIN")
  local query = copy.query or table_query(session, copy)
  local rows, inner = session:cursor(query, true)
  work.rows = rows
  local format, head, tail
  if copy.is_binary then
    format, head, tail = binary_format(session, query, inner)
  elseif copy.encoding and next(transformed(inner)) and next(session.generation.rules.encrypted) then
    errors.refuse("a server would see the decrypted columns while it converts them: leave out ENCODING")
  else
    format, head, tail = line_format(session, copy, rows.columns)
  end
  if on_start then on_start { binary = copy.is_binary, columns = #rows.columns } end
  write(head)
  local count = 0
  for batch in rows.next do
    write(format(batch))
    count = count + batch.count
  end
  rows.close()
  write(tail)
  if work.began then must(session:query "COMMIT") end
  return { affected_rows = count }
end

---@param session moonshard.Session
---@param sql string
---@param sink file*|fun(chunk: string): any, any
---@param on_start? fun(format: { binary: boolean, columns: integer })
---@return { affected_rows: integer }? outcome
---@return string? message
---@return string? sqlstate
function copy_to.run(session, sql, sink, on_start)
  local work = {}
  local ok, answer = pcall(run, work, session, sql, writer(sink), on_start)
  if ok then return answer end
  if work.rows then pcall(work.rows.close) end
  if work.began and session.block then session:query "ROLLBACK" end
  if session.block and not session.dispatcher.transaction.failed then
    block.fail(session)
    session.failure = answer
  end
  return errors.report(answer)
end

return copy_to
