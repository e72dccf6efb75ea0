require "moonshard.config.built_in_plugins"
local groovy = require "moonshard.compat.groovy"
local process = require "spec.support.process"
local registry = require "moonshard.registry"
local snowflake = require "moonshard.ffi.snowflake"
local support = require "spec.support.algorithm"

local function set_of(list)
  local set = {}
  for _, name in ipairs(list) do set[name] = true end
  return set
end

describe("MOD", function()
  local function mod(count, targets, props)
    props = props or {}
    props["sharding-count"] = count
    return support.new("MOD", props, groovy.expand(targets))
  end

  it("finds a target by the number in its name", function()
    assert.equal("t_1", mod(4, "t_${3..0}").exact("-7", "int8"))
    assert.equal("t_03", mod(16, "t_0${0..9}, t_${10..15}").exact("3", "int4"))
    assert.equal("t23", mod(12, "t2${0..11}").exact("3", "int4"))
    assert.is_nil(mod(4, "t_${1..4}").exact("4", "int4"))
    assert.is_nil(mod(16, "t_${0..15}", { ["zero-padding"] = true }).exact("3", "int4"))
  end)

  it("prunes a short range of integers", function()
    local algorithm = mod(4, "t_${0..3}")
    assert.same({ "t_3", "t_0" }, algorithm.range("-1", "0", "int4"))
    assert.same({ "t_2", "t_3" }, algorithm.range("9223372036854775806", "9223372036854775807", "int8"))
    assert.same({}, algorithm.range("5", "4", "int4"))
  end)

  it("sends any other range everywhere", function()
    local algorithm = mod(4, "t_${0..3}")
    assert.is_nil(algorithm.range(nil, "5", "int4"))
    assert.is_nil(algorithm.range("0", "4294967296", "int8"))
    assert.is_nil(algorithm.range("-9223372036854775808", "9223372036854775807", "int8"))
    assert.is_nil(algorithm.range("1", "2", "text"))
    assert.is_nil(mod(4, "t_${0..3}", { ["stop-offset"] = 1 }).range("10", "11", "int4"))
  end)
end)

describe("HASH_MOD", function()
  local function hash_mod(java_type)
    return support.new("HASH_MOD", { ["sharding-count"] = 10, ["java-type"] = java_type }, groovy.expand("t_${0..9}"))
  end

  it("places values that PostgreSQL holds equal together", function()
    assert.equal(hash_mod().exact("12.5", "numeric"), hash_mod().exact("12.50", "numeric"))
    assert.equal(hash_mod().exact("a", "text"), hash_mod().exact("a  ", "bpchar"))
  end)

  it("hashes by java-type where it is given", function()
    assert.equal("t_6", hash_mod("Long").exact("-7", "int4"))
    assert.equal("t_7", hash_mod("Integer").exact("-7", "int8"))
    assert.equal("t_5", hash_mod("String").exact("12345", "int4"))
    assert.is_nil(hash_mod("UUID").exact("no uuid", "text"))
    assert.matches("does not suit", support.rejection(hash_mod("Date").exact, "1", "int4"))
  end)
end)

describe("INTERVAL", function()
  local function interval(targets, changes)
    local props = {
      ["datetime-pattern"] = "yyyy-MM-dd HH:mm:ss", ["datetime-lower"] = "2024-01-01 00:00:00",
      ["sharding-suffix-pattern"] = "yyyyMM", ["datetime-interval-unit"] = "MONTHS",
    }
    for name, value in pairs(changes or {}) do props[name] = value end
    return support.new("INTERVAL", props, groovy.expand(targets))
  end
  local MONTHS = "t_${202401..202403}, t_209901"

  it("is limited only by its nodes without datetime-upper", function()
    local algorithm = interval(MONTHS)
    assert.equal("t_209901", algorithm.exact("2099-01-31", "date"))
    assert.is_nil(algorithm.exact("2024-04-01", "date"))
    assert.is_nil(algorithm.exact("2023-12-31 23:59:59.999999", "timestamp"))
    assert.same({ "t_202403", "t_209901" }, algorithm.range("2024-03-31", nil, "date"))
    assert.same({ "t_202401" }, algorithm.range(nil, "2024-01-31 23:59:59.999999", "timestamp"))
    assert.same({}, algorithm.range(nil, "2023-01-01", "date"))
  end)

  it("places a timestamptz by its time in the zone", function()
    local at = "2024-01-31 20:00:00+00"
    assert.equal("t_202401", interval(MONTHS).exact(at, "timestamptz"))
    assert.equal("t_202402", interval(MONTHS, { zone = "+08:00" }).exact(at, "timestamptz"))
    assert.equal("t_202402", interval(MONTHS, { zone = "Asia/Tokyo" }).exact(at, "timestamptz"))
    assert.equal("t_202401", interval(MONTHS, { zone = "Asia/Tokyo" }).exact(at, "timestamp"))
  end)

  it("reads text and integers with the pattern, and does not prune their ranges", function()
    assert.equal("t_202402", interval(MONTHS).exact("2024-02-03 04:05", "text"))
    assert.is_nil(interval(MONTHS).exact("2024-02-03", "text"))
    local compact = interval(MONTHS, { ["datetime-pattern"] = "yyyyMMdd", ["datetime-lower"] = "20240101" })
    assert.equal("t_202403", compact.exact("20240315", "int4"))
    assert.is_nil(compact.range("20240101", "20240102", "text"))
  end)

  it("wraps around for a pattern of months or times of day", function()
    local months = interval("t_${12..1}", {
      ["datetime-pattern"] = "MM", ["datetime-lower"] = "01", ["sharding-suffix-pattern"] = "M",
    })
    assert.equal("t_1", months.exact("2031-01-31", "date"))
    assert.is_nil(months.range("2024-12-01", "2025-01-01", "date"))
    local hours = interval("t_00, t_12", {
      ["datetime-pattern"] = "HH:mm", ["datetime-lower"] = "00:00", ["sharding-suffix-pattern"] = "HH",
      ["datetime-interval-unit"] = "HalfDays",
    })
    assert.equal("t_12", hours.exact("1960-05-05 13:00", "timestamp"))
  end)

  it("covers in a range every key inside it, also while the clocks go back", function()
    math.randomseed(11)
    local start = support.key("2024-10-26 22:00+00", "timestamptz")
    for _, case in ipairs {
      { 36e8 * 6, "t_${0..23}_${[0, 20, 40]}", {
        zone = "Europe/Paris", ["sharding-suffix-pattern"] = "_H_m", ["datetime-interval-unit"] = "Minutes",
        ["datetime-interval-amount"] = 20,
      } },
      { 864e8 * 400, "t_${202410..202412}, t_${202501..202508}", { ["datetime-lower"] = "2023-12-31 12:00:00" } },
      { 864e8 * 36525 * 2, "t_${24..40}", {
        ["sharding-suffix-pattern"] = "yy", ["datetime-interval-unit"] = "Years",
      } },
    } do
      local algorithm, placed = interval(case[2], case[3]).instance, 0
      for _ = 1, 1000 do
        local keys = {}
        for i = 1, 3 do keys[i] = start + math.floor(math.random() * case[1]) end
        table.sort(keys)
        local target = algorithm.exact(keys[2], "timestamptz")
        if target then
          placed = placed + 1
          assert.is_true(set_of(algorithm.range(keys[1], keys[3], "timestamptz"))[target])
        end
      end
      assert.is_true(placed > 50)
    end
  end)

  it("rejects props that it cannot honour", function()
    for expected, changes in pairs {
      ["is not written as"] = { ["datetime-lower"] = "2024-01-01" },
      ["before datetime-lower"] = { ["datetime-upper"] = "2023-01-01 00:00:00" },
      ["unknown interval unit"] = { ["datetime-interval-unit"] = "Moons" },
      ["not supported in the date pattern"] = { ["sharding-suffix-pattern"] = "yyyyww" },
      ["cannot step by"] = { ["datetime-pattern"] = "yyyy", ["datetime-lower"] = "2024" },
      ["unknown time zone"] = { zone = "../zoneinfo/UTC" },
    } do
      assert.matches(expected, support.rejection(interval, MONTHS, changes), 1, true)
    end
  end)
end)

