local copy = require "moonshard.pg.copy"
local control_connection = require "moonshard.pg.control_connection"
local host = require "moonshard.standalone.host"
local world = require "spec.support.world"

describe("COPY TO STDOUT", function()
  local w

  local function through(runner, sql)
    local chunks = {}
    local outcome, message, sqlstate = runner:copy_to(sql, function(chunk) chunks[#chunks + 1] = chunk end)
    if not outcome then return sqlstate, message end
    return { table.concat(chunks), outcome.affected_rows }
  end

  local function on_one_server(sql)
    local source, chunks = w.server:source("reference", w.reference_database, { size = 1 }), {}
    local ok, answer = pcall(control_connection.run, source, host, function(control)
      local rows = copy.to_stdout(control.connection, sql)
      for chunk in rows.next, rows do chunks[#chunks + 1] = chunk end
      return { table.concat(chunks), rows.count }
    end)
    return ok and answer or answer.sqlstate
  end

  setup(function()
    w = world.new { rules = "spec/fixtures/dump_rules.yaml", setup = {
      "CREATE TYPE mood AS ENUM ('up', 'down')",
      "CREATE TABLE post (id int, body text, feeling mood, tags text[], ratio float8, raw bytea, code char(3))",
      [[INSERT INTO post VALUES (1, E'a\tb\nc\\d\r\b\f', 'up', '{up,NULL}', 0.1, '\x005c', 'a'),
        (2, '', NULL, NULL, NULL, NULL, NULL), (3, '\.', 'down', '{}', 'NaN', '', 'abc'),
        (4, 'größe, "x" | ''y''', 'up', NULL, 1e300, NULL, NULL), (5, 'nil', NULL, NULL, NULL, NULL, NULL)]],
      "INSERT INTO post (id, body) SELECT g, 'row ' || g FROM generate_series(6, 2000) g",
      "CREATE TABLE topic (id int, twice int GENERATED ALWAYS AS (id * 2) STORED, name text)",
      "INSERT INTO topic (id, name) VALUES (1, 'news')",
      "CREATE VIEW posts AS SELECT * FROM post",
      "CREATE TABLE person (id int, email text, card text)",
      "INSERT INTO person VALUES (1, 'ann@example.org', '4111')",
    } }
  end)
  teardown(function() w:close() end)

  it("writes the bytes that one server writes", function()
    for _, options in ipairs {
      "", "CSV HEADER", "(FORMAT binary)", "(HEADER, DELIMITER '|', NULL 'nil')",
      "(FORMAT csv, FORCE_QUOTE *, HEADER on)",
      "(FORMAT csv, QUOTE '''', ESCAPE '\\', NULL 'nil', FORCE_QUOTE (body))", "(ENCODING 'LATIN1')",
    } do
      for _, what in ipairs {
        "(SELECT * FROM post ORDER BY id)", "(SELECT body FROM posts WHERE id IN (2, 3) ORDER BY id)",
        "(SELECT count(*), max(body) AS body FROM post)", "(SELECT body FROM post WHERE false)",
        "(SELECT 1 AS body, 2 AS body)",
      } do
        local sql = ("COPY %s TO STDOUT %s"):format(what, options)
        local wanted = on_one_server(sql)
        assert.is_table(wanted, sql)
        assert.same(wanted, (through(w.session, sql)), sql)
      end
    end
  end)

  it("copies a table, without its generated columns", function()
    assert.same({ "1\tnews\n", 1 }, (through(w.engine, "COPY topic TO STDOUT")))
    assert.same({ "news,1\n", 1 }, (through(w.engine, "COPY public.topic (name, id) TO STDOUT CSV")))
    assert.equal(#on_one_server("COPY post TO STDOUT")[1], #through(w.engine, "COPY post TO STDOUT")[1])
  end)

  it("fails as one server does", function()
    for _, sql in ipairs {
      "COPY posts TO STDOUT", "COPY missing TO STDOUT", "COPY topic (twice) TO STDOUT", "COPY topic (id, id) TO STDOUT",
      "COPY topic (nope) TO STDOUT", "COPY topic TO STDOUT (FORMAT xml)", "COPY topic TO STDOUT (colour 'red')",
      "COPY topic TO STDOUT (QUOTE '\"')", "COPY topic TO STDOUT (DELIMITER 'a')",
      "COPY topic TO STDOUT (HEADER, HEADER)",
      "COPY topic TO STDOUT (FORMAT csv, FORCE_QUOTE (nope))", "COPY topic TO STDOUT (ENCODING 'nope')",
      "COPY topic (ctid) TO STDOUT", "COPY topic (to_json) TO STDOUT",
      "COPY topic (name) TO STDOUT (FORMAT csv, FORCE_QUOTE (nope))",
      "COPY (DELETE FROM post) TO STDOUT", "COPY (SELECT 1 / (id - 1500) FROM post) TO STDOUT",
    } do
      assert.is_string(on_one_server(sql), sql)
      assert.equal(on_one_server(sql), (through(w.session, sql)), sql)
    end
    assert.equal("0A000", (through(w.session, "COPY topic TO '/tmp/topic'")))
  end)

  it("decrypts and masks", function()
    assert.same({ "1\t***@example.org\t4111\n", 1 }, (through(w.session, "COPY person TO STDOUT")))
    assert.same(on_one_server "COPY (SELECT 1, '***@example.org', '4111') TO STDOUT (FORMAT binary)",
      (through(w.session, "COPY person TO STDOUT (FORMAT binary)")))
    assert.equal("0A000", (through(w.session, "COPY person TO STDOUT (ENCODING 'LATIN1')")))
  end)

  it("announces the format, and writes to a file", function()
    local file, announced = io.tmpfile(), nil
    assert(w.session:copy_to("COPY topic TO STDOUT", file, function(format) announced = format end))
    file:seek "set"
    assert.same({ "1\tnews\n", { binary = false, columns = 2 } }, { file:read "*a", announced })
    file:close()
  end)

  it("undoes a write, and aborts a block, if the sink fails", function()
    local function full() return nil, "disk full" end
    assert.equal("58030", select(3, w.session:copy_to("COPY (DELETE FROM post RETURNING id) TO STDOUT", full)))
    assert.equal(2000, w.session:query("SELECT count(*) FROM post")[1].count)
    assert(w.session:query "BEGIN")
    assert.equal("58030", select(3, w.session:copy_to("COPY post TO STDOUT", full)))
    assert.equal("25P02", select(3, w.session:query "SELECT 1"))
    assert(w.session:query "ROLLBACK")
  end)
end)
