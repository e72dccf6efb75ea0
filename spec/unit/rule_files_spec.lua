local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local fake_leases = require "spec.support.worker_ids"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"

local SOURCES = "dataSources: {p: {url: 'postgresql://h/p'}, a: {url: 'postgresql://h/a'}, "
  .. "b: {url: 'postgresql://h/b'}}\n"

local function problems(text)
  local ok, failure = pcall(config.parse, text)
  assert.is_false(ok)
  return failure.message
end

local function texts(findings)
  local list = {}
  for i, finding in ipairs(findings) do list[i] = finding.line .. ": " .. finding.message end
  return list
end

local function route(rules, sql)
  local units = assert(Engine.new(rules, host, {}):plan(sql)).units
  assert.same(1, #units)
  return units[1].source .. ": " .. units[1].sql
end

local function groups_of(rules)
  local list = {}
  for i, source in ipairs(rules.sources) do
    local names = { source.name, source.group and source.group.primary }
    for _, replica in ipairs(source.group and source.group.replicas or {}) do names[#names + 1] = replica.name end
    list[i] = table.concat(names, " ")
  end
  return list
end

describe("!READWRITE_SPLITTING", function()
  local function splitting(body)
    return SOURCES .. "rules:\n- !READWRITE_SPLITTING\n  " .. body
  end

  it("reads the form of each release", function()
    for _, body in ipairs {
      "dataSourceGroups: {g: {writeDataSourceName: p, readDataSourceNames: [a, b]}}",
      "dataSources: {g: {writeDataSourceName: p, readDataSourceNames: 'a, b', loadBalancerName: random}}",
      "dataSources: {g: {staticStrategy: {writeDataSourceName: p, readDataSourceNames: [a, b]}}}",
      "dataSources: {g: {type: Static, props: {write-data-source-name: p, read-data-source-names: 'a,b'}}}",
    } do
      assert.same({ "g p a b" }, groups_of(config.parse(splitting(body))), body)
    end
  end)

  it("makes several groups from an expression", function()
    local rules = config.parse [[
dataSources: {p0: &s {url: 'postgresql://h/d'}, p1: *s, r0: *s, r1: *s, other: *s}
rules:
- !READWRITE_SPLITTING
  dataSourceGroups:
    g${0..1}: {writeDataSourceName: "p${0..1}", readDataSourceNames: ["r${0..1}"]}
]]
    assert.same({ "g0 p0 r0", "g1 p1 r1", "other" }, groups_of(rules))
  end)

  it("says what is wrong with a group", function()
    local group = "dataSources: {g: {writeDataSourceName: p, readDataSourceNames: [a], loadBalancerName: w}"
    for body, expected in pairs {
      ["dataSources: {g: {readDataSourceNames: [a]}}"] = 'group "g" needs a writeDataSourceName',
      ["dataSources: {g: {writeDataSourceName: q}}"] = 'unknown data source "q"',
      ["dataSources: {b: {writeDataSourceName: p}}"] = 'group "b" has the name of another data source',
      ["dataSources: {g: {dynamicStrategy: {}}}"] = "database discovery is not supported",
      [group .. ", h: {writeDataSourceName: a}}"] = 'data source "a" is already in group "g"',
      [group .. "}\n  loadBalancers: {w: {type: WEIGHT, props: {b: 1}}}"] = 'the replica "a" has no weight',
      [group .. "}\n  loadBalancers: {v: {type: RANDOM}}"] = 'no load balancer is defined as "w"',
      [group .. "}\n- !SHARDING\n  tables: {t: {actualDataNodes: a.t}}"] = 'data source "a" is a member of "g"',
    } do
      assert.matches(expected, problems(splitting(body)), 1, true)
    end
  end)
end)

describe("a 4.x file", function()
  local FILE = [[
dataSources:
  m0: &pool !!com.zaxxer.hikari.HikariDataSource
    jdbcUrl: jdbc:postgresql://h/d
    registerMbeans: true
  s0: *pool
  ds1: *pool
shardingRule:
  tables:
    t:
      actualDataNodes: ds${0..1}.t${0..1}
      tableStrategy:
        inline: {shardingColumn: id, algorithmExpression: "t${id % 2}"}
      keyGenerator: {column: id}
  defaultDatabaseStrategy:
    inline: {shardingColumn: owner, algorithmExpression: "ds${owner % 2}"}
  defaultKeyGenerator: {type: SNOWFLAKE, props: {worker.id: 903}}
  defaultDataSourceName: ds1
  masterSlaveRules:
    ds0: {masterDataSourceName: m0, slaveDataSourceNames: [s0], loadBalanceAlgorithmType: RANDOM}
  encryptRule:
    encryptors: {aes: {type: aes, props: {aes.key.value: abc}}}
    tables: {u: {columns: {pw: {cipherColumn: c, plainColumn: p, encryptor: aes}}}}
props: {sql.show: true, query.with.cipher.column: false}
]]

  it("routes as its 5.x form would, also with a byte order mark and CRLF", function()
    for _, text in ipairs { FILE, "\239\187\191" .. FILE:gsub("\n", "\r\n") } do
      local rules = config.parse(text)
      assert.same({ "ds0 m0 s0", "ds1" }, groups_of(rules))
      assert.matches("^ds0: .*t1", route(rules, "SELECT 1 FROM t WHERE id = 3 AND owner = 2"))
      assert.same("ds1", rules.default_source)
      assert.same("RANDOM", rules.sources[1].group.balancer.plugin.name)
      assert.same(903, tonumber(fake_leases.with(rules:table(nil, "t").key.generator.next) / 4096 % 1024))
      assert.is_true(rules:encrypted_columns(nil, "u").named.pw.reads_plain)
    end
  end)

  it("takes a Lua plugin for each Java class", function()
    moonshard.register {
      kind = "algorithm", name = "SpecSecond", new = function() return { exact = function() return 1 end } end,
    }
    for _, strategy in ipairs {
      "standard: {shardingColumn: id, preciseAlgorithmClassName: x.SpecSecond, rangeAlgorithmClassName: x.Range}",
      "complex: {shardingColumns: 'id,owner', algorithmClassName: x.SpecSecond}",
    } do
      local rules = config.parse((FILE:gsub("inline: %b{}", strategy, 1)))
      assert.matches("^ds0: .*t1", route(rules, "SELECT 1 FROM t WHERE id = 2 AND owner = 2"))
    end
  end)

  it("has its problems told by its own lines", function()
    assert.matches("^rules.yaml:12: t.tableStrategy.inline.algorithmExpression is required",
      problems((FILE:gsub("algorithmExpression", "expression", 1))))
    assert.matches("^rules.yaml:16: .*worker%-id", problems((FILE:gsub("worker.id: 903", "worker.id: x"))))
    assert.matches('^rules.yaml:19: unknown data source "s9"', problems((FILE:gsub("%[s0%]", "[s9]"))))
  end)

  it("may hold only a masterSlaveRule, or one dataSource", function()
    local rules = config.parse(SOURCES
      .. "masterSlaveRule: {name: g, masterDataSourceName: p, slaveDataSourceNames: [b]}")
    assert.same({ "g p b", "a" }, groups_of(rules))
    assert.same({ "ds" }, config.parse("dataSource: {url: 'postgresql://h/d'}").source_names)
  end)
end)

describe("a Spring Boot file", function()
  local HEAD = [[
server: {port: 8080}
spring:
  application: {name: shop}
  shardingsphere:
    datasource:
      names: ds-0,ds-1
      ds-1: {type: Hikari, jdbc-url: "jdbc:postgresql://h/b", maximum-pool-size: 7}
      ds-0: {type: Hikari, jdbc-url: "jdbc:postgresql://h/a", password: "${MOONSHARD_SPEC_UNSET:fallback}"}
]]

  it("is read in the 5.x layout", function()
    local rules = config.parse(HEAD .. [[
    rules:
      sharding:
        binding-tables[0]: t_a,t_b
        default-database-strategy: {standard: {sharding-column: id, sharding-algorithm-name: by-id}}
        tables: {t_a: {actual-data-nodes: "ds-$->{0..1}.t_a"}, t_b: {actual-data-nodes: "ds-$->{0..1}.t_b"}}
        sharding-algorithms: {by-id: {type: INLINE, props: {algorithm-expression: "ds-$->{id % 2}"}}}
]])
    assert.same({ "ds-0", "ds-1" }, rules.source_names)
    assert.same({ "fallback", 7 }, { rules.sources[1].password, rules.sources[2].pool.size })
    assert.matches("^ds%-1: ", route(rules, "SELECT 1 FROM t_a WHERE id = 3"))
    assert.equal(rules:table(nil, "t_a").binding, rules:table(nil, "t_b").binding)
    assert.same({ "1: server", "3: spring.application" }, { unpack(texts(rules.ignored), 1, 2) })
  end)

  it("is read in the 4.x layout", function()
    local rules = config.parse(HEAD .. [[
    props: {sql: {show: true}}
    sharding:
      tables:
        t:
          actual-data-nodes: ds-1.t_$->{0..1}
          table-strategy: {inline: {sharding-column: id, algorithm-expression: "t_$->{id % 2}"}}
]])
    assert.matches("^ds%-1: .*t_1", route(rules, "SELECT 1 FROM t WHERE id = 3"))
    assert.same("true", rules.props["sql.show"])
  end)
end)

describe("secrets in a rules file", function()
  local function with_key(key)
    return SOURCES .. "rules:\n- !ENCRYPT\n  tables: {u: {columns: {c: {cipher: {name: c, encryptorName: e}}}}}\n"
      .. "  encryptors:\n    e:\n      type: AES\n      props:\n        aes-key-value: " .. key
  end

  local function ciphertext(key)
    return config.parse(with_key(key)):encrypted_columns(nil, "u").named.c.cipher.encryptor.encrypt("x")
  end

  it("may come from the environment", function()
    assert.same(ciphertext "abc", ciphertext "$${MOONSHARD_SPEC_UNSET::abc}")
    assert.same(ciphertext(("%q"):format(os.getenv "PATH")), ciphertext "$${PATH::abc}")
    assert.matches("type is required", problems((with_key "k"):gsub("AES", "$${MOONSHARD_SPEC_UNSET::}")))
    assert.matches("MOONSHARD_SPEC_UNSET is not set", problems(with_key "$${MOONSHARD_SPEC_UNSET}"))
  end)

  it("draw a warning where YAML 1.1 would change them", function()
    for _, key in ipairs { "0123", "1e3", "1.50", "0x1F", "1_000", "+1", "yes", "12:30" } do
      assert.matches('^9: ShardingSphere reads this unquoted "aes%-key', texts(config.parse(with_key(key)).warnings)[1])
    end
    for _, key in ipairs { "'0123'", "123456", "123456abc", "!!str 1e3", "true" } do
      assert.same({}, config.parse(with_key(key)).warnings, key)
    end
  end)

  it("appear in no problem", function()
    for _, source in ipairs {
      "{url: 'postgresql://h/d', password: ab,hunter2}",
      "{url: 'postgresql://h/d', dataSourceClassName: x, password: ab,hunter2}",
      "{url: 'postgresql://h/d', password:hunter2}",
      "{url: 'postgresql://h/d', password=hunter2}",
      "{url: 'postgresql://h/d', password: *hunter2}",
      "{url: 'postgresql://h/d', password: !hunter2 }",
      "{url: 'postgresql://h/d', password: [hunter2]}",
      "{url:postgresql://u:hunter2@h/d}",
      "{url: 'postgresql://u:hunter2@h:x/d'}",
      "{url: 'postgresql://u:a/hunter2@h/d'}",
      "{url: 'mysql://u:hunter2@h/d'}",
      "postgresql://u:hunter2@h/d",
    } do
      assert.not_matches("hunter2", problems("dataSources:\n  d: " .. source))
    end
  end)
end)

describe("invalid YAML", function()
  it("names a character that cannot be seen", function()
    assert.matches("indent with spaces", problems "dataSources:\n\td: {}")
    assert.matches("line 2 holds a no%-break space", problems "dataSources:\n  d:\194\160\n    url: x")
  end)
end)

describe("a MySQL URL", function()
  it("loads and plans, and is refused on connecting", function()
    local rules = config.parse "dataSources: {d: {url: 'jdbc:mysql://h/d?allowPublicKeyRetrieval=true'}}"
    assert.matches("is for mysql", rules.warnings[1].message)
    assert.same("d: SELECT 1", route(rules, "SELECT 1"))
    local engine = Engine.new(rules, host, {})
    assert.same({ nil, 'data source "d" is for mysql; only PostgreSQL is supported', "0A000" },
      { engine:query "SELECT 1" })
    engine:close()
  end)
end)

local SAMPLES = "../shared/reference/rule-files/"
local present = io.open(SAMPLES .. "SOURCE.txt")
if present then
  present:close()
  describe("other people's files", function()
    for name, case in pairs {
      ["01-damai"] = { "SELECT id FROM d_user WHERE id = 3", "ds_1", "d_user_1" },
      ["02-bootiful-sharding"] = { "SELECT id FROM reviews WHERE course_id = 3", "readwrite_ds", "reviews_1" },
      ["03-shardingsphere-samples"] = {
        "SELECT id FROM t_user WHERE age = 3 AND create_time = '2024-02-03 04:05:06'", "ds_1", "t_user_202402",
      },
      ["04-spring-boot-init-template"] = {
        "SELECT id FROM t_user WHERE user_password = 'x'", "ds_master", "= 'hpzHkrEqQeOoamB6dQSTDg=='",
      },
    } do
      it("plan a statement: " .. name, function()
        local units = assert(assert(moonshard.load(SAMPLES .. name .. ".yaml")):plan(case[1])).units
        assert.same({ 1, case[2] }, { #units, units[1].source })
        assert.matches(case[3], units[1].sql, 1, true)
      end)
    end
  end)
end
