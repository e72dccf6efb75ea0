-- An engine on fresh shards, beside one plain database that gets the same statements.
local Engine = require "moonshard.engine"
local assert = require "luassert"
local config = require "moonshard.config"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local host = require "moonshard.standalone.host"
local pools = require "moonshard.exec.pools"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"
local shape = require "moonshard.ffi.shape"

local world = {}

local World = {}
World.__index = World

local function statements_in(path)
  local file = assert(io.open(path))
  local text, statements = file:read("*a"), {}
  file:close()
  for i, span in ipairs(shape.split(text)) do
    statements[i] = text:sub(span.start + 1, span.stop)
  end
  return statements
end

local function load_rules(given)
  if given:find("\n") then return config.parse(given, "spec/fixtures/inline.yaml") end
  return config.load(given)
end

-- options.rules   a path or YAML text; the hosts and databases of its data sources are replaced
-- options.setup   statements to run after the rules' schema file, such as `require "spec.fixtures.rows"`
-- options.engine  options for the engine
function world.new(options)
  options = options or {}
  local server, rules = postgres.shared(), load_rules(options.rules or "spec/fixtures/rules.yaml")
  for _, source in ipairs(rules.sources) do
    source.host, source.port, source.database = server.host, server.port, server:fresh_database()
    source.user, source.password = server.user, server.password
  end
  local w = setmetatable({ server = server, reference_database = server:fresh_database() }, World)
  w.engine = Engine.new(rules, host, options.engine or {})
  w.session = w.engine:session()
  w.reference_pools = pools.new({ sources = { server:source("reference", w.reference_database, { size = 1 }) } }, host)
  w.reference_dispatcher = dispatchers.new(w.reference_pools)
  for _, list in ipairs({ rules.schema_file and statements_in(rules.schema_file) or {}, options.setup or {} }) do
    for _, sql in ipairs(list) do
      assert(w.session:raw(sql))
      assert(w:reference(sql))
    end
  end
  return w
end

-- Runs a statement on the plain database alone, and answers as `session:raw` does.
function World:reference(sql, params)
  local dispatcher = self.reference_dispatcher
  local ok, cursors = pcall(dispatcher.run, dispatcher, { { source = "reference", sql = sql, params = params } }, false)
  if ok then return result.raw(cursors[1]) end
  return errors.report(cursors)
end

local function is_ordered(sql)
  return sql:gsub("'[^']*'", ""):gsub("%b()", ""):lower():find("order%s+by") ~= nil
end

local function comparable(answer, ordered)
  local rows = {}
  for i, row in ipairs(answer.rows) do
    local cells = {}
    for j, cell in ipairs(row) do
      cells[j] = type(cell) == "string" and ("%q"):format(cell) or "NULL"
    end
    rows[i] = table.concat(cells, ", ")
  end
  if not ordered then table.sort(rows) end
  return { columns = answer.columns, rows = rows, count = answer.count }
end

-- Runs a statement on both sides and asserts one outcome. Returns what `session:raw` gave.
-- Row order counts when the outermost query has an ORDER BY.
function World:same(sql, params)
  local expected, expected_message, expected_state = self:reference(sql, params)
  local answer, message, sqlstate = self.session:raw(sql, params)
  local report = ("%s\nPostgreSQL: %s\nengine: %s"):format(sql, expected_message or "ok", message or "ok")
  assert.same(expected_state, sqlstate, report)
  if not answer then return nil, message, sqlstate end
  local ordered = is_ordered(sql)
  assert.same(comparable(expected, ordered), comparable(answer, ordered), sql)
  return answer
end

-- Calls a function with the session in a read-only transaction on every data source.
function World:read_only(fn, ...)
  local dispatcher, units = self.session.dispatcher, {}
  for i, source in ipairs(self.engine.rules.source_names) do
    units[i] = { source = source, sql = "SET TRANSACTION READ ONLY" }
  end
  return dispatcher:atomically(function(...)
    dispatcher:run(units)
    return fn(...)
  end, ...)
end

-- Reads one data source directly, and returns the raw result. Raises on failure.
function World:on(source, sql, params)
  return self.server:query(self.engine.rules.source_named[source].database, sql, params)
end

function World:close()
  self.session:close()
  self.engine:close()
  self.reference_dispatcher:close()
  self.reference_pools:close()
end

return world
