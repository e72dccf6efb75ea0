-- A session beside one PostgreSQL connection. Both get the same statements, but for those that the engine declines.
local connections = require "moonshard.pg.connection"
local cursor = require "moonshard.pg.cursor"
local host = require "moonshard.standalone.host"
local judge = require "spec.differential.judge"
local lists = require "spec.differential.lists"
local result = require "moonshard.pg.result"
local tables = require "spec.differential.writes.tables"
local views = require "spec.differential.writes.views"
local world = require "spec.support.world"

local Twins = {}
Twins.__index = Twins

local UNSORTED = { sorted = {} }
-- Beside refusals, the engine has its own failures for a row with no key, no node or no parent.
local DECLINES = { ["0A000"] = true, ["23502"] = true, ["23503"] = true, ["23514"] = true }

local function pipeline(connection, statements)
  local reply, failure = nil, nil
  for _, each in ipairs(statements) do connection:queue(each.sql, each.params) end
  connection:flush()
  for _ = 1, #statements do
    if not failure then reply, failure = connection:read() end
  end
  failure = connection:finish() or failure
  if failure then return nil, failure.message, failure.sqlstate end
  return result.raw(cursor.buffered(reply))
end

-- Keeps a copy of a table's first rows beside it, since loading them through the engine takes longer than a sequence.
local function save_rows(self, connection, name)
  local copy = "pg_temp.first_" .. name
  assert(pipeline(connection, { { sql = ("CREATE TABLE %s AS TABLE %s"):format(copy, name) } }))
  self.restore[connection] = lists.join(self.restore[connection] or {},
    { { sql = "DELETE FROM " .. name }, { sql = ("INSERT INTO %s TABLE %s"):format(name, copy) } })
end

function Twins.new()
  local w = world.new { rules = tables.rules, setup = lists.join(tables.definitions, views.definitions, tables.rows) }
  local self = setmetatable({ world = w, direct = {}, restore = {}, routed = {} }, Twins)
  self.connection = connections.open(w.server:source("reference", w.reference_database), host)
  for _, source in ipairs(w.engine.rules.sources) do
    self.direct[source.name] = connections.open(w.server:source(source.name, source.database), host)
  end
  for _, source in ipairs(tables.all) do
    save_rows(self, self.connection, source.name)
    for _, node in ipairs(w.engine.rules:table(nil, source.name).nodes) do
      save_rows(self, self.direct[node.source], node.table)
    end
  end
  return self
end

-- Statements in one pipeline share an implicit transaction, as those of one string do.
function Twins:reference(statements)
  return pipeline(self.connection, statements)
end

function Twins:on(source, sql)
  return assert(pipeline(self.direct[source], { { sql = sql } }))
end

function Twins:reset()
  for _, sql in ipairs { "ROLLBACK", "RESET ALL" } do
    assert(self.world.session:raw(sql))
    assert(self:reference { { sql = sql } })
  end
  for connection, statements in pairs(self.restore) do assert(pipeline(connection, statements)) end
end

-- Which of a statement's faults is met first depends on the order of its rows, and of its steps.
local function are_alike(actual, expected)
  if not (actual and expected) then return actual == expected end
  return actual == expected or actual:find "^2[123]" and (expected:find "^2[123]" or expected:find "^42")
end

-- Runs one statement, or several as one string. Returns { fault?, detail?, outcome? }.
function Twins:run(statements)
  local session, last = self.world.session, statements[#statements]
  local sql = table.concat(lists.times(#statements, function(i) return statements[i].sql end), "; ")
  local ran, actual, message, sqlstate = pcall(session.raw, session, sql, last.params)
  if not ran then return { fault = "crash", detail = tostring(actual) } end
  if DECLINES[sqlstate] and (sqlstate == "0A000" or not message:find "violates") then
    self:reference { { sql = "SELECT 1 / 0" } }
    return { outcome = "declined " .. sqlstate }
  end
  local expected, expected_message, expected_state = self:reference(statements)
  if not are_alike(sqlstate, expected_state) then
    local fault = ("%s instead of %s"):format(sqlstate or "success", expected_state or "success")
    return { fault = fault, detail = ("%s; got %s"):format(expected_message or "success", message or "success") }
  end
  if sqlstate then return { outcome = "error " .. sqlstate } end
  local fault, detail = judge.compare(last.sorted and last or UNSORTED, expected, actual)
  return { fault = fault, detail = detail, outcome = (actual.count or 0) > 0 and "rows" or "no rows" }
end

function Twins:compare_rows(source)
  local verdict = self:run { { sql = "SELECT * FROM " .. source.name } }
  return verdict.fault and { fault = "contents of " .. source.name, detail = verdict.detail }
end

local function sources_by_key(self, name, column)
  local source_of = {}
  for _, node in ipairs(self.world.engine.rules:table(nil, name).nodes) do
    local found = self:on(node.source, ("SELECT %s FROM %s"):format(column, node.table))
    for _, row in ipairs(found.rows) do source_of[row[1]] = node.source end
  end
  return source_of
end

-- A row is found by its keys only on its own node, and each copy of a broadcast table must hold every row.
local function misplaced(self, source)
  local w, keys = self.world, lists.having(source, "key", true)
  local logical = w.engine.rules:table(nil, source.name)
  local parent_sources = source.parent and sources_by_key(self, source.parent, keys[1].name)
  for _, node in ipairs(logical.nodes) do
    local sql = ("SELECT %s FROM %s"):format(keys[1] and lists.commas(keys, "name") or "*", node.table)
    local found = self:on(node.source, sql)
    if logical.kind == "broadcast" then
      local fault, detail = judge.compare(UNSORTED, assert(self:reference { { sql = sql } }), found)
      if fault then return detail end
    end
    local where = lists.times(#keys, function(i) return keys[i].name .. " = $" .. i end)
    sql = ("SELECT FROM %s WHERE %s"):format(source.parent or source.name, table.concat(where, " AND "))
    for _, row in ipairs(keys[1] and found.rows or {}) do
      local question = sql .. lists.commas(row)
      local unit = self.routed[question] or assert(w.engine:plan(sql, unpack(row))).units[1]
      self.routed[question] = unit
      -- A child lies with its parent, which may have moved. One whose parent is gone may lie anywhere.
      local home = source.parent and (parent_sources[row[1]] or node.source) or unit.source
      if home ~= node.source or not (source.parent or unit.sql:find(node.table, 1, true)) then
        return ("(%s) lies on %s.%s"):format(lists.commas(row), node.source, node.table)
      end
    end
  end
end

-- For a session that is in no transaction.
function Twins:check_table(source)
  local detail = misplaced(self, source)
  return detail and { fault = "placement in " .. source.name, detail = detail } or self:compare_rows(source)
end

function Twins:close()
  for connection in pairs(self.restore) do connection:close() end
  self.world:close()
end

return Twins
