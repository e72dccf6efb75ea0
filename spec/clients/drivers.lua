-- The specs of `make test-clients`. Each program prints what it sees, which must be what it sees on one PostgreSQL.
local clients = require "spec.support.clients"

local SCHEMA = "spec/clients/schema.sql"

describe("through moonshard serve, one PostgreSQL's answers reach", function()
  for _, case in ipairs {
    { "psycopg 3", SCHEMA, "after cancel", { clients.PYTHON, "spec/clients/with_psycopg.py" } },
    { "asyncpg", SCHEMA, "after cancel", { clients.PYTHON, "spec/clients/with_asyncpg.py" } },
    { "the JDBC driver", SCHEMA, "session:",
      { "java", "-cp", "/usr/share/java/postgresql.jar", "spec/clients/WithJdbc.java" } },
    { "node-postgres", SCHEMA, "after cancel",
      { "env", "NODE_PATH=build/node-pg/usr/share/nodejs", "node", "spec/clients/with_node.js" } },
    { "SQLAlchemy and Alembic", SCHEMA, "totals:", { clients.PYTHON, "spec/clients/with_sqlalchemy.py" } },
    { "Django", false, "tables:", { clients.PYTHON, "spec/clients/with_django.py" } },
  } do
    local name, schema, last_line, command = unpack(case)
    it(name, function()
      local pair = clients.new(schema)
      finally(function() pair:close() end)
      assert.matches(last_line, pair:same(command))
    end)
  end
end)
