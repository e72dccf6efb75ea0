-- FOR UPDATE over several nodes locks the rows that one PostgreSQL would, and in the same order.
local blocked = require("spec.support.contention").blocked
local column = require("spec.support.sessions").column
local host = require "moonshard.standalone.host"
local order = require "moonshard.txn.order"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
    job: &by_id
      actualDataSources: ds_0, ds_1
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: four}}
    keyless: *by_id
    step: *by_id
  bindingTables: ["job, step"]
  shardingAlgorithms:
    four: {type: MOD, props: {sharding-count: 4}}
- !BROADCAST
  tables: [grade]
]]
local SETUP = {
  "CREATE TABLE job (id int PRIMARY KEY, state text DEFAULT 'new', rank int, name text)",
  "CREATE TABLE keyless (id int, state text DEFAULT 'new', rank int, name text)",
  "CREATE TABLE step (id int, at timestamptz, PRIMARY KEY (id, at))",
  "CREATE TABLE grade (rank int PRIMARY KEY)",
  "INSERT INTO grade VALUES (1), (2)",
  "INSERT INTO job (id, rank, name) SELECT n, n, 'j' || 100 - n FROM generate_series(1, 60) n",
  "INSERT INTO keyless SELECT * FROM job",
  "INSERT INTO step SELECT id, to_timestamp(86400 * n) FROM job, generate_series(1, 2) n",
}

