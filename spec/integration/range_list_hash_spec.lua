local groovy = require "moonshard.compat.groovy"
local postgres = require "spec.support.postgres"
local support = require "spec.support.algorithm"

local function new(name, props, targets)
  return support.new(name, props, groovy.expand(targets))
end

describe("the range algorithms", function()
  it("prune to the indexes between a range's ends", function()
    local volume = new("VOLUME_RANGE", { ["range-lower"] = "10", ["range-upper"] = "45", ["sharding-volume"] = "10" },
      "t_${0..5}")
    assert.same({ "t_0", "t_1" }, volume.range(nil, "19", "int4"))
    assert.same({ "t_4", "t_5" }, volume.range("44", nil, "int8"))
    assert.same({ "t_0", "t_1", "t_2" }, volume.range("12.5", "20", "numeric"))
    assert.is_nil(volume.range("1", "2", "text"))
    assert.is_nil(volume.exact("12.5", "numeric"))
    local boundary = new("BOUNDARY_RANGE", { ["sharding-ranges"] = " 10, -5 ,1" }, "t_${0..3}")
    assert.same({ "t_1", "t_2" }, boundary.range("-5", "9", "int4"))
    local days = new("AUTO_INTERVAL", {
      ["datetime-lower"] = "2020-01-01 00:00:00", ["datetime-upper"] = "2020-01-04 00:00:00",
      ["sharding-seconds"] = 86400, zone = "+08:00",
    }, "t_${0..4}")
    assert.same({ "t_1", "t_2" }, days.range("2020-01-02 00:07:00", "2020-01-02 12:00:00", "timestamp"))
    assert.equal("t_2", days.exact("2020-01-01 20:00:00Z", "timestamptz"))
  end)

  it("span all of bigint", function()
    local wide = new("VOLUME_RANGE", {
      ["range-lower"] = "-9223372036854775808", ["range-upper"] = "9223372036854775807",
      ["sharding-volume"] = "4611686018427387904",
    }, "t_${0..5}")
    for key, name in pairs { ["-1"] = "t_2", ["0"] = "t_3", ["9223372036854775806"] = "t_4" } do
      assert.equal(name, wide.exact(key, "int8"))
    end
  end)

  it("reject props that cut nothing", function()
    assert.matches("not a 64", support.rejection(new, "BOUNDARY_RANGE", { ["sharding-ranges"] = "1, x" }, "t"))
    assert.matches("sharding%-volume", support.rejection(new, "VOLUME_RANGE",
      { ["range-lower"] = "1", ["range-upper"] = "5", ["sharding-volume"] = "9" }, "t"))
  end)
end)

describe("LIST", function()
  local function list(values, default)
    return new("LIST", { ["sharding-values"] = values, ["default-target"] = default }, "eu, us, rest")
  end

  it("maps values by name or index, and the others to the default", function()
    local regions = list("de=eu, new york = 1, 'a, ''b''=c'=us, ''=eu", "rest")
    for value, name in pairs { de = "eu", ["new york"] = "us", ["a, 'b'=c"] = "us", [""] = "eu", DE = "rest" } do
      assert.equal(name, regions.exact(value, "text"))
    end
    assert.is_nil(list("de=eu").exact("fr", "text"))
  end)

  it("reads values by the column's type", function()
    assert.equal("us", list("007=us, 100000=eu").exact("7", "int2"))
    assert.equal("us", list("9007199254740993=us").exact("9007199254740993", "int8"))
    assert.equal("us", list("yes=us").exact("t", "bool"))
    for values, complaint in pairs { ["1=us, 01=eu"] = "two targets", ["de=eu"] = "type int4" } do
      local _, refusal = pcall(list(values).exact, "1", "int4")
      assert.equal("0A000", refusal.sqlstate)
      assert.matches(complaint, refusal.message)
    end
  end)

  it("rejects a faulty list", function()
    assert.matches("neither a target", support.rejection(list, "de=europe"))
    assert.matches("value=target", support.rejection(list, "de, fr=eu"))
    assert.matches("value=target", support.rejection(list, "'de=eu"))
  end)
end)

describe("PG_HASH", function()
  local KEYS = {
    int2 = "g * 81 - 16000", int4 = "hashint4(g)", int8 = "hashint8extended(g, 0) >> (g % 64)",
    text = "left(repeat(md5(g::text) || 'é用😀', 2), g % 60)", varchar = "g", bpchar = "g || '  '",
    uuid = "md5(g::text)",
  }
  for type_name, expression in pairs(KEYS) do
    it("agrees with a table partitioned by the hash of a " .. type_name, function()
      local server = postgres.shared()
      local database = server:fresh_database()
      server:query(database, ("CREATE TABLE t (k %s) PARTITION BY HASH (k)"):format(type_name))
      for i = 0, 6 do
        server:query(database, ("CREATE TABLE t_%d PARTITION OF t FOR VALUES WITH (MODULUS 7, REMAINDER %d)")
          :format(i, i))
      end
      server:query(database, ("INSERT INTO t SELECT (%s)::%s FROM generate_series(1, 400) g")
        :format(expression, type_name))
      local algorithm = new("PG_HASH", {}, "t_${0..6}")
      local rows = server:query(database, "SELECT k, tableoid::regclass FROM t").rows
      assert.equal(400, #rows)
      for _, row in ipairs(rows) do assert.equal(row[2], algorithm.exact(row[1], type_name), row[1]) end
    end)
  end

  it("rejects other types, and a count that the targets do not meet", function()
    assert.matches("not date", support.rejection(new("PG_HASH", {}, "a, b").exact, "2024-01-01", "date"))
    assert.matches("3 shards but 2", support.rejection(new, "PG_HASH", { ["sharding-count"] = 3 }, "a, b"))
  end)
end)

describe("JUMP_HASH", function()
  it("gives the buckets of the published algorithm", function()
    assert.equal("t_43", new("JUMP_HASH", {}, "t_${0..56}").exact("42", "int4"))
    assert.equal("t_520", new("JUMP_HASH", {}, "t_${0..1023}").exact("256", "int8"))
  end)

  it("moves keys only to a new shard, and about its share of them", function()
    local four, five = new("JUMP_HASH", {}, "t_${0..3}"), new("JUMP_HASH", {}, "t_${0..4}")
    for _, type_name in ipairs { "int8", "text" } do
      local moved = 0
      for key = -1000, 999 do
        local now = five.exact(tostring(key), type_name)
        if now ~= four.exact(tostring(key), type_name) then moved = moved + 1; assert.equal("t_4", now) end
      end
      assert.is_true(moved > 330 and moved < 470, moved)
    end
  end)
end)
