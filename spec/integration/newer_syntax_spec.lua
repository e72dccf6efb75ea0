-- Syntax that PostgreSQL 16 to 18 added. Each test holds on any server and with any grammar; MOONSHARD_PG_BIN picks
-- another server.
local Statement = require "moonshard.sql.statement"
local parse = require "moonshard.ffi.parse"
local postgres = require "spec.support.postgres"
local tree = require "moonshard.sql.tree"
local world = require "spec.support.world"

describe("the parse tree", function()
  it("has one form, whatever the grammar", function()
    local call = Statement.parse("SELECT json_arrayagg(a ORDER BY b) FILTER (WHERE c) OVER ()").root.targetList[1].val
    assert.same({ "FuncCall", "json_arrayagg" }, { call.tag, tree.builtin_name(call.funcname) })
    assert.same({ "a", "b", "c" },
      { call.args[1].fields[1].sval, call.agg_order[1].node.fields[1].sval, call.agg_filter.fields[1].sval })
    assert.truthy(call.over)
    assert.equal(2, #Statement.parse("SELECT json_value(a, '$')").root.targetList[1].val.args)
    local merge = Statement.parse("MERGE INTO a USING b ON c WHEN MATCHED THEN DELETE").root
    assert.is_true(merge.mergeWhenClauses[1].matched)
    assert.equal("list", Statement.parse("CREATE TABLE a (b int) PARTITION BY LIST (b)").root.partspec.strategy)
  end)

  it("refuses a node that the planner does not know", function()
    local failure = postgres.failure_of(tree.convert, { ResTarget = { val = { GraphTable = {} } } })
    assert.equal("0A000", failure.sqlstate)
    assert.matches("GraphTable", failure.message)
  end)
end)

describe("newer syntax", function()
  local w, server

  setup(function()
    w = world.new { setup = { "INSERT INTO customer (id, name) VALUES (1, 'a'), (2, 'b'), (16, 'c'), (1001, 'd')" } }
    server = math.floor(w:reference("SHOW server_version_num").rows[1][1] / 10000)
  end)
  teardown(function() w:close() end)

  it("aggregates JSON over all nodes", function()
    w:same "SELECT json_arrayagg(id ORDER BY id) FROM customer"
    assert.equal("gather", w.session:plan("SELECT json_arrayagg(id) FROM customer").tier)
  end)

  it("routes by numbers in any base", function()
    for literal, source in pairs { ["1_001"] = "ds_1", ["0x10"] = "ds_0", ["0b1"] = "ds_1", ["0o2"] = "ds_0" } do
      local sql = "SELECT name FROM customer WHERE id = " .. literal
      local units = w.session:plan(sql).units
      assert.same({ 1, source }, { #units, units[1].source })
      w:same(sql)
    end
    w:same "INSERT INTO customer (id) VALUES (0x21), (3_4), ('0x23'), ('3_6'), (3_7.0)"
    w:same "SELECT id FROM customer WHERE id IN (33, 34, 35, 36, 37)"
  end)

  it("leaves it to the server what \\v means in a key", function()
    w:same [[INSERT INTO word (word) VALUES (E'a\vb'), (E'c\vd'), (E'\v'), (E'\\v')]]
    for _, row in ipairs(w:same("SELECT word FROM word").rows) do
      assert.equal(1, #w:same("SELECT 1 FROM word WHERE word = $1", row).rows)
    end
    assert.equal(1, #w:same([[SELECT 1 FROM word WHERE word = E'a\vb']]).rows)
    assert.equal(4, #w.session:plan([[SELECT 1 FROM word WHERE word = E'a\vb']]).units)
    assert.equal(1, #w.session:plan([[SELECT 1 FROM word WHERE word = E'\\v']]).units)
  end)

  it("is refused where the server or the grammar knows it, and is otherwise a syntax error", function()
    for sql, since in pairs {
      ["SELECT count(*) FROM (SELECT id FROM customer)"] = 16,
      ["SELECT 'é' IS JSON, 1 AS é"] = 16,
      ["SELECT 1; SELECT * FROM JSON_TABLE('1', '$' COLUMNS (a int))"] = 17,
      ["SELECT now() AT LOCAL"] = 17,
      ["MERGE INTO town USING state ON true WHEN MATCHED THEN DELETE RETURNING town"] = 17,
      ["DELETE FROM customer RETURNING WITH (OLD AS o) o.id"] = 18,
      ["DELETE FROM customer WHERE"] = math.huge,
      ["SELECT $1a"] = math.huge,
    } do
      local _, message, sqlstate = w.session:raw(sql)
      assert.equal(math.max(server, parse.version) >= since and "0A000" or "42601", sqlstate, sql)
      if server >= since and parse.version < since then assert.matches("grammar of PostgreSQL", message) end
    end
    w:same "SELECT count(*) FROM customer"
  end)

  it("is shown to the server without its literals", function()
    local dispatcher, sent = w.session.dispatcher, {}
    dispatcher.run = function(self, units)
      sent[#sent + 1] = units[1].sql
      return getmetatable(self).run(self, units)
    end
    finally(function() dispatcher.run = nil end)
    assert.equal("42601", select(3, w.session:raw "UPDATE customer SET name = 'secret', id = 4111 WHERE -- secret"))
    assert.same({ "UPDATE customer SET name = '' , id = 1 WHERE ; )" }, sent)
  end)

  it("keeps a subquery that reads old or new with its write", function()
    w:same "UPDATE customer SET town = 'x' RETURNING old.town, (SELECT count(*) FROM state WHERE state = new.town)"
    local sql = "UPDATE customer SET town = 'y' RETURNING (SELECT count(*) FROM word WHERE uses = old.id)"
    local _, message, sqlstate = w.session:raw(sql)
    assert.is_true(server < 18 or sqlstate ~= "42P01", message)
  end)
end)