describe("row locks", function()
  local w, a, b

  setup(function()
    w = world.new { rules = RULES, setup = SETUP }
    a, b = w.engine:session(), w.engine:session()
  end)
  teardown(function() w:close() end)
  before_each(function()
    assert(a:query "BEGIN")
    assert(b:query "BEGIN")
  end)
  after_each(function()
    a:close()
    b:close()
  end)

  -- Asks the physical tables, so that the answer does not depend on what is tested.
  local function locked(name)
    local ids = {}
    for n = 0, 3 do
      local sql = ("SELECT id FROM @ EXCEPT SELECT * FROM (SELECT id FROM @ FOR UPDATE SKIP LOCKED) free")
        :gsub("@", name .. "_" .. n)
      for _, row in ipairs(w:on("ds_" .. n % 2, sql).rows) do ids[#ids + 1] = tonumber(row[1]) end
    end
    table.sort(ids)
    return table.concat(ids, " ")
  end

  it("give PostgreSQL's answers", function()
    for _, sql in ipairs {
      "SELECT * FROM job ORDER BY id FOR UPDATE", "SELECT * FROM keyless ORDER BY name DESC FOR SHARE",
      "SELECT name FROM job j WHERE id < 9 OR id > 55 ORDER BY rank % 7, 1 LIMIT 5 OFFSET 2 FOR UPDATE OF j NOWAIT",
      "SELECT FROM job LIMIT 3 FOR KEY SHARE", "SELECT * FROM job ORDER BY id FOR NO KEY UPDATE LIMIT 0",
      "SELECT * FROM job WHERE rank < 0 ORDER BY id LIMIT 1 FOR UPDATE", "SELECT id FROM job FOR UPDATE",
      "SELECT * FROM job JOIN step USING (id) ORDER BY at DESC, id LIMIT 63 FOR UPDATE OF job",
      "SELECT * FROM job JOIN step USING (id) ORDER BY id, at LIMIT 5 FOR UPDATE OF job FOR SHARE OF step",
      "SELECT k, generate_series(1, 2) FROM job AS j (k) ORDER BY k LIMIT 5 FOR UPDATE",
      "SELECT id FROM job WHERE id IN (SELECT rank + 1 FROM keyless) ORDER BY id LIMIT (SELECT 2) FOR UPDATE",
      "SELECT max(name) FROM (SELECT name FROM job ORDER BY id DESC OFFSET 57 FOR UPDATE) q",
      "SELECT DISTINCT state FROM job ORDER BY 1 LIMIT 1 FOR UPDATE",
    } do w:same(sql) end
    w:same("SELECT id FROM job WHERE rank > $2 AND id <> $2 ORDER BY id LIMIT $1 FOR UPDATE", { 2, 7 })
  end)

  it("find their rows whatever DateStyle says", function()
    assert(a:query "SET LOCAL DateStyle = German; SET LOCAL TimeZone = 'Asia/Kolkata'")
    local first = "SELECT at FROM step ORDER BY at, id LIMIT 1 FOR UPDATE"
    assert.equal("02.01.1970 05:30:00 IST", column(a, first))
    assert.equal("86400", column(a, "SELECT extract(epoch FROM (" .. first .. "))::int"))
  end)

  for _, name in ipairs { "job", "keyless" } do
    local function on(session, sql) return column(session, (sql:gsub("@", name))) end

    it("of " .. name .. " cover only the rows that LIMIT and OFFSET reach", function()
      assert.equal("2 3", on(a, "SELECT id FROM @ ORDER BY rank LIMIT 2 OFFSET 1 FOR UPDATE"))
      assert.equal("1 2 3", locked(name))
      assert.equal("60", on(b, "SELECT id FROM @ ORDER BY name LIMIT 1 FOR SHARE NOWAIT"))
      assert.equal("4", on(b, "SELECT id FROM @ WHERE id > 3 ORDER BY id LIMIT 1 FOR UPDATE NOWAIT"))
      assert.equal("1 2 3 4 60", locked(name))
      assert.equal("55P03", on(b, "SELECT id FROM @ ORDER BY id LIMIT 1 FOR UPDATE NOWAIT"))
    end)

    it("of " .. name .. " need no ORDER BY", function()
      local id = on(a, "SELECT id FROM @ LIMIT 1 FOR UPDATE SKIP LOCKED")
      assert.equal(id, locked(name))
      assert.equal(59, #b:query("SELECT id FROM " .. name .. " LIMIT 99 FOR UPDATE SKIP LOCKED"))
    end)

    it("of " .. name .. " skip any number of locked rows", function()
      on(a, "SELECT id FROM @ WHERE id NOT IN (3, 50, 52, 53) FOR UPDATE")
      assert.equal("3 50 52", on(b, "SELECT id FROM @ ORDER BY id LIMIT 3 FOR UPDATE SKIP LOCKED"))
      assert.equal("53", on(w.session, "SELECT id FROM @ ORDER BY name LIMIT 3 FOR UPDATE SKIP LOCKED"))
    end)

    it("of " .. name .. " are taken in order, with no later row held during a wait", function()
      on(a, "SELECT id FROM @ WHERE id = 3 FOR UPDATE")
      local answer = blocked(w, b, "SELECT id FROM " .. name .. " WHERE id < 13 ORDER BY id FOR UPDATE")
      assert.equal("1 2 3", locked(name))
      assert(a:query "COMMIT")
      assert.equal("1 2 3 4 5 6 7 8 9 10 11 12", answer())
    end)

    it("of " .. name .. " recheck a row that changed during the wait", function()
      on(a, "UPDATE @ SET state = CASE id WHEN 1 THEN 'done' ELSE state END, name = name || '!' WHERE id < 3")
      local answer = blocked(w, b, "SELECT name FROM " .. name .. " WHERE state = 'new' ORDER BY id LIMIT 2 FOR UPDATE")
      assert(a:query "COMMIT")
      assert.equal("j98! j97", answer())
      assert(b:query("UPDATE " .. name .. " SET state = 'new', name = 'j' || 100 - id WHERE id < 3; COMMIT"))
    end)
  end

  it("keep the place of a row whose sort key changed during the wait, as PostgreSQL does", function()
    assert(a:query "UPDATE job SET rank = 99 WHERE id = 1")
    local answer = blocked(w, b, "SELECT rank FROM job ORDER BY rank LIMIT 2 FOR UPDATE")
    assert(a:query "COMMIT")
    assert.equal("99 2", answer())
    assert(b:query "UPDATE job SET rank = 1 WHERE id = 1; COMMIT")
  end)

  it("find a row whose primary key changed during the wait", function()
    assert(a:query "UPDATE step SET at = to_timestamp(0) WHERE id = 2 AND at = to_timestamp(86400)")
    local answer = blocked(w, b, "SELECT id FROM step WHERE at <= to_timestamp(86400) ORDER BY id LIMIT 3 FOR UPDATE")
    assert(a:query "COMMIT")
    assert.equal("1 2 3", answer())
    assert(b:query "UPDATE step SET at = to_timestamp(86400) WHERE at = to_timestamp(0); COMMIT")
  end)

  it("show no part of a transaction in the rows that they join", function()
    local sql = "SELECT k.rank FROM job j, grade k WHERE j.id IN (1, 2) AND k.rank < 9 AND k.rank %% 2 = j.id %% 2 %s"
      .. "ORDER BY j.id FOR UPDATE OF j"
    for _, fetched in ipairs { "", "AND j.id IN (SELECT rank FROM keyless) " } do
      assert(a:query "SELECT FROM job WHERE id = 1 FOR UPDATE")
      local answer = blocked(w, b, sql:format(fetched))
      assert(a:query "UPDATE grade SET rank = rank + 2; COMMIT; BEGIN")
      -- Which of the two it is depends on whether the commit has reached the second source when that is asked.
      local ranks = answer()
      assert(ranks == "1 2" or ranks == "3 4", ranks)
      assert(b:query "UPDATE grade SET rank = rank - 2; COMMIT; BEGIN")
    end
  end)

  it("refuse to lock a broadcast table's copy beside a sharded table's rows", function()
    for _, sql in ipairs {
      "SELECT id FROM job JOIN grade USING (rank) WHERE id = 1 FOR UPDATE",
      "SELECT id FROM job JOIN (SELECT * FROM grade) g USING (rank) FOR SHARE OF g",
      "UPDATE job SET rank = (SELECT rank FROM grade WHERE rank = job.rank FOR UPDATE) WHERE id = 1",
    } do
      local _, message, sqlstate = w.engine:query(sql)
      assert.equal("0A000", sqlstate, sql)
      assert.matches("broadcast table grade cannot be locked", message)
    end
    w:same "SELECT id FROM job JOIN grade USING (rank) ORDER BY id FOR UPDATE OF job"
    w:same "SELECT id FROM job WHERE rank IN (SELECT rank FROM grade) ORDER BY id FOR UPDATE"
    w:same "SELECT rank FROM grade ORDER BY rank FOR UPDATE"
  end)

  it("without ORDER BY hold nothing on a later source while they wait on the first", function()
    local ids = { { source = "ds_0", id = 2 }, { source = "ds_1", id = 1 } }
    local first = order.sort(w.engine.pools, ids)[1].id
    assert(a:query("SELECT FROM job WHERE id = $1 FOR UPDATE", first))
    local answer = blocked(w, b, "SELECT 'got' FROM job WHERE id IN (1, 2) FOR UPDATE")
    assert.equal("got", column(a, "SELECT 'got' FROM job WHERE id = $1 FOR UPDATE", { 3 - first }))
    assert(a:query "COMMIT")
    assert.equal("got got", answer())
  end)

  local NEXT = "SELECT id FROM job WHERE state = 'new' ORDER BY rank LIMIT 1 FOR UPDATE SKIP LOCKED"
  for _, claim in ipairs {
    "UPDATE job SET state = 'run' WHERE id IN (%s) RETURNING id", "DELETE FROM job WHERE id = (%s) RETURNING id",
    "UPDATE job SET state = 'run' WHERE id = ANY (ARRAY(%s)) RETURNING id",
    "UPDATE job SET state = 'run' FROM (%s) q WHERE job.id = q.id RETURNING job.id",
    "WITH q AS (%s) UPDATE job SET state = 'run' FROM q WHERE job.id = q.id RETURNING job.id",
    "WITH q AS MATERIALIZED (%s) DELETE FROM job WHERE id IN (SELECT id FROM q) RETURNING id",
    "WITH q AS (%s), run AS (UPDATE job SET state = 'run' FROM q WHERE job.id = q.id RETURNING job.*) TABLE run",
    "WITH run AS (DELETE FROM job WHERE id IN (%s) RETURNING id) SELECT id FROM run",
  } do
    it("give each worker its own job in " .. claim, function()
      assert.equal("1", column(a, claim:format(NEXT)))
      assert.equal("2", column(b, claim:format(NEXT)))
      assert.equal("1 2", locked "job")
    end)
  end

  for _, name in ipairs { "job", "keyless" } do
    for _, ending in ipairs {
      "ORDER BY id LIMIT 2 FOR UPDATE", "ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED",
      "AND rank <= (SELECT max(id) FROM step) ORDER BY id LIMIT 2 FOR UPDATE",
    } do
      it(("let six workers drain %s, each row once: %s"):format(name, ending), function()
        local claim = ("UPDATE @ SET state = 'done', rank = rank + 100 WHERE id IN "
          .. "(SELECT id FROM @ WHERE state = 'new' " .. ending .. ")"):gsub("@", name)
        local workers = {}
        for i = 1, 6 do
          workers[i] = host.spawn(function()
            repeat until assert(w.engine:query(claim)).affected_rows == 0
          end)
        end
        for _, worker in ipairs(workers) do assert(host.wait(worker)) end
        assert.equal("60", column(w.session, "SELECT count(*) FROM " .. name .. " WHERE rank = id + 100"))
        assert(w.session:query("UPDATE " .. name .. " SET state = 'new', rank = id"))
      end)
    end
  end

  it("refuse a LIMIT that would lock other rows too", function()
    for _, sql in ipairs {
      "SELECT * FROM (SELECT id FROM job) q LIMIT 1 FOR UPDATE", "SELECT * FROM (TABLE job FOR UPDATE) q LIMIT 1",
      "SELECT id FROM job WHERE random() < 0.5 LIMIT 1 FOR UPDATE",
      "SELECT id FROM job ORDER BY id FETCH FIRST 1 ROW WITH TIES FOR UPDATE",
    } do assert.equal("0A000", column(w.session, sql), sql) end
  end)
end)
