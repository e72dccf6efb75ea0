local sessions = require "spec.support.sessions"

local column = sessions.column

describe("settings", function()
  local w

  local function elsewhere(sql)
    return column(w.engine:session(), sql)
  end

  local function steps(name, lines)
    w.steps((lines:gsub("EVERYWHERE", "SELECT DISTINCT current_setting('" .. name .. "') FROM customer")))
  end

  setup(function() w = sessions.world(nil, "maxPoolSize: 1") end)
  teardown(function() w.close() end)
  after_each(function() w.steps "ROLLBACK\n DISCARD ALL" end)

  it("are checked, kept and rolled back as in PostgreSQL", function()
    steps("work_mem", [[
      SET nonsense = 1
      RESET nonsense
      SHOW nonsense
      SET work_mem = 'much'
      SET port = 1
      SET LOCAL work_mem = '1MB'
      EVERYWHERE
      SET SESSION "Work_Mem" TO 2048
      EVERYWHERE
      BEGIN
      SET work_mem = '3MB'
      SELECT 1 FROM customer WHERE id = 1
      SET LOCAL work_mem = '5MB'
      SAVEPOINT a
      SET work_mem = '6MB'
      EVERYWHERE
      ROLLBACK TO a
      EVERYWHERE
      COMMIT
      SHOW work_mem
      BEGIN
      RESET ALL
      EVERYWHERE
      ROLLBACK
      EVERYWHERE
      SET work_mem TO DEFAULT
      EVERYWHERE]])
  end)

  it("take every spelling", function()
    w.steps [[
      SET client_encoding TO 'unicode'
      SET TIME ZONE INTERVAL '+02:30' HOUR TO MINUTE
      SET DateStyle = SQL
      SET DateStyle = DMY
      SET NAMES 'UTF8'
      SET session.user_id = 'it''s'
      SET SCHEMA 'public'
      SET search_path = "a b", public
      SET XML OPTION DOCUMENT
      SELECT DISTINCT timestamptz '2024-01-02 00:00Z'::text, current_setting('session.user_id') FROM customer
      BEGIN
      SELECT timestamptz '2024-01-02 00:00Z', current_setting('search_path') FROM customer WHERE id = 1
      COMMIT
      VACUUM customer]]
    assert.equal("ISO, MDY", elsewhere "SHOW DateStyle")
  end)

  it("follow set_config", function()
    steps("app.tenant", [[
      SELECT set_config('app.tenant', 'a', false), pg_catalog.set_config('search_path', 'x, public', false) AS path
      BEGIN
      SELECT set_config('app.tenant', 'b', true)
      EVERYWHERE
      COMMIT
      SELECT set_config('app.tenant', 'c', false), set_config('work_mem', 'much', false)
      EVERYWHERE]])
    assert.equal("7", column(w.session, "SELECT set_config('app.tenant', $1, $2)", { 7, false }))
    for row in w.session:rows "SELECT current_setting('app.tenant') AS tenant FROM customer WHERE id = 1" do
      assert.equal("7", row.tenant)
    end
    assert.equal("", elsewhere "SELECT DISTINCT coalesce(current_setting('app.tenant', true), '') FROM customer")
  end)

  it("never stay on a connection, whatever code set them", function()
    assert(w.session:query [[CREATE FUNCTION meddle() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
      SET work_mem = '9MB'; RETURN 1; END $$; SELECT meddle() FROM customer;
      CREATE FUNCTION grab() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(1)']])
    assert(w.engine:query "SELECT grab()")
    assert.equal("4MB", elsewhere "SELECT DISTINCT current_setting('work_mem') FROM customer")
    assert.equal("0", elsewhere "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'")
    assert(w.session:query "CREATE VIEW hidden AS SELECT 1 FROM pg_catalog.set_config('DateStyle', 'German', false)")
    assert(w.session:query "SELECT * FROM hidden")
    assert.equal("ISO, MDY", elsewhere "SHOW DateStyle")
  end)

  for _, sql in ipairs {
    "SET standard_conforming_strings = off", "SET NAMES 'LATIN1'", "SET backslash_quote = off", "SET array_nulls = 0",
    "SET transform_null_equals TO true", "SET seed = 0.5", "SET SESSION AUTHORIZATION nobody",
    "SELECT set_config('Client_Encoding', 'SJIS', true)", "SELECT set_config('work_mem', name, false) FROM customer",
    "SET TRANSACTION SNAPSHOT '1-1-1'", "COMMIT PREPARED 'x'",
  } do
    it("refuse " .. sql, function() assert.equal("0A000", column(w.session, sql)) end)
  end

  it("keep the order right when text loses information", function()
    w.steps [[
      SET DateStyle = German
      SELECT since FROM customer ORDER BY since]]
    assert(w.session:query "RESET ALL; SET extra_float_digits = -10")
    local sql = "SELECT 1 + id * 1e-9::float8 AS x, id FROM customer ORDER BY x DESC"
    local answer = assert(w.session:raw(sql))
    assert.same("321", answer.rows[1][2] .. answer.rows[2][2] .. answer.rows[3][2])
  end)

  it("keep the members of a set in order when a server must sort", function()
    local sql = "SELECT id, generate_series(1, 9) FROM customer ORDER BY id LIMIT 12 OFFSET 4"
    local expected = assert(w.session:raw(sql))
    assert(w.session:query "SET DateStyle = German")
    local answer = w.session:raw(sql)
    assert(w.session:query "RESET ALL")
    assert.same(expected.rows, answer.rows)
  end)

  it("pass floats and times between servers whole, and print them in the session's style", function()
    w.steps [[
      SET DateStyle = 'SQL, DMY'
      SET TIME ZONE 'Asia/Kolkata'
      SET extra_float_digits = -10
      SELECT max(since::timestamptz), min(since::timestamptz::text), max(id / 7::float8) * 7 - max(id) FROM customer
      SELECT since::timestamptz AS t, since FROM customer ORDER BY t, id LIMIT 2
      SELECT max(t) FROM (SELECT since::timestamptz AS t, rank() OVER (ORDER BY id) FROM customer LIMIT 9) AS ranked
      BEGIN
      INSERT INTO sale (sale_id, customer_id, made) SELECT 7000 + id, id, timestamptz '2024-03-01' FROM customer
      SELECT made, made::text FROM sale WHERE sale_id > 7000
      ROLLBACK
      RESET ALL]]
  end)

  it("give each search path and role its own catalog", function()
    w:on("ds_0", "CREATE ROLE settings_reader")
    w.steps [[
      CREATE SCHEMA other
      CREATE TABLE plain (id int, a text DEFAULT 'a')
      CREATE TABLE other.plain (name text, id int)
      INSERT INTO plain VALUES (1)
      INSERT INTO other.plain VALUES ('b', 2)
      SELECT * FROM customer NATURAL JOIN plain
      SET search_path = other, public
      SELECT * FROM customer NATURAL JOIN plain
      RESET search_path
      SELECT * FROM customer NATURAL JOIN plain
      SET ROLE nobody_at_all
      SET ROLE settings_reader
      SELECT count(*) FROM customer
      RESET ALL
      SELECT current_user]]
    assert.equal("3", elsewhere "SELECT count(*) FROM customer")
    w.steps "SET ROLE NONE\n SELECT count(*) FROM customer"
  end)
end)

describe("settings behind PgBouncer", function()
  it("are refused to a statement that cannot run in a transaction", function()
    local w = sessions.world(nil, "pgbouncer: true")
    finally(w.close)
    w.steps "VACUUM customer\n SET work_mem = '7MB'\n SELECT current_setting('work_mem') FROM customer"
    assert.equal("0A000", column(w.session, "VACUUM customer"))
    w.steps "RESET ALL\n VACUUM customer"
  end)
end)
