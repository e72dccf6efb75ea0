-- COPY FROM STDIN gives what it gives on one PostgreSQL, through the nodes' COPY and through INSERT.
local pg_copy = require "moonshard.pg.copy"
local world = require "spec.support.world"

local RULES = [[
dataSources: {ds_0: {url: "postgresql://localhost/a"}, ds_1: {url: "postgresql://localhost/b"}}
rules:
- !SHARDING
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: 4}}
    by_hash: {type: HASH_MOD, props: {sharding-count: 4}}
  keyGenerators: {flake: {type: SNOWFLAKE}}
  autoTables:
    item: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}}
    member: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}}
    card: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}}
    word: {shardingStrategy: {standard: {shardingColumn: name, shardingAlgorithmName: by_hash}}}
    event:
      shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
      keyGenerateStrategy: {column: id, keyGeneratorName: flake}
- !BROADCAST
  tables: [region, branch]
- !ENCRYPT
  encryptors: {aes: {type: AES, props: {aes-key-value: a-long-enough-secret, digest-algorithm-name: SHA-1}}}
  tables: {card: {columns: {note: {cipher: {name: note_cipher, encryptorName: aes}}}}}
]]
local COLUMNS = "(id bigint PRIMARY KEY, note text, day date)"
-- item and plain take the nodes' COPY. The others need INSERT: for copies, and for encryption.
local TABLES = { "item", "plain", "region", "card" }

local function chunks(data, size)
  local at = 1 - size
  return function()
    at = at + size
    return at <= #data and data:sub(at, at + size - 1) or nil
  end
end

local function numbered(count, format)
  local rows = {}
  for n = 1, count do rows[n] = format:format(n, n) end
  return table.concat(rows)
end

