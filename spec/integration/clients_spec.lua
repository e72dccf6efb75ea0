-- psql, psycopg and pgbench against `moonshard serve`. `make test-clients` has the other drivers.
local clients = require "spec.support.clients"
local postgres = require "spec.support.postgres"

describe("real clients get one PostgreSQL's answers:", function()
  local pair

  setup(function() pair = clients.new "spec/clients/schema.sql" end)
  teardown(function() pair:close() end)

  it("psycopg", function()
    assert.matches("after cancel", pair:same { clients.PYTHON, "spec/clients/with_psycopg.py" })
  end)

  it("psql's listings and descriptions", function()
    assert.matches("Referenced by", pair:psql("-f", "spec/clients/describe.psql"))
  end)

  it("pgbench, as it loads its tables and in each protocol", function()
    local pgbench = postgres.shared().bin .. "/pgbench"
    pair:run { pgbench, "--initialize", "--quiet" }
    for seed, protocol in ipairs { "simple", "extended", "prepared" } do
      local report = pair:run { pgbench, "--no-vacuum", "--protocol", protocol, "--client", 2, "--transactions", 10,
        "--random-seed", seed }
      assert.matches("processed: 20/20", report)
    end
    assert.matches("\n60|", pair:psql("-c", [[SELECT count(*), sum(delta), (SELECT sum(bbalance) FROM pgbench_branches),
      (SELECT sum(aid::bigint * abalance) || '/' || count(*) FROM pgbench_accounts) FROM pgbench_history]]))
  end)
end)