local vectors = io.open("../shared/reference/shardingsphere-vectors.tsv")
if vectors then
  describe("ShardingSphere's vectors", function()
    local COLUMN_OF = {
      Integer = "int4", Long = "int8", BigInteger = "numeric", BigDecimal = "numeric", String = "text",
      UUID = "uuid", Timestamp = "timestamp",
    }
    -- PostgreSQL holds these numerics equal to 12.5 and 20, so they have the places of those.
    local INEXPRESSIBLE = { ["12.50"] = true, ["20.0"] = true }
    local TARGETS = {
      INLINE = "t", MOD = "t_${0..15}", HASH_MOD = "t_${0..15}",
      VOLUME_RANGE = "t_${0..15}", BOUNDARY_RANGE = "t_${0..15}", AUTO_INTERVAL = "t_${0..15}",
      INTERVAL = "t_${2016..2030}${['01', '02', '03', '04', '12']}, t_202107${['01', '02']}",
    }
    for line in vectors:lines() do
      local name, props, class, value, expected = line:match("^(.-)\t(.-)\t(.-)\t(.-)\t(.-)\t")
      if name == "EXPAND" then
        it(line, function() assert.equal(expected, table.concat(groovy.expand(value), ",")) end)
      elseif registry.find("encryptor", name) or registry.find("mask", name) then
        it(line, function()
          local plugin = registry.find("encryptor", name) or registry.find("mask", name)
          local instance = registry.instantiate(plugin, require("cjson").decode(props))
          assert.equal(expected, (instance.encrypt or instance.mask)(value))
          if instance.decrypt then assert.equal(value, instance.decrypt(expected)) end
        end)
      elseif name == "SNOWFLAKE" then
        it(line, function()
          props = require("cjson").decode(props)
          local folder, hours = process.make_folder(), tonumber(props["jvm-utc-offset"]:sub(1, 3))
          finally(function() process.remove_folder(folder) end)
          local now = tonumber(value)
          local id = snowflake.new {
            prefix = folder .. "/state", worker = 0, spread = 256, tolerance = 10,
            lease = function() return { worker = tonumber(props["worker-id"]), first = now, last = now } end,
            epoch = 1477958400000 - hours * 3600000,
            clock = { now = function() return now end, sleep = function() now = tonumber(value) end },
          }
          -- Where a millisecond's sequence starts is the generator's own choice.
          assert.equal(expected, ("%d"):format(bit.band(id(), -4096LL) + tonumber(props.sequence)))
        end)
      elseif TARGETS[name] and not INEXPRESSIBLE[value] then
        it(line, function()
          props = require("cjson").decode(props)
          props["java-type"] = class == "UUID" and class or nil
          local targets = groovy.expand(props["zero-padding"] and "t_0${0..9}" or TARGETS[name])
          local ok, target = pcall(support.new(name, props, targets).exact, value, COLUMN_OF[class])
          if expected == "ERROR" and not ok then return assert.equal("F0000", target.sqlstate) end
          local placed = expected ~= "ERROR" and expected ~= "NONE"
          assert.equal(placed and (name == "INLINE" and "" or "t_") .. expected or nil, target)
        end)
      end
    end
    vectors:close()
  end)
end
