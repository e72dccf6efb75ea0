local deployment = require "spec.support.deployment"
local json = require "cjson"
local process = require "spec.support.process"

local ORDERS = "rules/orders/rules.yaml"

local function moonshard(words, input)
  local outcome = process.run({ "build/moonshard", unpack(words) }, input)
  assert.is_nil(outcome.stderr:find "traceback", outcome.stderr)
  return outcome
end

local function has(text, part)
  assert.matches(part, text, 1, true)
end

describe("the commands that inspect rules", function()
  local folder, files
  before_each(function() folder, files = process.make_folder(), 0 end)
  after_each(function() process.remove_folder(folder) end)

  local function rules(text)
    files = files + 1
    return process.write_file(("%s/%d.yaml"):format(folder, files),
      "dataSources: {ds_0: {url: 'postgresql://u@127.0.0.1/a'}, ds_1: {url: 'postgresql://u@127.0.0.1/b'}}\nrules:\n"
      .. text)
  end

  local function sharded(count, algorithm, more)
    return rules(([[
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_0.t_${0..%d}
      tableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: a}}
  shardingAlgorithms:
    a: %s
%s]]):format(count - 1, algorithm, more or ""))
  end

  local function counted(kind, count, more)
    return sharded(count, ("{type: %s, props: {sharding-count: %d}}"):format(kind, count), more)
  end

  it("give examples in their help", function()
    for _, name in ipairs { "check", "explain", "spread", "diff", "id" } do
      has(moonshard({ name, "--help" }).stdout, "Examples:\n   moonshard " .. name)
    end
  end)

  it("exit with 2 on wrong usage", function()
    for _, words in ipairs {
      { "id" }, { "id", "decode" }, { "spread", ORDERS, "t_order", "-n", "0" },
      { "diff", ORDERS, ORDERS, "--keys", "-" }, { "explain", ORDERS, "SELECT 1", "--var", "x" },
    } do
      assert.equal(2, moonshard(words).status)
    end
  end)

  describe("check", function()
    it("lists the tables of sound rules", function()
      local outcome = moonshard { "check", ORDERS, "--strict" }
      assert.same({ 0, "" }, { outcome.status, outcome.stderr })
      assert.matches("t_product +broadcast +2: ds_0.t_product, ds_1.t_product", outcome.stdout)
    end)

    it("gives every error with its line", function()
      local outcome = moonshard { "check", rules "- !SHARDIN {}\n- !BROADCAST {tabels: [a]}\n" }
      assert.equal(1, outcome.status)
      assert.matches("yaml:3: error: .*yaml:4: error: .*2 errors", outcome.stderr)
    end)

    it("warns of a node out of reach, and of skew", function()
      has(moonshard({ "check", sharded(3, "{type: MOD, props: {sharding-count: 2}}") }).stderr, "reaches ds_0.t_2\n")
      local path = rules [[
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t_${0..1}
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: a}}
      tableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: a}}
      keyGenerateStrategy: {column: id, keyGeneratorName: ids}
  shardingAlgorithms: {a: {type: MOD, props: {sharding-count: 2}}}
  keyGenerators: {ids: {type: SNOWFLAKE}}
]]
      local outcome = moonshard { "check", path }
      assert.matches(":5: warning: [^\n]*skew[^\n]*ds_0.t_1, ds_1.t_0\n", outcome.stderr)
      assert.same({ 0, 1 }, { outcome.status, moonshard({ "check", path, "--strict" }).status })
    end)

    it("compares the shards with the rules", function()
      local site = deployment.new()
      finally(function() site:remove() end)
      local function check() return moonshard { "check", site.path, "--connect" } end
      assert.equal("", check().stderr)
      site.server:query(site.databases[1], "ALTER TABLE t ALTER id TYPE bigint")
      site.server:query(site.databases[1], ("ALTER DATABASE %s SET TimeZone = 'Asia/Tokyo'"):format(site.databases[1]))
      local outcome = check()
      assert.equal(1, outcome.status)
      has(outcome.stderr, "ds_1.t differs from ds_0.t: column 1 is id bigint, not id integer")
      assert.not_matches("TimeZone", outcome.stderr)
      site.server:query(site.databases[0], "DROP TABLE t")
      has(check().stderr, "missing: ds_0.t")
    end)
  end)

  describe("explain", function()
    it("marks the changes and gives the reasons", function()
      local text = moonshard({ "explain", ORDERS, "-" },
        "\u{FEFF}SELECT '订' FROM t_order\r\nWHERE user_id = 7 AND order_id IN (1, 2)\r\n").stdout
      has(text, "  ds_1  SELECT '订' FROM t_order_0\n" .. (" "):rep(25) .. "^^^^^^^^^\n")
      for _, part in ipairs { "user_id = 7 -> ds_1", "order_id = 2 -> t_order_0", "in_split", "2 of 4" } do
        has(text, part)
      end
    end)

    it("follows every pass", function()
      local words = { "explain", "rules/tenants/rules.yaml", "SELECT * FROM task", "--var", "tenant=3", "--json" }
      local account = json.decode(moonshard(words).stdout)
      assert.same({ "tenant", "sharding" }, { account.passes[1].tokens[1].generator, account.passes[2].decorator })
      assert.same({ "tenant_id = 3" }, account.tables[1].conditions)
    end)

    it("shows each inserted row's way", function()
      local text = moonshard({ "explain", ORDERS, "INSERT INTO t_order (user_id) VALUES (2), ($1)", "-p", "3" }).stdout
      assert.matches("row 2: user_id = 3 %-> ds_1.*row 1: order_id = %d+ %(generated%)", text)
    end)

    it("writes arrays as arrays", function()
      has(moonshard({ "explain", ORDERS, "SELECT 1", "--json" }).stdout, '"units":[{"params":[],"source":"ds_0"')
      has(moonshard({ "explain", ORDERS, "BEGIN", "--json" }).stdout, '"units":[]')
      local words = { "explain", ORDERS, "SELECT $1, $2", "--json", "--param", "-5", "-p", "\\N" }
      assert.same({ "-5", json.null }, json.decode(moonshard(words).stdout).units[1].params)
    end)

    it("sends no control character to the terminal", function()
      assert.is_nil(moonshard({ "explain", ORDERS, "SELECT '\27[2J' FROM t_order" }).stdout:find "\27")
    end)
  end)

  describe("spread", function()
    it("charts sample and generated keys", function()
      for _, option in ipairs { "--count=8000", "--generate" } do
        local text = moonshard({ "spread", ORDERS, "t_order", option }).stdout
        assert.equal(4, select(2, text:gsub("ds_%d.t_order_%d +%d+ +2[3-6]%.%d%%  #+", "")), text)
      end
    end)

    it("takes piped keys, and fails for one with no node", function()
      local words = { "spread", ORDERS, "t_order", "--keys", "-" }
      local outcome = moonshard(words, "1,2\r\n3\t4\n-1,1\n")
      assert.equal(1, outcome.status)
      assert.matches("ds_1.t_order_0 +2 +66.7%%.*no node +1 +33.3%%", outcome.stdout)
      has(moonshard(words, "1\n").stderr, "-:1: expected user_id and order_id")
      has(moonshard(words, "x,1\n").stderr, "'x' is not certainly a value of user_id")
    end)

    it("declines a table that keys do not place", function()
      has(moonshard({ "spread", ORDERS, "t_product" }).stderr, "broadcast")
      has(moonshard({ "spread", ORDERS, "t_ordr" }).stderr, 'has no table "t_ordr"')
    end)
  end)

  describe("diff", function()
    local function share(old, new)
      local outcome = moonshard { "diff", old, new }
      assert.equal(1, outcome.status)
      return tonumber(outcome.stdout:match "t: ([%d.]+)%%"), outcome.stdout
    end

    it("moves half for MOD 4 to 8, and a fifth for JUMP_HASH 4 to 5", function()
      local half, text = share(counted("MOD", 4), counted("MOD", 8))
      assert.near(50, half, 2)
      has(text, "ds_0.t_1  ->  ds_0.t_5")
      assert.near(20, (share(counted("JUMP_HASH", 4), counted("JUMP_HASH", 5))), 2)
    end)

    it("passes rules that place alike", function()
      assert.equal(0, moonshard({ "diff", ORDERS, ORDERS }).status)
      local inline = sharded(4, '{type: INLINE, props: {algorithm-expression: "t_${id % 4}"}}')
      assert.equal(0, moonshard({ "diff", inline, counted("MOD", 4) }).status)
    end)

    it("finds the one key at a bound that moves", function()
      local function bounded(last)
        return sharded(3, ('{type: BOUNDARY_RANGE, props: {sharding-ranges: "10,%d"}}'):format(last))
      end
      local outcome = moonshard { "diff", bounded(900000000), bounded(900000001) }
      assert.equal(1, outcome.status)
      has(outcome.stdout, "id = 900000000 (ds_0.t_2 -> ds_0.t_1)")
    end)

    it("finds that a list's default has changed, without a schema", function()
      local function listed(default)
        return sharded(2, ('{type: LIST, props: {sharding-values: "eu=t_0", default-target: %s}}'):format(default))
      end
      has(moonshard({ "diff", listed "t_0", listed "t_1" }).stdout, "(ds_0.t_0 -> ds_0.t_1)")
    end)

    it("reports tables that come, go or change kind", function()
      local plain, more = counted("MOD", 4), counted("MOD", 4, "- !BROADCAST {tables: [b]}\n")
      local added, removed = moonshard { "diff", plain, more }, moonshard { "diff", more, plain }
      assert.same({ 0, 1 }, { added.status, removed.status })
      has(added.stdout, "b: added, broadcast")
      has(removed.stdout, "b: removed")
      has(moonshard({ "diff", plain, rules "- !BROADCAST {tables: [t]}\n" }).stdout, "t: was sharded, now broadcast")
    end)
  end)

  it("id decode gives the time, worker and sequence", function()
    local id = ("%d"):format(86400123LL * 4194304 + 7 * 4096 + 5)
    assert.matches("2016%-11%-02 00:00:00.123 UTC +7 +5\n", moonshard({ "id", "decode", id }).stdout)
    assert.matches("1970%-01%-02", moonshard({ "id", "decode", "--epoch", "0", "-" }, id).stdout)
    assert.equal(1, moonshard({ "id", "decode", "9223372036854775808" }).status)
  end)
end)
