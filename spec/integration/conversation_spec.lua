-- The protocol after log-in, driven by a scripted client with no socket.
local buffer = require "string.buffer"
local conversation = require "moonshard.server.conversation"
local wire = require "moonshard.ffi.wire"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://u@localhost/a"}
  ds_1: {url: "postgresql://u@localhost/b"}
rules:
- !SHARDING
  autoTables:
    t: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}}
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: 4}}
]]

local function int16(n) return string.char(bit.band(bit.rshift(n, 8), 255), bit.band(n, 255)) end
local function int32(n) return int16(bit.rshift(n, 16)) .. int16(n) end

local function query(sql) return { "Q", sql .. "\0" } end
local function parse(name, sql, oid)
  return { "P", name .. "\0" .. sql .. "\0" .. (oid and int16(1) .. int32(oid) or int16(0)) }
end
local function bind(portal, name, value, format)
  local formats = int16(1) .. int16(format or 0)
  local values = value and int16(1) .. int32(#value) .. value or int16(0)
  return { "B", portal .. "\0" .. name .. "\0" .. formats .. values .. formats }
end
local function execute(portal, limit) return { "E", portal .. "\0" .. int32(limit or 0) } end
local function describe_one(kind, name) return { "D", kind .. name .. "\0" } end
local SYNC, FLUSH = { "S", "" }, { "H", "" }

local function field(body, code) return ("\0" .. body):match("%z" .. code .. "(%Z*)") end

local SHOWN = {
  C = function(body) return body:sub(1, -2) end,
  D = function(body) return body:sub(7) end,
  E = function(body) return field(body, "C") end,
  N = function(body) return field(body, "M") end,
  S = function(body) return (body:sub(1, -2):gsub("%z", "=")) end,
  T = function(body) return wire.columns(body)[1] and wire.columns(body)[1].type end,
  t = function(body) return table.concat(wire.param_types(body), ",") end,
  Z = tostring, d = tostring,
}

describe("a conversation", function()
  local w
  setup(function()
    w = world.new { rules = RULES, setup = { "CREATE TABLE t (id int PRIMARY KEY, note text)",
      "INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')" } }
  end)
  teardown(function() w:close() end)

  -- Gives the replies after the greeting as one line, the body of the last error, and the largest write.
  local function talk(messages)
    local client = { output = buffer.new(), parameters = { application_name = "app" }, session = w.engine:session() }
    local shown, last_error, largest, at = {}, nil, 0, 0
    function client.read()
      at = at + 1
      return unpack(messages[at] or {})
    end
    function client.flush()
      local bytes, start = client.output:get(), 1
      largest = math.max(largest, #bytes)
      while at > 0 and start <= #bytes do
        local a, b, c = bytes:byte(start + 2, start + 4)
        local type, stop = bytes:sub(start, start), start + (a * 256 + b) * 256 + c
        local body = bytes:sub(start + 5, stop)
        local detail = SHOWN[type] and SHOWN[type](body)
        shown[#shown + 1], start = detail and type .. ":" .. detail or type, stop + 1
        if type == "E" then last_error = body end
      end
      return true
    end
    conversation.run(client)
    client.session:close()
    return table.concat(shown, " "), last_error, largest
  end

  it("answers each statement of a Query, and undoes them all after an error", function()
    local replies, failure = talk { query "INSERT INTO t VALUES (4); SELECT count(*) FROM t; INSERT INTO t VALUES (1)",
      query "SELECT count(*) FROM t", query " ;", query "SELECT FROM t WHERE id = 1" }
    assert.equal("C:INSERT 0 1 T:20 D:4 C:SELECT 1 E:23505 Z:I T:20 D:3 C:SELECT 1 Z:I I Z:I T D: C:SELECT 1 Z:I",
      replies)
    assert.same({ "t", "t_pkey" }, { field(failure, "t"), field(failure, "n") })
  end)

  it("gives an error's position in the client's text", function()
    assert.equal("18", field(select(2, talk { query "SELECT 1; SELECT wrong FROM t WHERE id = 1" }), "P"))
  end)

  it("makes one transaction of the Executes before a Sync, and skips to it after an error", function()
    assert.equal("1 2 C:INSERT 0 1 2 E:23505 Z:I T:20 D:3 C:SELECT 1 Z:I", (talk {
      parse("", "INSERT INTO t VALUES ($1)"), bind("", "", "5"), execute "", bind("", "", "2"), execute "",
      bind("", "", "6"), execute "", SYNC, query "SELECT count(*) FROM t" }))
  end)

  it("describes before any value is bound, and takes and gives binary values", function()
    assert.equal("1 t:23 T:23 2 D:\0\0\0\3 C:SELECT 1 Z:I", (talk {
      parse("s", "SELECT id + 1 FROM t WHERE id = $1"), describe_one("S", "s"), FLUSH, bind("", "s", int32(2), 1),
      execute "", SYNC }))
  end)

  it("describes a statement's columns with their table and number in the catalog", function()
    local show_type = SHOWN.T
    finally(function() SHOWN.T = show_type end)
    function SHOWN.T(body) return table.concat(wire.origins(assert(wire.columns(body)))) end
    local oid, none = int32(tonumber(w.session:raw("SELECT 't'::regclass::oid").rows[1][1])), ("\0"):rep(6)
    local described = "T:" .. oid .. int16(2) .. none .. oid .. int16(1)
    assert.equal(("1 t: %s 2 C:SELECT 0 t: %s Z:I"):format(described, described), (talk {
      parse("s", "SELECT note, id + 1, id AS key FROM t WHERE id = 0"), describe_one("S", "s"), bind("", "s"),
      execute "", describe_one("S", "s"), SYNC }))
  end)

  it("keeps the type that Parse declares", function()
    -- Later rounds take the path of a cached point read.
    for _ = 1, 3 do
      for oid, wanted in pairs { [20] = "T:20 D:7", [25] = "T:25 D:007" } do
        assert.equal("1 2 " .. wanted .. " C:SELECT 1 Z:I", (talk { parse("", "SELECT $1 FROM t WHERE id = 1", oid),
          bind("", "", "007"), describe_one("P", ""), execute "", SYNC }))
      end
    end
  end)

  it("undoes a write whose columns have changed, since drivers then run it again", function()
    local replies = talk { parse("s", "INSERT INTO t VALUES (9, 'z') RETURNING *"), describe_one("S", "s"), SYNC,
      query "ALTER TABLE t ADD extra int", bind("", "s"), execute "", SYNC,
      query "ALTER TABLE t DROP extra", query "SELECT count(*) FROM t WHERE id = 9" }
    assert.matches("E:0A000 Z:I .* D:0 C:SELECT 1 Z:I$", replies)
  end)

  it("applies a session's settings to its cached reads of one node, and to no other session's", function()
    local read = query "SELECT (id * interval '1 day')::text FROM t WHERE id = 2"
    local replies = talk { query "SET IntervalStyle = iso_8601", read, read, read }
    assert.equal(3, select(2, replies:gsub("D:P2D", "")))
    assert.equal(2, select(2, talk { read, read }:gsub("D:2 days", "")))
  end)

  it("skips a Query that follows a faulty Bind", function()
    assert.equal("1 E:22P02 Z:I",
      (talk { parse("", "SELECT * FROM t WHERE id = $1"), bind("", "", "x"), query "DELETE FROM t", SYNC }))
  end)

  it("gives a portal the rows of its Bind", function()
    assert.matches("D:a C:SELECT 1 Z:T", (talk { query "BEGIN", parse("", "SELECT note FROM t WHERE id = 1"),
      bind("p", ""), query "UPDATE t SET note = 'later'", execute "p", SYNC, query "ROLLBACK" }))
  end)

  it("keeps no statement whose Parse has failed", function()
    assert.equal("E:42703 Z:I E:42703 Z:I E:26000 Z:I", (talk {
      parse("s", "SELECT wrong FROM t"), SYNC, parse("s", "SELECT wrong FROM t"), bind("", "s"), execute "", SYNC,
      bind("", "s"), SYNC }))
  end)

  it("suspends a portal at its row limit, until the transaction ends", function()
    assert.equal("C:BEGIN Z:T 1 2 D:1 D:2 s Z:T D:3 C:SELECT 1 Z:T C:COMMIT Z:I E:34000 Z:I", (talk {
      query "BEGIN", parse("", "SELECT id FROM t ORDER BY id"), bind("p", ""), execute("p", 2), SYNC, execute("p", 2),
      SYNC, query "COMMIT", execute "p", SYNC }))
  end)

  it("moves a portal forward with MOVE", function()
    assert.equal("C:BEGIN Z:T 1 2 Z:T C:MOVE 1 Z:T D:2 s Z:T C:MOVE 1 Z:T C:COMMIT Z:I", (talk {
      query "BEGIN", parse("", "SELECT id FROM t ORDER BY id"), bind("p", ""), SYNC, query "MOVE FORWARD 1 p",
      execute("p", 1), SYNC, query "MOVE ALL p", query "COMMIT" }))
  end)

  it("reports a failed transaction, and settings as they change", function()
    assert.equal("C:BEGIN C:SET S:TimeZone=Asia/Tokyo Z:T E:26000 S:TimeZone=Asia/Kabul Z:E E:25P02 Z:E C:ROLLBACK Z:I",
      (talk { query "SET TimeZone = 'Asia/Kabul'", query "BEGIN; SET TimeZone = 'Asia/Tokyo'", bind("", "none"), SYNC,
        query "SELECT 1", query "COMMIT" }):match "C:BEGIN.*")
    assert.equal("T:25 D:app C:SHOW Z:I", (talk { query "SHOW application_name" }))
  end)

  it("passes on the nodes' notice once, under the logical name", function()
    assert.equal('N:relation "t" already exists, skipping C:CREATE TABLE Z:I',
      (talk { query "CREATE TABLE IF NOT EXISTS t (id int PRIMARY KEY, note text)" }))
  end)

  it("copies in and out, with one row in each message", function()
    assert.equal('C:BEGIN Z:T G C:COPY 2 Z:T H d:8,"x\ny"\n d:9,z\n c C:COPY 2 Z:T G E:57014 Z:E', (talk {
      query "BEGIN", query "COPY t FROM STDIN", { "d", "8\tx\\ny\n9" }, { "d", "\tz\n" }, { "c", "" },
      query "COPY (SELECT * FROM t WHERE id > 7 ORDER BY id) TO STDOUT (FORMAT csv)",
      query "COPY t FROM STDIN", { "f", "no\0" }, { "d", "10\tz\n" } }))
  end)

  it("streams a large result of one node, also once its plan is cached", function()
    local large = query "SELECT repeat('x', 1000) FROM t, generate_series(1, 3000) WHERE id = 1"
    local replies, _, largest = talk { large, large, large }
    assert.equal(3, select(2, replies:gsub("C:SELECT 3000 Z:I", "")))
    assert.is_true(largest < 2 ^ 20)
  end)
end)
