local finish = require "moonshard.exec.spool.query"
local holding = require "spec.support.holding"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"

local failure_of = postgres.failure_of

local PARENTS = "SELECT n::bigint AS id FROM generate_series(1, 400) AS n UNION ALL SELECT NULL"
local CHILDREN = [[SELECT nullif(n % 500, 7) AS parent, nullif('"w' || n, '"w9') COLLATE "C" AS word
  FROM generate_series(1, 1000) AS n]]
local CORRELATED = [[SELECT id, (SELECT array_agg(word ORDER BY word) FROM (?) AS c WHERE parent = p.id)
  FROM (?) AS p ORDER BY id]]
local STATE = [[SELECT (SELECT count(*) FROM pg_class WHERE relpersistence = 't'),
  current_setting('jit'), current_setting('enable_nestloop'), current_setting('default_statistics_target')]]

describe("finishing over held rows", function()
  local bench, expected, untouched

  local function run(sql, inputs, source)
    source = source or "a"
    local function render(queries) return holding.unit(source, sql, queries) end
    return result.raw(finish.run(bench.dispatcher, inputs, render, { source = source })).rows
  end

  local function plan(sql, inputs)
    local lines = {}
    for i, row in ipairs(run("EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) " .. sql, inputs)) do lines[i] = row[1] end
    return table.concat(lines, "\n")
  end

  local function family()
    local correlation = { positions = { 1 }, values = { "p.id" } }
    return {
      { spool = bench:hold(CHILDREN, { collations = true }), probed = true, indexes = { { 1 } },
        correlation = correlation },
      { spool = bench:hold(PARENTS) },
    }
  end

  local function after(setup_sql, fn)
    bench.dispatcher:atomically(function()
      bench:query(setup_sql)
      fn()
      assert.same(untouched, bench:query(STATE).rows)
    end)
  end

  setup(function()
    bench = holding.open()
    expected = bench:query(holding.unit("a", CORRELATED, { { CHILDREN }, { PARENTS } }).sql).rows
    untouched = bench:query(STATE).rows
  end)

  after_each(function() assert.same(untouched, bench:query(STATE).rows) end)
  teardown(function() bench:close() end)

  it("probes a large input through an index", function()
    assert.same(expected, run(CORRELATED, family()))
    assert.matches("Index Scan", plan(CORRELATED, family()))
  end)

  it("leaves small inputs, and those that are joined with nothing, as arrays", function()
    local small, large = { spool = bench:hold(PARENTS .. " LIMIT 50") }, { spool = bench:hold(CHILDREN), apart = true }
    assert.not_matches("Seq Scan", plan("SELECT * FROM (?) AS a JOIN (?) AS b USING (id)", { small, small }))
    assert.not_matches("Seq Scan", plan("(?) UNION (?)", { large, large }))
  end)

  it("gives statistics to one large input that meets a table on the server", function()
    local input = { spool = bench:hold(CHILDREN), meets_tables = true }
    assert.matches("Seq Scan on moonshard_rows_%d", plan("SELECT FROM (?) AS c JOIN pg_am ON amname = word", { input }))
  end)

  it("works twice in one transaction, and sees its writes", function()
    after("CREATE TABLE written AS SELECT 3 AS id", function()
      assert.same(expected, run(CORRELATED, family()))
      local joined = { { spool = bench:hold(CHILDREN) }, { spool = bench:hold(PARENTS) } }
      assert.same({ { "2" } },
        run("SELECT count(*) FROM (?) AS c JOIN (?) AS p ON id = parent JOIN written USING (id)", joined))
    end)
  end)

  it("leaves nothing behind when the statement fails", function()
    assert.equal("22012", failure_of(run, "SELECT 1 / (id - 9) FROM (?) AS c, (?) AS p", family()).sqlstate)
  end)

  it("probes a map that is built once in a read-only transaction", function()
    after("SET TRANSACTION READ ONLY", function()
      assert.same(expected, run(CORRELATED, family()))
      assert.matches("Function Scan on moonshard_rows[%w_]* %(actual rows=998[.0]* loops=1%)",
        plan(CORRELATED, family()))
      local join = "SELECT * FROM (?) AS c JOIN (?) AS p ON id = parent WHERE id + 0 = id AND word || '' = word"
      assert.not_matches("Nested Loop", plan(join, { { spool = bench:hold(CHILDREN) },
        { spool = bench:hold(PARENTS) } }))
    end)
  end)

  it("works for a role that may not create temporary tables", function()
    bench:query "CREATE ROLE without_temporary"
    bench:query(("REVOKE TEMPORARY ON DATABASE %s FROM PUBLIC"):format(bench.databases.a))
    after("SET LOCAL ROLE without_temporary", function() assert.same(expected, run(CORRELATED, family())) end)
  end)

  it("builds only the indexes that the values allow, and none twice", function()
    local sql = [[SELECT n, '{}'::json AS j, n::varchar AS v,
      CASE n WHEN 1 THEN (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 200) AS i) END AS long
      FROM generate_series(1, 1000) AS n]]
    local input = { spool = bench:hold(sql), probed = true, indexes = { { 1 }, { 2 }, { 1, 3, 4 }, { 4, 1 },
      { 3, 2 } } }
    local listing = "SELECT split_part(indexdef, 'USING ', 2) FROM pg_indexes WHERE schemaname ~ '^pg_temp' ORDER BY 1"
    assert.same({ { "btree (c1, c3)" }, { "btree (c3)" }, { "hash (c4)" } }, run(listing, { input }))
  end)

  it("takes large inputs that no table can store", function()
    local voids = { spool = bench:hold "SELECT ''::void AS v FROM generate_series(1, 1000)", probed = true }
    local bare = { spool = bench:hold "SELECT FROM generate_series(1, 1000)", probed = true }
    assert.same({ { "1000", "1000" } },
      run("SELECT (SELECT count(v) FROM (?) AS a), (SELECT count(*) FROM (?) AS b)", { voids, bare }))
  end)

  it("refuses a table's row type on a source without that table", function()
    bench:query "CREATE TABLE t_0 AS SELECT 1 AS n"
    local inputs = { { spool = bench:hold "SELECT t_0 AS r FROM t_0" } }
    assert.same({ { "1" } }, run("SELECT (r).n FROM (?) AS t", inputs))
    assert.equal("0A000", failure_of(run, "SELECT (r).n FROM (?) AS t", inputs, "b").sqlstate)
  end)
end)
