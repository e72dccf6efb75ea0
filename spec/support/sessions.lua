-- Compares a session with one PostgreSQL connection, on which transactions and settings last.
local assert = require "luassert"
local connections = require "moonshard.pg.connection"
local cursor = require "moonshard.pg.cursor"
local host = require "moonshard.standalone.host"
local result = require "moonshard.pg.result"
local world = require "spec.support.world"

local sessions = {}

-- Customer 1 is on ds_1, and customer 2 on ds_0.
local ROWS = {
  "INSERT INTO customer VALUES (1, 'a', 'x', '2024-01-31'), (2, 'b', 'y', '2023-02-01'), (3, 'c', 'x', '2024-03-02')",
}

local function ask(connection, sql)
  connection:queue(sql)
  connection:flush()
  local reply, failure = connection:read()
  failure = connection:finish() or failure
  return failure and failure.sqlstate or result.raw(cursor.buffered(reply)).rows
end

-- A world, with `steps`: it runs each line on both sides, and asserts the same rows or SQLSTATE.
function sessions.world(props, pool)
  local file = assert(io.open "spec/fixtures/rules.yaml")
  local rules = file:read "*a":gsub('(ds_%d")}', "%1" .. (pool and ", " .. pool or "") .. "}")
  file:close()
  local w = world.new { rules = rules .. "props: {" .. (props or "") .. "}\n", setup = ROWS }
  local reference = connections.open(w.server:source("reference", w.reference_database), host)
  function w.steps(lines)
    for sql in lines:gmatch "%S[^\n]*" do
      local answer, message, sqlstate = w.session:raw(sql)
      assert.same(ask(reference, sql), answer and answer.rows or sqlstate, sql .. "\n" .. (message or ""))
    end
  end
  local close = w.close
  function w.close()
    reference:close()
    close(w)
  end
  return w
end

-- The first column of an answer, as one string; or its SQLSTATE.
function sessions.column(session, sql, params)
  local answer, _, sqlstate = session:raw(sql, params)
  local values = {}
  for i, row in ipairs(answer and answer.rows or {}) do values[i] = tostring(row[1]) end
  return sqlstate or table.concat(values, " ")
end

return sessions
