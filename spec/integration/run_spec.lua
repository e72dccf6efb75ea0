local json = require "cjson"
local process = require "spec.support.process"
local pty = require "spec.support.pty"
local shards = require "spec.support.shards"

describe("moonshard run", function()
  local s
  lazy_setup(function() s = shards.new() end)
  lazy_teardown(function() s:close() end)

  local function run(input, ...)
    return process.run({ "build/moonshard", "run", s.rules, ... }, input)
  end

  local function printed(format, sql)
    local outcome = run(nil, "--format", format, "-c", sql)
    assert.same({ 0, "" }, { outcome.status, outcome.stderr })
    return outcome.stdout
  end

  before_each(function() assert.equal(0, run("DELETE FROM customer").status) end)

  it("runs a file with a BOM and CRLF in one session, and aligns wide characters", function()
    local path = process.write_file(s.folder .. "/a.sql", "\239\187\191BEGIN; -- not; here\r\n"
      .. "INSERT INTO customer (id, name)\r\nVALUES (1, '東京;'), (20, NULL), (3, E'a\\nb\\x1b');;\r\n"
      .. "COMMIT;\r\n/* end */")
    assert.same({ status = 0, stderr = "", stdout = [[
BEGIN
INSERT 0 3
COMMIT
id | name
---+------
 1 | 東京;
 3 | a+
   | b\x1B
20 | NULL
(3 rows)
]] }, run(nil, path, "-c", "SELECT id, name FROM customer ORDER BY id"))
  end)

  it("stops at the first error, and names the line on which its statement starts", function()
    local insert = "INSERT INTO customer (id)\nVALUES (%d);\n"
    local outcome = run(insert:format(1) .. "-- again\n\n" .. insert:format(1) .. insert:format(2), "-")
    assert.same({ 1, "INSERT 0 1\n" }, { outcome.status, outcome.stdout })
    assert.matches("^moonshard: stdin:5: [^\n]*duplicate key[^\n]*%(SQLSTATE 23505%)\n", outcome.stderr)
    assert.equal("id\n1\n", printed("csv", "SELECT id FROM customer"))
  end)

  it("points at a syntax error", function()
    assert.equal([[
moonshard: stdin:2: syntax error at or near "FROM" (SQLSTATE 42601)
LINE 2: SELECT 'é'; SELECT 1, FROM t
                              ^
]], run("SELECT 1;\r\nSELECT 'é'; SELECT 1, FROM t;\r\n").stderr)
  end)

  it("does not point at a place that a server found in rewritten SQL", function()
    local stderr = run("SELECT id FROM customer\nWHERE id IN (1, 2, 3) AND nosuch(1);").stderr
    assert.matches("^moonshard: stdin:1: function nosuch", stderr)
    assert.not_matches("LINE", stderr)
  end)

  it("runs what comes before an unterminated string, and points at that", function()
    assert.same({ status = 1, stdout = "INSERT 0 1\n", stderr = [[
moonshard: stdin:3: unterminated quoted string at or near "'oops;..." (SQLSTATE 42601)
LINE 3:   'oops;
          ^
]] }, run("INSERT INTO customer (id) VALUES (1);\nSELECT\n  'oops;\nSELECT 2;\n"))
  end)

  it("reports bytes that are not text, and a file that it cannot read", function()
    assert.matches("^moonshard: stdin:2: .*22021", run("SELECT 1;\nSELECT '\255';").stderr)
    assert.matches("^moonshard: stdin:2: .*22021", run("SELECT 1;\n\0SELECT 2;").stderr)
    assert.matches("^moonshard: cannot read [^\n]*\n$", run(nil, s.folder .. "/none.sql").stderr)
    assert.equal(2, run(nil, "--format", "xml").status)
  end)

  it("keeps a function's body in one statement", function()
    local outcome = run("CREATE FUNCTION one() RETURNS int BEGIN ATOMIC SELECT 2; SELECT 1; END; SELECT $$;$$ AS a")
    assert.is_nil(outcome.stderr:find "42601")
  end)

  it("rolls back a transaction that is left open, and fails", function()
    local outcome = run("BEGIN; INSERT INTO customer (id) VALUES (1), (2);")
    assert.equal(1, outcome.status)
    assert.matches("left open, and has been rolled back", outcome.stderr)
    assert.equal("[]\n", printed("json", "SELECT id FROM customer"))
  end)

  it("writes CSV that keeps NULL, the empty string and every character apart", function()
    assert.equal('a,b,"c,""",d,e,f\n,"","x""y","1\r\n2", NULL,"\\."\n',
      printed("csv", [[SELECT NULL a, '' b, 'x"y' "c,""", E'1\r\n2' d, ' NULL' e, '\.' f]]))
  end)

  it("writes JSON that loses no digit and no column", function()
    local text = printed("json", [[SELECT 1 a, 9007199254740993 a, 0.10 a_2, 0.1::float8 + 0.2::float8 f,
      'NaN'::real n, true t, NULL z, E'"\\\n\x01é' "s""", -5::int8 b]])
    assert.equal('[\n{"a":1,"a_3":"9007199254740993","a_2":"0.10","f":0.30000000000000004,"n":"NaN","t":true,"z":null,'
      .. [["s\"":"\"\\\n\u0001é","b":-5}]] .. "\n]\n", text)
    assert.equal('"\\\n\1é', json.decode(text)[1]['s"'])
  end)

  it("keeps command tags out of CSV and JSON", function()
    assert.same({ status = 0, stdout = "id\n1\n", stderr = "INSERT 0 1\n" },
      run("INSERT INTO customer (id) VALUES (1) RETURNING id", "--format", "csv"))
  end)

  it("streams, so the rows before a late failure are already out", function()
    local outcome = run("SELECT 1 / (100000 - n) AS q FROM generate_series(1, 100000) n", "--format", "csv")
    assert.equal(1, outcome.status)
    assert.matches("22012", outcome.stderr)
    assert.is_true(#outcome.stdout > 100000)
  end)

  it("fails when the output cannot be written", function()
    local outcome = process.run { "sh", "-c", 'build/moonshard run "$0" -c "SELECT 1" > /dev/full', s.rules }
    assert.equal(1, outcome.status)
    assert.matches("cannot write the result", outcome.stderr)
  end)

  it("shows a progress bar on a terminal while COPY or a dump moves rows, and takes it off again", function()
    local script = process.write_file(s.folder .. "/rows.sql", "COPY customer (id) FROM stdin;\n1\n2\n\\.\n")
    local rows = process.write_file(s.folder .. "/rows.txt", "3\n")
    for _, case in ipairs {
      { "run $0 " .. script, "99% 38 B", "\27[KCOPY 2" },
      { "run $0 -c 'COPY customer (id) FROM STDIN' <" .. rows, "99% 2 B", "stdin\27[KCOPY 1" },
      { "run $0 -c 'COPY customer TO STDOUT' >" .. rows, " B", "\27[KCOPY 3" },
      { "dump $0 >" .. rows, " B", "  dump\27[K" },
    } do
      local terminal = pty.start { "sh", "-c", "build/moonshard " .. case[1], s.rules }
      terminal:expect(case[2])
      terminal:expect(case[3])
      assert.equal(0, terminal:status())
      terminal:close()
    end
  end)

  it("cancels the statement on Ctrl-C, and runs no more", function()
    local terminal = pty.start { "build/moonshard", "run", s.rules, "-c", "SELECT pg_sleep(600)",
      "-c", "INSERT INTO customer (id) VALUES (1)" }
    finally(function() terminal:close() end)
    s:await_sleepers(1)
    terminal:type("\3"):expect("57014")
    assert.equal(1, terminal:status())
    s:await_sleepers(0)
    assert.equal("id\n", printed("csv", "SELECT id FROM customer"))
  end)
end)
