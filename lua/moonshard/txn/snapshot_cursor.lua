-- Gives several queries one snapshot inside a READ COMMITTED transaction, where each would normally take its own.
--
-- PostgreSQL cannot import a snapshot at that level, and another connection would not see the transaction's writes.
-- But a cursor keeps its snapshot, and a STABLE function runs under that of its caller. So one cursor holds the
-- snapshot, and each time that it is moved, it calls a STABLE function which opens the next query as a cursor:
--
--   DECLARE s CURSOR FOR SELECT moonshard.hold_snapshot_v1(...); MOVE s
--   MOVE s                                                   -- takes the snapshot
--   SET LOCAL moonshard.query = 'SELECT ...'; MOVE s         -- opens the cursor s_1, whose rows are then fetched
--
-- The snapshot is taken by a MOVE, and not by DECLARE, because the commit gate is held in a savepoint. Rolling that
-- back would drop a cursor that was declared in it.
local array = require "moonshard.sql.array"
local control_connection = require "moonshard.pg.control_connection"
local metadata = require "moonshard.pg.metadata"
local null = require "moonshard.util.null"
local parse = require "moonshard.ffi.parse"
local value = require "moonshard.util.value"

local snapshot_cursor = {}

-- Neither function fixes search_path, since the query needs the user's.
-- A VOLATILE function in SQL takes a snapshot for its first row, and computes the others only as they are asked for.
---@type moonshard.MetadataTable
local FUNCTIONS = {
  name = "hold_snapshot_v1", needed_by = "a read of several nodes in a transaction",
  functions = {
    "%s.open_cursor_v1(portal pg_catalog.refcursor) RETURNS boolean LANGUAGE plpgsql STABLE "
      .. "SET cursor_tuple_fraction = 1 AS "
      .. "$$BEGIN OPEN portal NO SCROLL FOR EXECUTE pg_catalog.current_setting('moonshard.query'); RETURN true; END$$",
    "%s.hold_snapshot_v1(prefix pg_catalog.text, lasts boolean) RETURNS SETOF boolean LANGUAGE sql VOLATILE AS "
      .. "$$WITH RECURSIVE counter (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM counter WHERE lasts) SELECT CASE "
      .. "WHEN n > 0 THEN %s.open_cursor_v1(pg_catalog.concat(prefix, n)::pg_catalog.refcursor) END FROM counter$$",
  },
}

-- The first call gives one row and ends. It is there because PostgreSQL starts a function afresh if its first call was
-- in a savepoint that has since ended.
local DECLARE = "DECLARE %s NO SCROLL CURSOR FOR SELECT %s('%s_', lasts) FROM (VALUES (false), (true)) calls (lasts)"
-- A function cannot pass on parameters whose number and types vary, so they become literals such as ('7'::integer).
local SET_QUERY_WITH_VALUES = [[
SELECT pg_catalog.set_config('moonshard.query', pg_catalog.format($1, VARIADIC ARRAY(
  SELECT pg_catalog.format('(%L::%s)', given, pg_catalog.format_type(type, -1))
  FROM ROWS FROM (pg_catalog.unnest($2::pg_catalog.text[]), pg_catalog.unnest($3::pg_catalog.oid[])) p (given, type)
)), true) IS NULL]]
local SET_QUERY = "SELECT pg_catalog.set_config('moonshard.query', $1, true) IS NULL"
local LOCK_STRENGTHS = { update = true, no = true, share = true, key = true }

---@type table<moonshard.Pool, string> the function's qualified name, once it is known to exist
local function_on = setmetatable({}, { __mode = "k" })
local declared = 0

---@class moonshard.SnapshotCursor
---@field pool moonshard.Pool
---@field name string
---@field opened integer how many queries it has opened
---@field portals string[] those that it must close
local SnapshotCursor = {}
SnapshotCursor.__index = SnapshotCursor

---Makes the functions on the pool's data source, unless they are there.
---@param pool moonshard.Pool
---@return moonshard.SnapshotCursor
function snapshot_cursor.new(pool)
  function_on[pool] = function_on[pool]
    or control_connection.run(pool.source, pool.host, metadata.create, FUNCTIONS).table
  declared = declared + 1
  local name = ("moonshard_snapshot_%d"):format(declared)
  return setmetatable({ pool = pool, name = name, opened = 0, portals = { name } }, SnapshotCursor)
end

---@return string[] commands declare the cursor, which has no snapshot yet
function SnapshotCursor:declaration()
  return { DECLARE:format(self.name, function_on[self.pool], self.name), self:move() }
end

---Call if the declaration fails, since someone may have dropped the functions.
function SnapshotCursor:distrust()
  function_on[self.pool] = nil
end

---@return string command the first one after the declaration takes the snapshot
function SnapshotCursor:move()
  return "MOVE " .. self.name
end

---A STABLE function cannot lock rows. A query that does sees their latest versions anyway.
---@param sql string
---@return boolean
function snapshot_cursor.can_open(sql)
  if not sql:find "%f[%a][Ff][Oo][Rr]%A" then return true end
  local tokens, previous = parse.tokens(sql), nil
  for i = 1, tokens.n do
    local word = tokens.kind[i] == "word" and sql:sub(tokens.start[i] + 1, tokens.stop[i]):lower()
    if previous == "for" and LOCK_STRENGTHS[word] then return false end
    previous = word
  end
  return true
end

---Turns `a % $2` into `a %% %2$s`, for PostgreSQL's `format`.
local function format_string(sql)
  -- The form feed makes the scanner report every item of a list.
  local text = "\f" .. sql
  local tokens, pieces, copied = parse.tokens(text), {}, 1
  for i = 1, tokens.n do
    if tokens.kind[i] == "param" then
      pieces[#pieces + 1] = text:sub(copied + 1, tokens.start[i]):gsub("%%", "%%%%")
      pieces[#pieces + 1] = ("%%%d$s"):format(tonumber(text:sub(tokens.start[i] + 2, tokens.stop[i])))
      copied = tokens.stop[i]
    end
  end
  pieces[#pieces + 1] = text:sub(copied + 1):gsub("%%", "%%%%")
  return table.concat(pieces)
end

local function query_with_values(unit)
  local texts, types = {}, {}
  for i, oid in ipairs(unit.types) do texts[i], types[i] = value.text(unit.params[i]) or null, tostring(oid) end
  return { format_string(unit.sql), (array.format(texts)), (array.format(types)) }
end

---Like `connection:queue`, for a query that is to see this snapshot.
---@param connection moonshard.Connection
---@param unit moonshard.SourceSql with the type of every parameter
---@param row_limit? integer the caller then fetches the rest from the portal, and closes it
---@return string portal
function SnapshotCursor:queue(connection, unit, row_limit)
  self.opened = self.opened + 1
  local portal = ("%s_%d"):format(self.name, self.opened)
  if not row_limit then table.insert(self.portals, portal) end
  local has_values = unit.params and (unit.params.n or #unit.params) > 0
  connection:queue_unread(has_values and SET_QUERY_WITH_VALUES or SET_QUERY,
    has_values and query_with_values(unit) or { unit.sql })
  connection:queue_unread(self:move())
  -- `SELECT $1` and `SELECT ('7'::integer)` name their columns differently.
  connection:queue_cursor(portal, row_limit, has_values and unit or nil)
  return portal
end

---Closes it ahead of the connection's next request. Queries that are being streamed keep the snapshot.
---@param connection moonshard.Connection
function SnapshotCursor:close(connection)
  for _, portal in ipairs(self.portals) do connection:queue_close(portal) end
end

return snapshot_cursor