describe("COPY FROM", function()
  local w

  setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE item " .. COLUMNS, "CREATE TABLE plain " .. COLUMNS, "CREATE TABLE region " .. COLUMNS,
      "CREATE TABLE card " .. COLUMNS, "CREATE TABLE member (id bigserial PRIMARY KEY, note text UNIQUE, day date)",
      "CREATE TABLE word (name varchar(5), n int DEFAULT 7, twice int GENERATED ALWAYS AS (2 * n) STORED)",
      "CREATE TABLE event (id bigint, note text)",
      "CREATE TABLE branch (id int PRIMARY KEY, parent int REFERENCES branch, pad text)",
    } }
  end)
  teardown(function() w:close() end)

  local function on_reference(fn)
    local pool = w.reference_pools:of "reference"
    local connection = pool:acquire()
    local ok, outcome = pcall(fn, connection)
    pool:release(connection)
    return ok, outcome
  end

  -- Loads the data on both sides, and compares the outcome, the line of a failure, and the rows.
  local function same(name, rest, data, line)
    local sql = ("COPY %s %s"):format(name, rest)
    w:same("DELETE FROM " .. name)
    local ok, expected = on_reference(function(connection)
      local going = pg_copy.from_stdin(connection, sql)
      going:send(data)
      return going:finish()
    end)
    local answer, message, sqlstate = w.session:copy_from(sql, chunks(data, #data > 1000 and 70001 or 3))
    assert.same(ok and { affected_rows = expected } or expected.sqlstate, answer or sqlstate,
      ("%s %q: %s"):format(sql, data:sub(1, 80), tostring(message)))
    assert.equal(line, message and tonumber(message:match("%(COPY " .. name .. ", line (%d+)")), message)
    w:same("SELECT * FROM " .. name)
  end

  for _, name in ipairs(TABLES) do
    it("reads text and CSV with their options into " .. name, function()
      same(name, "FROM STDIN", "1\ta\\tb\\\\\\101\\x42\\\nc\t2024-01-02\n-2\t\\N\t\\N\n 3\t'é\t\\N\n\\.\nignored")
      same(name, "(note, id) FROM STDIN (DELIMITER '|', NULL 'x', HEADER)", "h\r\nx|9007199254740993\r\na\\|b|\\062")
      same(name, "FROM STDIN (FORMAT csv, HEADER MATCH)", 'id,note,day\r\n"1","a\r\n""b"",",\r\n2,"",\r\n3,,\r\n')
      same(name, "(id, note) FROM STDIN CSV QUOTE '''' ESCAPE '\\' FORCE NOT NULL note", "1,'a\\'\\\\\\b'\n2,\n")
      same(name, "(id, note) FROM STDIN (FORMAT csv, FORCE_NULL (note), FORCE_NOT_NULL (note))", '1,""\n2,\n')
      if name ~= "card" then same(name, "(id, note) FROM STDIN (ENCODING 'SJIS')", "1\t\149\092\n2\t\131\092n") end
      same(name, "(id, note) FROM STDIN WHERE id % 2 = 0", "1\ta\n2\tb\n\\N\tc\n")
      same(name, "FROM STDIN", "")
    end)

    it("reads binary into " .. name, function()
      local _, data = on_reference(function(connection)
        local going, parts = pg_copy.to_stdout(connection, "COPY (SELECT n::int8 - 3, nullif('é' || n, 'é2'), "
          .. "DATE '2024-02-27' + nullif(n, 3) FROM generate_series(1, 9) n) TO STDOUT BINARY"), {}
        for chunk in going.next, going do parts[#parts + 1] = chunk end
        return table.concat(parts)
      end)
      same(name, "FROM STDIN (FORMAT binary)", data)
      same(name, "FROM STDIN (FORMAT binary)", data:sub(1, -6), 9)
    end)

    it("stores nothing in " .. name .. " after a bad row, and names its line", function()
      local rows = "id\n" .. numbered(9, '%d,"two\nlines %d",\n')
      for _, bad in ipairs { "10,a,no day", "x,a,", "3,a,", "10,a", "10,a,,", "10,\255,", "10,a,\r" } do
        same(name, "FROM STDIN CSV HEADER", rows .. bad .. "\n11,z,\n", 20)
      end
    end)
  end

  it("names the line in a later batch, and rolls back the earlier ones", function()
    local rows = numbered(3000, "%d\t%d" .. ("x"):rep(1500) .. "\t\\N\n")
    for _, name in ipairs { "item", "region" } do same(name, "FROM STDIN", rows .. "7\ta\t\\N\n", 3001) end
  end)

  it("reads on while the servers store a batch, and still reports the first fault", function()
    local rows = numbered(3000, "%d\t%d" .. ("x"):rep(1500) .. "\t\\N\n")
    -- The bad date goes to each node in turn. The stray return is found before the last nodes have answered.
    for id = 5000, 5003 do same("item", "FROM STDIN", ("%d\ta\tno day\n%s0\ta\r\t\\N\n"):format(id, rows), 1) end
    local session, first = w.session, chunks(rows, #rows)
    assert(session:query "BEGIN; INSERT INTO item VALUES (0), (9001); SAVEPOINT s")
    local _, message = session:copy_from("COPY item FROM STDIN", function() return first(), "gone" end)
    assert.equal("COPY from stdin failed: gone", message)
    assert(session:query "ROLLBACK TO s")
    assert.same({ { n = 2 } }, session:query "SELECT count(*) AS n FROM item")
    assert(session:query "ROLLBACK")
  end)

  it("keeps a key unique across nodes, and draws from sequences in order", function()
    same("member", "FROM STDIN", "1\ta\t\\N\n2\tb\t\\N\n4\ta\t\\N\n", 3)
    same("member", "(note) FROM STDIN", "a\nb\nc\nd\ne\n")
  end)

  it("places text keys as they are stored, and leaves generated columns out", function()
    same("word", "FROM STDIN", "one\t1\ntwo\t2\nthree   \t3\n\\146our\t4\n")
    for _, key in ipairs { "one", "two", "three", "four" } do
      assert.equal(1, #w:same("SELECT * FROM word WHERE name = $1", { key }).rows)
    end
  end)

  it("generates keys, and encrypts", function()
    assert.same({ affected_rows = 2 }, w.engine:copy_from("COPY event (note) FROM STDIN", chunks("a\nb\n", 1)))
    assert.equal(2, w.engine:query("SELECT count(DISTINCT id) AS n FROM event")[1].n)
    same("card", "(id, note) FROM STDIN", "4\tsecret\n")
    assert.not_equal("secret", w:on("ds_0", "SELECT note_cipher FROM card_0").rows[1][1])
  end)

  it("fires no rule", function()
    w:same "CREATE TABLE ruled (id int, made timestamptz DEFAULT now())"
    w:same "CREATE RULE skip AS ON INSERT TO ruled DO INSTEAD NOTHING"
    same("ruled", "FROM STDIN", "1\t\\N\n")
    assert.equal("0A000", select(3, w.session:copy_from("COPY ruled (id) FROM STDIN", chunks("2\n", 9))))
  end)

  it("reads a binary array of bits for INSERT", function()
    w:same "CREATE TABLE flags (bits bit(3)[])"
    local parts = {}
    assert(w.session:copy_to("COPY (SELECT '{101}'::bit(3)[]) TO STDOUT BINARY", function(chunk)
      parts[#parts + 1] = chunk
    end))
    same("flags", "FROM STDIN BINARY WHERE true", table.concat(parts))
  end)

  it("lets a row refer to one that comes after the size of a batch", function()
    same("branch", "FROM STDIN", "0\t3000\t\n" .. numbered(3000, "%d\t%d\t" .. ("x"):rep(1500) .. "\n"))
  end)

  it("keeps its garbage from piling up", function()
    local chunk, sent, most = ("\\N\t" .. ("x"):rep(2 ^ 16) .. "\n"):rep(4), 0, 0
    local session = w.engine:session()
    finally(function() session:close() end)
    assert(session:query "BEGIN; CREATE TABLE wide (id int, note text)")
    collectgarbage()
    -- Nothing is collected from here on unless COPY sees to it.
    local before, pause = collectgarbage "count", collectgarbage("setpause", 10000)
    collectgarbage()
    local loaded = session:copy_from("COPY wide FROM STDIN", function()
      sent, most = sent + 1, math.max(most, collectgarbage "count")
      return sent <= 128 and chunk or nil
    end)
    collectgarbage("setpause", pause)
    assert.same({ affected_rows = 512 }, loaded)
    assert.is_true(most - before < 64 * 1024, most - before)
  end)

  it("shares its batches with INSERT ... SELECT, which has no bound", function()
    local limits = w.engine.rules.limits
    local held_rows = limits.held_rows
    finally(function() limits.held_rows = held_rows end)
    same("item", "(id, note) FROM STDIN", numbered(3000, "%d\t%d" .. ("x"):rep(200) .. "\n"))
    limits.held_rows = 500
    assert.equal(3000, w:same("INSERT INTO item SELECT id + 3001, note FROM item RETURNING id").count)
    assert.equal("23505", select(3, w:same "INSERT INTO item SELECT 9000 - id, note FROM item"))
    w:same "SELECT count(*), sum(id) FROM item"
    local upsert = "INSERT INTO item SELECT * FROM item ON CONFLICT (id) DO UPDATE SET note = ''"
    assert.equal(6000, w:same(upsert).count)
  end)

  it("is a part of a transaction block", function()
    local session = w.session
    for _, name in ipairs { "item", "plain", "region" } do
      local function count() return session:query("SELECT count(*) AS n FROM " .. name)[1].n end
      local function load(data) return session:copy_from(("COPY %s (id) FROM STDIN"):format(name), chunks(data, 2)) end
      assert(session:query("DELETE FROM " .. name))
      assert(session:query "BEGIN")
      assert(load "1\n2\n")
      assert(session:query "SAVEPOINT s")
      assert.equal("23505", select(3, load "3\n4\n1\n"))
      assert.equal("25P02", select(3, load "5\n"))
      assert(session:query "ROLLBACK TO s")
      assert.equal(2, count())
      assert(session:query "ROLLBACK")
      assert.equal(0, count())
    end
  end)

  it("stores nothing if the source fails or raises", function()
    for _, name in ipairs { "item", "plain" } do
      local sql, data = ("COPY %s (id) FROM STDIN"):format(name), numbered(50000, "%d\n")
      assert(w.session:query("DELETE FROM " .. name))
      local first = chunks(data, #data)
      assert.same({ nil, "COPY from stdin failed: gone", "57014" },
        { w.session:copy_from(sql, function() return first(), "gone" end) })
      assert.has_error(function() w.session:copy_from(sql, function() error("bug", 0) end) end, "bug")
      assert.equal(0, w.session:query("SELECT count(*) AS n FROM " .. name)[1].n)
    end
  end)

  it("reads a spreadsheet's file, and names another separator", function()
    local file, started = assert(io.tmpfile()), nil
    file:write('\239\187\191id,note\r\n1,"a\nb"\r\n')
    file:seek "set"
    assert.same({ affected_rows = 1 }, w.session:copy_from("COPY item (id, note) FROM STDIN (FORMAT csv, HEADER MATCH)",
      file, function(format) started = format end))
    file:close()
    assert.same({ binary = false, columns = 2 }, started)
    local _, message = w.session:copy_from("COPY item FROM STDIN CSV HEADER", chunks("id;note;day\n2;a,b;\n", 5))
    assert.equal("the fields are separated by semicolons: add the option DELIMITER ';' (COPY item, line 2)", message)
  end)

  it("rejects the statements that PostgreSQL rejects", function()
    for _, rest in ipairs { "(id, id) FROM STDIN", "(none) FROM STDIN", "FROM STDIN (FORMAT xml)", "FROM STDIN (fast)",
      "FROM STDIN (QUOTE 'x')", "FROM STDIN (DELIMITER 'ab')", "FROM STDIN (NULL 'a', NULL 'b')", "FROM STDIN FREEZE",
      "(id) FROM STDIN (FORMAT csv, FORCE_NULL (note))", "FROM STDIN (FORMAT binary, DELIMITER ',')",
      "FROM STDIN WHERE id IN (SELECT 1)", "FROM STDIN (ENCODING 'none')" } do
      same("region", rest, "")
    end
  end)

  it("refuses what it cannot do", function()
    for _, sql in ipairs { "COPY item FROM 'rows.txt'", "COPY item FROM PROGRAM 'true'", "COPY item_0 FROM STDIN",
      "COPY card FROM STDIN WHERE note > 'a'", "DELETE FROM item", "COPY item TO STDOUT" } do
      assert.equal("0A000", select(3, w.session:copy_from(sql, chunks("", 1))), sql)
    end
    assert.matches("use session:copy_from", (select(2, w.session:query "COPY item FROM STDIN")))
  end)
end)
