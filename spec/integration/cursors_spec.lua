local buffered = require("moonshard.pg.cursor").buffered
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local host = require "moonshard.standalone.host"
local null = require "moonshard.util.null"
local result = require "moonshard.pg.result"
local world = require "spec.support.world"

describe("a session's", function()
  local w

  local function drained(cursor, inner)
    local rows = result.raw(cursor).rows
    return { rows = rows, tag = (inner or cursor).tag }
  end

  -- Runs the statements in a new session on each side, and expects the same rows, tags and SQLSTATEs.
  local function same_steps(steps)
    local session, source = w.engine:session(), w.server:source("reference", w.reference_database, { size = 1 })
    control_connection.run(source, host, function(control)
      local connection = control.connection
      for _, sql in ipairs(steps) do
        connection:queue(sql)
        connection:flush()
        local reply, failure = connection:read()
        failure = connection:finish() or failure
        local expected = failure and failure.sqlstate or drained(buffered(reply))
        local ok, answer = errors.try(function() return drained(session:cursor(sql, true)) end)
        assert.same(expected, ok and answer or answer.sqlstate, sql .. (ok and "" or ": " .. answer.message))
      end
    end)
    session:close()
  end

  local function with_types(sql, params, types)
    return result.raw((w.session:cursor(sql, false, params, types))).rows
  end

  local function oid_of(name)
    return tonumber(w:on("ds_0", "SELECT $1::regtype::oid", { name }).rows[1][1])
  end

  setup(function()
    w = world.new { rules = "spec/fixtures/dump_rules.yaml", setup = {
      "CREATE TYPE mood AS ENUM ('up', 'down')",
      "CREATE TABLE post (id int PRIMARY KEY, body varchar(2000), feeling mood, price numeric(8, 2))",
      "INSERT INTO post SELECT g, 'row ' || g, 'up', g FROM generate_series(1, 3000) g",
      "CREATE TABLE topic (id int, name text)",
      "CREATE TABLE far (id bigint, feeling mood)",
      "CREATE VIEW posts AS SELECT id, body FROM post",
      "CREATE TABLE person (id int, email text, card text)",
    } }
  end)

  teardown(function() w:close() end)

  describe("descriptions", function()
    local function named(on, columns, types)
      local function name(oid) return on("SELECT $1::oid::regtype", { oid }).rows[1][1] end
      local list = {}
      for _, column in ipairs(columns or {}) do list[#list + 1] = { column.name, name(column.type), column.typmod } end
      for _, oid in ipairs(types) do list[#list + 1] = name(oid) end
      return list
    end

    local function same_description(sql, types)
      assert.same(named(function(...) return w:reference(...) end,
        w.reference_dispatcher:describe("reference", sql, types)),
        named(function(...) return w:on("ds_0", ...) end, w.session:describe(sql, types)), sql)
    end

    it("are those of one PostgreSQL", function()
      for _, sql in ipairs {
        "SELECT * FROM post WHERE id = $1 AND feeling = ANY ($2) LIMIT $3",
        "SELECT p, avg(f.id) FROM post p JOIN far f USING (feeling) WHERE price > $1 GROUP BY 1",
        "INSERT INTO post VALUES ($1, $2, $3, $4) ON CONFLICT ON CONSTRAINT post_pkey DO NOTHING RETURNING price",
        "UPDATE topic SET name = $2 WHERE id = $1", "SELECT * FROM posts WHERE id IN ($1, $2)",
        "SELECT * FROM person WHERE card = $2 AND id = $1", "INSERT INTO person VALUES ($1, $2, $3), ($4, $2, $5)",
        "UPDATE person SET card = $1 WHERE id = $2 AND card IN ($3, $4) RETURNING card",
        "SELECT id FROM person WHERE card = ANY ($1)", "CREATE TABLE made AS SELECT id FROM post WHERE price > $1",
        "SELECT set_config($1, $2, $3)", "SHOW timezone", "EXPLAIN (FORMAT json) DELETE FROM post WHERE id = $1",
        "DECLARE c CURSOR FOR SELECT * FROM post WHERE id > $1", "BEGIN", "DROP TABLE post", "",
      } do same_description(sql) end
      same_description("SELECT $1, $2 FROM post WHERE id = $1", { 20, 0, 16 })
    end)

    it("fail as on one PostgreSQL", function()
      for sql, sqlstate in pairs { ["SELECT nothing FROM post"] = "42703", ["TABLE nowhere"] = "42P01",
        ["SELECT 1; SELECT 2"] = "42601", ["SELECT $2::int"] = "42P18", ["TABLE post_0"] = "0A000" } do
        assert.equal(sqlstate, select(2, pcall(w.session.describe, w.session, sql)).sqlstate, sql)
      end
    end)

    it("come from a node if the default source has no shell", function()
      assert(w.session:query "BEGIN; CREATE SCHEMA aside")
      w.session.dispatcher:run { { source = "ds_0", sql = "ALTER TABLE far SET SCHEMA aside" } }
      local columns, types = w.session:describe "SELECT feeling FROM far WHERE feeling = $1"
      assert(w.session:query "ROLLBACK")
      assert.same({ oid_of "mood", oid_of "mood" }, { columns[1].type, types[1] })
    end)
  end)

  describe("types", function()
    it("have the default source's OIDs, whichever source answers", function()
      for id = 1, 2 do
        local cursor = w.session:cursor("SELECT feeling, ARRAY[feeling], p FROM post p WHERE id = " .. id, false)
        local columns = w.session:columns_of(cursor)
        assert.same({ oid_of "mood", oid_of "mood[]", oid_of "post" },
          { columns[1].type, columns[2].type, columns[3].type })
        assert.same({ { "up" } }, with_types("SELECT $2 FROM post WHERE id = $1", { id, "up" }, { 20, oid_of "mood" }))
      end
    end)

    it("decide how a key is read", function()
      assert.same({ { "7", "bigint" } }, with_types("SELECT id, pg_typeof($1) FROM post WHERE id = $1", { 7 }, { 20 }))
      assert.same({ { "2" } }, with_types("SELECT count(*) FROM post WHERE id = ANY ($1)", { "{1.0,2}" }, { 1022 }))
      -- As a real, 16777217 is 16777216.
      with_types("INSERT INTO post (id) VALUES ($1)", { "16777217" }, { 700 })
      assert.equal(1, w.session:query("DELETE FROM post WHERE id = 16777216").affected_rows)
    end)
  end)

  describe("cursors", function()
    it("move as those of one PostgreSQL", function()
      local steps = { "BEGIN", "DECLARE c SCROLL CURSOR FOR SELECT id, feeling FROM post WHERE id < 700 ORDER BY id" }
      local moves = { "NEXT", "PRIOR", "FIRST", "LAST", "ABSOLUTE %d", "RELATIVE %d", "%d", "ALL", "BACKWARD %d",
        "BACKWARD ALL", "FORWARD 0", "RELATIVE 0", "ABSOLUTE 0" }
      math.randomseed(17)
      for i = 3, 200 do
        local count = math.random(2) == 1 and math.random(-3, 3) or math.random(-800, 800)
        steps[i] = (math.random(3) == 1 and "MOVE " or "FETCH ") .. moves[math.random(#moves)]:format(count) .. " IN c"
      end
      same_steps(steps)
    end)

    it("end with their transaction or savepoint, unless they are held", function()
      local query = " FOR SELECT id FROM post ORDER BY id"
      same_steps {
        "DECLARE a CURSOR" .. query, "BEGIN", "DECLARE a NO SCROLL CURSOR" .. query, "FETCH 2 a",
        "DECLARE h NO SCROLL CURSOR WITH HOLD" .. query, "FETCH h", "SAVEPOINT s",
        "DECLARE b CURSOR WITH HOLD" .. query,
        "DELETE FROM post WHERE id > 2000", "FETCH 300 a", "DECLARE a CURSOR" .. query, "FETCH a", "ROLLBACK TO s",
        "FETCH b", "ROLLBACK TO s", "FETCH ABSOLUTE 2500 a", "COMMIT", "FETCH a", "FETCH 2 h", "BEGIN",
        "DECLARE r CURSOR WITH HOLD" .. query, "FETCH h", "ROLLBACK", "FETCH r", "MOVE ALL h", "FETCH PRIOR h",
        "CLOSE h", "CLOSE h", "DECLARE h CURSOR WITH HOLD" .. query, "CLOSE ALL", "FETCH h",
        "BEGIN", "DECLARE a CURSOR FOR SELECT count(*) FROM post WHERE body = 'new'", "DECLARE b CURSOR" .. query,
        "UPDATE post SET body = 'new', price = 0", "FETCH a", "FETCH ALL b", "ROLLBACK",
        "DECLARE h CURSOR WITH HOLD FOR SELECT 1 / (id - 2999) FROM post", "FETCH h",
      }
    end)

    it("hold more rows than they keep in memory", function()
      same_steps { "DECLARE big SCROLL CURSOR WITH HOLD FOR SELECT id, repeat(body, 250) FROM post ORDER BY id",
        "FETCH LAST big", "FETCH BACKWARD 3 big", "MOVE FIRST big", "FETCH ALL big" }
    end)

    it("outlast a loop over other rows, and go back only with SCROLL", function()
      local session = w.engine:session()
      assert(session:query "BEGIN")
      assert(session:query("DECLARE c CURSOR FOR SELECT id FROM post WHERE id > $1 ORDER BY id", 10))
      for row in session:rows "SELECT id FROM post" do if row then break end end
      assert.equal(2990, #assert(session:query "FETCH ALL c"))
      assert.equal("0A000", select(3, session:query "FETCH PRIOR c"))
      session:close()
      assert.equal("0A000", select(3, session:query "DELETE FROM post WHERE CURRENT OF c"))
    end)
  end)

  it("cursors and prepared statements are in the catalog", function()
    local cursors = "SELECT name, is_holdable, is_binary FROM pg_cursors c WHERE c.name <> '' "
      .. "ORDER BY creation_time"
    local prepared = "SELECT name, parameter_types, from_sql, prepare_time > now() - interval '1 min' "
      .. "FROM pg_catalog.pg_prepared_statements ORDER BY prepare_time"
    same_steps {
      cursors, prepared, "PREPARE z (bigint) AS SELECT $1, $2::mood, 'it''s \\ \"é\"'", "PREPARE a AS SELECT", prepared,
      "BEGIN", "DECLARE z CURSOR FOR SELECT id FROM post", "DECLARE h CURSOR WITH HOLD FOR SELECT 1", cursors, "COMMIT",
      cursors, "DEALLOCATE z", prepared, "DISCARD ALL", prepared, cursors,
    }
  end)

  it("prepared statements and resets work as on one PostgreSQL", function()
    same_steps {
      "PREPARE p (bigint, unknown, int) AS SELECT id, $1 FROM post WHERE id = $1 AND feeling = $2",
      "PREPARE p AS SELECT",
      "EXECUTE p (7, 'up', NULL)", "EXECUTE p (3 + 4.6, 'up'::mood, -1)", "EXECUTE p (7)", "EXECUTE p (true, 'up', 1)",
      "EXECUTE p ('x', 'up', 1)", "EXECUTE p ((SELECT 1), 'up', 1)", "EXECUTE p ('1'::text, 'up', 1)",
      "PREPARE bad AS SELECT nothing FROM post", "EXECUTE bad",
      "BEGIN", "PREPARE i AS INSERT INTO post (id, body) VALUES ($1, $2) RETURNING *", "EXECUTE i (5001, 42)",
      "ROLLBACK",
      "EXECUTE i (1, '')", "DEALLOCATE i", "DEALLOCATE i", "DEALLOCATE ALL", "EXECUTE p",
      "PREPARE p AS SELECT count(*) FROM post", "EXECUTE p", "DECLARE h CURSOR WITH HOLD FOR SELECT 1", "DISCARD PLANS",
      "DISCARD ALL", "EXECUTE p", "FETCH h", "SELECT pg_advisory_unlock_all()", "CLOSE ALL", "UNLISTEN *", "RESET ALL",
    }
    assert(w.session:query "SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;")
    assert(w.session:query "PREPARE who AS INSERT INTO person VALUES ($1, NULL, $2); EXECUTE who (1, '4111')")
    assert.same({ { null, "4111" } }, w.session:raw("SELECT email, card FROM person WHERE card = '4111'").rows)
  end)
end)
