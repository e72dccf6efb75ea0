local Session = require "moonshard.session"
local deployment = require "spec.support.deployment"
local moonshard = require "moonshard"

local READ = "SELECT 12 / (id - 4) AS n, place FROM t WHERE id = $1"

describe("a repeated read of one node through engine:query", function()
  local site, engine, lines

  local function on_ds_0(sql)
    return site.server:query(site.databases[0], sql)
  end

  -- Once a second a session checks the table, so the next call is asked too.
  local function without_session(...)
    local new = Session.new
    finally(function() Session.new = new end)
    for _ = 1, 5 do
      local made = false
      Session.new = function(owner)
        made = true
        return new(owner)
      end
      local answer = { engine:query(...) }
      if not made then return answer end
      Session.new = new
      engine:query(READ, 2)
    end
    error("every call made a session")
  end

  local function start(props)
    site, lines = deployment.new(), {}
    local function log(line) table.insert(lines, line) end
    engine = assert(moonshard.load(site:write { size = 1, props = props }, { log = log }))
    for _ = 1, 10 do assert(engine:query(READ, 2)) end
  end

  after_each(function()
    engine:close()
    site:remove()
  end)

  it("needs no session for its rows or its failure, and is counted and logged", function()
    start "slow-statement-milliseconds: 0"
    assert.same({ { { n = 12, place = "ds_1" } } }, without_session(READ, 5))
    assert.same({ {} }, without_session(READ, 50))
    assert.same({ nil, "division by zero", "22012" }, without_session(READ, 4))
    assert.matches("failed with 22012: SELECT %? /", lines[#lines])
    local samples = deployment.samples(engine:metrics())
    assert.equal(#lines, samples['statements_total{tier="relay"}'])
    assert.equal(0, samples['pool_connections_in_use{source="ds_0"}'])
  end)

  it("sends a lone number with all its digits", function()
    start()
    local texts = { [0.5] = "0.5", [-3] = "-3", [2 ^ 31] = "2147483648", [2 ^ 53 - 1] = "9007199254740991", [0] = "0" }
    for number, text in pairs(texts) do
      assert.same({ { v = text } }, engine:query("SELECT $1::text AS v FROM t WHERE id = 2", number))
    end
  end)

  it("sees a column's new type", function()
    start()
    on_ds_0 "ALTER TABLE t ALTER place TYPE int USING 7"
    assert.same({ { n = -6, place = 7 } }, engine:query(READ, 2))
  end)

  it("outlives its connection", function()
    start()
    on_ds_0 [[SELECT pg_terminate_backend(pid) FROM pg_stat_activity
      WHERE datname = current_database() AND pid <> pg_backend_pid()]]
    assert.same({ { n = -6, place = "ds_0" } }, engine:query(READ, 2))
  end)

  it("obeys the statement timeout", function()
    start()
    local other = assert(moonshard.load(site:write {}))
    local holder = other:session()
    assert(holder:query "BEGIN")
    holder.dispatcher:run { { source = "ds_0", sql = "LOCK t" } }
    engine.rules.limits.statement_timeout = 200
    local _, message, sqlstate = engine:query(READ, 2)
    engine.rules.limits.statement_timeout = 0
    holder:close()
    other:close()
    assert.same({ "canceling statement due to statement timeout", "57014" }, { message, sqlstate })
    assert.same({ { n = -6, place = "ds_0" } }, engine:query(READ, 2))
  end)
end)
