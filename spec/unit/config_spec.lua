local config = require "moonshard.config"
local registry = require "moonshard.registry"

local SOURCES = "dataSources: {ds_0: {url: 'postgresql://h/a'}, ds_1: {url: 'postgresql://h/b'}}\n"

local ALGORITHMS = [[
  shardingAlgorithms:
    by_source: {type: INLINE, props: {algorithm-expression: "ds_${id % 2}"}}
    by_a: {type: INLINE, props: {algorithm-expression: "a_${id % 2}"}}
    by_b: {type: inline, props: {algorithm-expression: "b_$->{a_id%2}"}}
    by_c: {type: INLINE, props: {algorithm-expression: "b_${(a_id + 1) % 2}"}}
    four: {type: MOD, props: {sharding-count: 4}}
    two: {type: MOD, props: {sharding-count: 2}}
    hash: {type: HASH_MOD, props: {sharding-count: 2}}
    echo: {type: spec_echo}
    partial: {type: spec_partial}
]]

local function echo()
  return {
    exact = function(key) return key == "raise" and error("broken", 0) or key end,
    range = function(low) return low end,
  }
end
registry.register { kind = "algorithm", name = "spec_echo", new = echo }
registry.register { kind = "algorithm", name = "spec_partial", partial = true, new = echo }

local function with_rules(text)
  return SOURCES .. "rules:\n" .. text
end

-- The body starts on line 4.
local function sharding(body)
  return with_rules("- !SHARDING\n" .. body .. "\n" .. ALGORITHMS)
end

local function standard(column, algorithm)
  return ("{standard: {shardingColumn: %s, shardingAlgorithmName: %s}}"):format(column, algorithm)
end

local function listed(name, nodes, column, algorithm)
  return ("    %s: {actualDataNodes: '%s', tableStrategy: %s}\n"):format(name, nodes, standard(column, algorithm))
end

local function texts(findings)
  local list = {}
  for i, finding in ipairs(findings) do list[i] = finding.line .. ": " .. finding.message end
  return list
end

local function problems(text)
  local ok, failure = pcall(config.parse, text, "r.yaml")
  assert.is_false(ok)
  assert.equal("F0000", failure.sqlstate, tostring(failure))
  assert.matches("^r%.yaml:%d+: ", failure.message)
  return texts(failure.problems)
end

local function assert_problem(text, part)
  local found = problems(text)
  assert.equal(1, #found, table.concat(found, "\n"))
  assert.matches(part, found[1], 1, true)
end

local function places(logical)
  local list = {}
  for i, node in ipairs(logical.nodes) do
    assert.equal(i, node.index)
    assert.equal(node, logical.node_at[node.source][node.table])
    list[i] = node.source .. "." .. node.table
  end
  return table.concat(list, " ")
end

describe("data sources", function()
  local function one(fields)
    return "dataSources:\n  ds: {" .. fields .. "}"
  end

  it("reads the proxy form", function()
    local rules = config.parse(one [[url: "jdbc:postgresql://db:6432/my+shop?currentSchema=s&prepareThreshold=0",
      username: app, password: 0123, maxPoolSize: 7, connectionTimeoutMilliseconds: 1500]])
    assert.same({
      name = "ds", host = "db", port = 6432, database = "my shop", user = "app", password = "0123",
      options = { currentSchema = "s", sslmode = "prefer" },
      pool = { size = 7, connect_timeout = 1.5, idle_timeout = 60, lifetime = 2100 },
      prepared = { threshold = 0 },
    }, rules.source_named.ds)
    assert.same({}, texts(rules.ignored))
  end)

  it("reads the JDBC form, whose pool class has keys of its own", function()
    local rules = config.parse(one "dataSourceClassName: P, jdbcUrl: 'jdbc:postgresql:shop', maxLifetime: 0, zzz: 1")
    local source = rules.sources[1]
    assert.same({ "localhost", 5432, "shop", 0 }, { source.host, source.port, source.database, source.pool.lifetime })
    assert.same({ "2: dataSources.ds.dataSourceClassName", "2: dataSources.ds.zzz" }, texts(rules.ignored))
  end)

  it("fills placeholders from the environment", function()
    local source = config.parse(one [[url: "postgresql://$${MOONSHARD_UNSET::db}/d$${MOONSHARD_UNSET::}?ssl=true",
      password: "$${PATH::x}", maxPoolSize: "$${MOONSHARD_UNSET::3}"]]).sources[1]
    assert.same({ "db", "d", os.getenv "PATH", 3, "verify-full" },
      { source.host, source.database, source.password, source.pool.size, source.options.sslmode })
  end)

  it("verifies a server in full when told to trust the system's authorities", function()
    for query, mode in pairs {
      ["sslrootcert=system"] = "verify-full", ["sslrootcert=system&sslmode=verify-ca"] = "verify-ca",
      ["sslrootcert=ca.crt"] = "prefer",
    } do
      assert.equal(mode, config.parse(one(("url: 'postgresql://h/d?%s'"):format(query))).sources[1].options.sslmode)
    end
  end)

  it("reads a libpq URL", function()
    local source = config.parse(one "url: 'postgres://a%40b:p+%2F:q@[::1]:5/d?connect_timeout=2'").sources[1]
    assert.same({ "a@b", "p+/:q", "::1", 5, "d", 2 },
      { source.user, source.password, source.host, source.port, source.database, source.pool.connect_timeout })
  end)

  it("rejects what it cannot honour, without showing a password", function()
    for fields, part in pairs {
      ["username: u"] = "needs a url",
      ["url: 'postgresql://u:secret@a,b/d?port=1,2,3'"] = "3 ports for 2 hosts",
      ["url: 'postgresql://u:secret@h:70000/d'"] = "at most 65535",
      ["url: 'postgresql://u:secret%@h/d'"] = "bad % escape",
      ["url: 'postgresql://u:1?secret@h/d'"] = "stray @",
      ["url: 'postgresql://u:1/secret@h/d'"] = "stray @",
      ["url: 'postgresql://u:a@b/secret@h/d'"] = "stray @",
      ["url: 'jdbc:postgresql:u:secret@h'"] = "stray @",
      ["url: 'postgresql://u:secret/d'"] = "has a port",
      ["url: 'postgresql://u:1?secret=b@h/d'"] = "a parameter that is not supported",
      ["url: 'postgresql://h/d?password=a&secret'"] = "a parameter that is not supported",
      ["url: 'postgresql://h/d;password=secret'"] = "wrong place",
      ["url: 'postgresql://h/d?user=u;password=secret'"] = "wrong place",
      ["url: 'postgresql://h/d', password: a,secret"] = "a comma ends the value",
      ["url: 'postgresql://h/d', password:secret"] = "followed by a colon and a space",
      ["url: 'postgresql://h/d', password: '$${MOONSHARD_UNSET}'"] = "MOONSHARD_UNSET is not set",
      ["url: 'postgresql://h/d', password: '$${A:secret}'"] = "must look like",
      ["url: 'postgresql://h/d', password: '$${A::secret'"] = "no closing brace",
      ["url: 'postgresql://h/d?sslmode=secret'"] = "must be one of",
      ["url: 'postgresql://h/d?currentSchema=s', pgbouncer: true"] = "PgBouncer does not pass on",
      ["url: 'postgresql://h/d?sslmod=require'"] = 'did you mean "sslmode"',
      ["url: 'postgresql://h/d', jdbcUrl: 'postgresql://h/e'"] = "differ",
      ["url: 'postgresql://h/d', readOnly: true"] = "not supported",
      ["url: 'postgresql://h/d', customPoolProps: {connectionInitSql: x}"] = "not supported",
      ["url: 'postgresql://h/d', dataSourceClassName: P, pasword: secret"] = 'did you mean "password"',
      ["url: 'postgresql://h/d', password: !secret "] = "put it in quotes",
      ["url: 'postgresql://h/d', password: &secret "] = "put it in quotes",
    } do
      assert_problem(one(fields), part)
      assert.not_matches("secret", problems(one(fields))[1])
    end
  end)
end)

describe("a rules file", function()
  it("reports every problem at once, in file order and without echoes", function()
    assert.same({
      '5: unknown key "actualDataNode" in !SHARDING.tables.a; did you mean "actualDataNodes"?',
      '6: no algorithm is defined as "by_bb"; did you mean "by_b"?',
      '6: unknown data source "ds_2"; did you mean "ds_0"?',
      '7: bindingTables: "bb" is not a sharded table; did you mean "b"?',
      '8: key generator "k": unknown prop "worker_id"; did you mean "worker-id"?',
    }, problems(sharding("  tables:\n    a: {actualDataNode: ds_0.a}\n" .. listed("b", "ds_2.b", "id", "by_bb")
      .. "  bindingTables: ['a, b, bb']\n  keyGenerators: {k: {type: SNOWFLAKE, props: {worker_id: 1}}}")))
  end)

  it("stops at what would change placement or safety", function()
    assert_problem(with_rules "- !SHADOW\n  tables: {}", "3: !SHADOW: a shadow database is not supported")
    assert_problem(with_rules "- !SHARDNG\n  tables: {}", 'did you mean "!SHARDING"')
    assert_problem(with_rules "- tables: {}", "starts with a tag")
    assert_problem(with_rules "- !SINGLE\n- !SINGLE", "4: a second !SINGLE rule")
    assert_problem(SOURCES .. "transaction: {defaultType: BASE}", "not supported")
    assert_problem(sharding "  defaultTableStrategy: {hint: {}}", "shardingAlgorithmName")
    assert_problem(sharding "  keyGenerators: {k: {type: SNOWFLAK}}", 'did you mean "SNOWFLAKE"')
  end)

  it("says what is wrong with its outline", function()
    assert_problem("", "dataSources is required")
    assert_problem("dataSources: {}", "dataSources is empty")
    assert_problem("- a", "the file must be a map")
    assert_problem(SOURCES .. "rules: {a: b}", "rules must be a list")
    assert_problem(sharding "  tables: {a: {actualDataNodes: ds_${0..1}.a}}", "put the value in quotes")
  end)

  it("lists what only concerns Java or the proxy", function()
    local rules = config.parse(with_rules "- !SQL_PARSER\n  a: 1\nmode: {a: 1}\nprops: {sql-show: true}\nx-a: 1")
    assert.same({ "3: !SQL_PARSER", "5: mode", "6: props.sql-show" }, texts(rules.ignored))
    assert.same({ ["sql-show"] = "true" }, rules.props)
  end)

  it("finds its schema beside itself", function()
    assert.matches("^/.*/rules/orders/schema%.sql$", config.load("rules/orders/rules.yaml").schema_file)
    assert_problem(SOURCES .. "schema: absent.sql", "2: cannot read the schema")
    for _, path in ipairs { "absent.yaml", "rules" } do
      assert.matches("cannot read the rules: " .. path, select(2, pcall(config.load, path)).message)
    end
  end)
end)

describe("sharded tables", function()
  it("take the defaults unless they have their own", function()
    local rules = config.parse(sharding [[
  defaultShardingColumn: id
  defaultDatabaseStrategy: {standard: {shardingAlgorithmName: by_source}}
  defaultTableStrategy: {standard: {shardingAlgorithmName: by_a}}
  defaultKeyGenerateStrategy: {column: id, keyGeneratorName: k}
  keyGenerators: {k: {type: UUID}}
  tables:
    a: {actualDataNodes: "ds_${0..1}.a_${0..1}"}
    b:
    c: {actualDataNodes: ds_1.c, databaseStrategy: {none: }, tableStrategy: {none: ""}}]])
    local a, b, c = unpack(rules.tables)
    assert.equal("ds_0.a_0 ds_0.a_1 ds_1.a_0 ds_1.a_1", places(a))
    assert.same({ a.nodes[2], a.nodes[4] }, a.nodes_named.a_1)
    assert.same({ a.nodes[3], a.nodes[4] }, a.nodes_on.ds_1)
    assert.same({ "ds_1", "a_0" }, { a.database.exact(3, "int4"), a.table.exact(4, "int4") })
    assert.equal("ds_0.b ds_1.b", places(b))
    assert.equal(a.database.signature, b.database.signature)
    assert.is_nil(b.table or c.table or c.database)
    assert.equal(a.key.generator, c.key.generator)
    assert.equal(36, #a.key.generator.next())
  end)

  it("are dealt to the sources in turn under autoTables", function()
    local a = config.parse(sharding(("  autoTables: {a: {actualDataSources: 'ds_1, ds_0', shardingStrategy: %s}}")
      :format(standard("id", "four")))).tables[1]
    assert.equal("ds_1.a_0 ds_0.a_1 ds_1.a_2 ds_0.a_3", places(a))
    assert.equal("a_1", a.table.exact(-7, "int8"))
    assert_problem(sharding("  autoTables: {a: {shardingStrategy: " .. standard("id", "by_a") .. "}}"), "how many")
    assert_problem(sharding "  autoTables: {a: {}}", "needs a standard shardingStrategy")
  end)

  it("load with a warning when nothing chooses a node", function()
    local rules = config.parse(sharding "  tables: {a: , b: {actualDataNodes: 'ds_0.b_0, ds_0.b_1'}}")
    assert.equal(2, #rules.warnings)
    assert.matches("takes no inserts", rules.warnings[1].message)
  end)

  it("take only GLOBAL or PER_NODE for uniqueKeys, in any case", function()
    local function rules_with(value) return sharding(("  tables: {a: {uniqueKeys: %s}}"):format(value)) end
    assert_problem(rules_with "PERNODE", "uniqueKeys must be one of GLOBAL, PER_NODE")
    assert.is_true(config.parse(rules_with "per_node", "r.yaml"):table(nil, "a").unique_per_node)
    assert.is_nil(config.parse(rules_with "GLOBAL", "r.yaml"):table(nil, "a").unique_per_node)
  end)

  it("need sound nodes", function()
    for nodes, part in pairs {
      ["ds_0.a, ds_0.A"] = "listed twice",
      ["ds_0.public.a"] = "without a schema",
      ["a"] = "source.table",
      ["ds_0." .. ("a"):rep(64)] = "63 bytes",
      ["ds_${0..}.a"] = "5: actualDataNodes: ",
    } do
      assert_problem(sharding("  tables:\n" .. listed("a", nodes, "id", "echo")), part)
    end
    assert_problem(sharding("  tables: {a: {tableStrategy: " .. standard("id", "by_a") .. "}}"), "no actualDataNodes")
    assert_problem(sharding "  tables: {a: }\n  broadcastTables: [A]", '5: table "a" already has a rule, on line 4')
  end)

  it("may have 100,000 nodes, up to a limit for the file", function()
    local function auto(count)
      return with_rules(("- !SHARDING\n  autoTables: {a: {shardingStrategy: %s}}\n"
        .. "  shardingAlgorithms: {m: {type: MOD, props: {sharding-count: %d}}}"):format(standard("id", "m"), count))
    end
    assert.equal("a_99999", config.parse(auto(100000)).tables[1].table.exact(-1, "int8"))
    assert_problem(auto(250001), "more than 250000 data nodes")
  end)
end)

describe("bound tables", function()
  local A = listed("a", "ds_${0..1}.a_${0..1}", "id", "by_a")

  local function bound(tables, groups)
    return sharding("  tables:\n" .. tables .. "  bindingTables: " .. (groups or "['a, B']"))
  end

  it("share a binding when only prefixes, columns and spacing differ", function()
    local a, b = unpack(config.parse(bound(A .. listed("b", "ds_${0..1}.b_${0..1}", "a_id", "by_b"))).tables)
    assert.equal(a.binding, b.binding)
    assert.not_equal(a.table.signature, b.table.signature)
  end)

  it("join groups that share a table", function()
    local tables = ""
    for name in ("abcd"):gmatch "." do tables = tables .. listed(name, "ds_0." .. name .. "_${0..1}", "id", "two") end
    local a, b, c, d = unpack(config.parse(bound(tables, "['a, b', 'c, b']")).tables)
    assert.is_true(a.binding == b.binding and b.binding == c.binding and d.binding == d and a.binding ~= d)
  end)

  it("must place equal keys alike", function()
    for b, part in pairs {
      [listed("b", "ds_${0..1}.b_${0..1}", "a_id", "by_c")] = "table algorithms",
      [listed("b", "ds_${0..1}.b_${1..0}", "a_id", "by_b")] = "table suffixes",
      [listed("b", "ds_${0..1}.b_${0..1}", "a_id", "hash")] = "table algorithms",
      [listed("b", "ds_${1..0}.b_${0..1}", "a_id", "by_b")] = "ds_0.a_0 would be paired with ds_1.b_0",
      [listed("b", "ds_0.b_${0..1}, ds_1.b_${1..0}", "a_id", "by_b")] = "ds_1.a_0 would be paired with ds_1.b_1",
      [listed("b", "ds_0.b_${0..1}", "a_id", "by_b")] = "4 and 2 nodes",
      ["    b: {actualDataNodes: 'ds_${0..1}.b_${0..1}'}\n"] = "only one has a table strategy",
    } do
      assert_problem(bound(A .. b), part)
    end
    local years = listed("a", "ds_0.a_2024_0${1..2}", "at", "echo") .. listed("b", "ds_0.b_2025_0${1..2}", "at", "echo")
    assert_problem(bound(years), "table suffixes")
  end)
end)

describe("a strategy", function()
  local function strategy(algorithm)
    return config.parse(sharding("  tables:\n" .. listed("a", "ds_0.a_${0..2}", "id", algorithm))).tables[1].table
  end

  local function assert_fails(part, fn, ...)
    local _, failure = pcall(fn, ...)
    assert.equal("38000", failure.sqlstate)
    assert.matches('^algorithm "echo" %(plugin "spec_echo"%) of table "a" .*' .. part, failure.message)
  end

  it("takes an index, an int64 or a name", function()
    local exact = strategy("echo").exact
    assert.same({ "a_0", "a_2", "a_1" }, { exact(0), exact(2LL), exact "a_1" })
    assert.is_nil(exact(nil))
  end)

  it("gives a range's targets once each, in order", function()
    local range = strategy("echo").range
    assert.same({ "a_0", "a_2" }, range { 2, nil, "a_0", 2LL })
    assert.same({}, range {})
    assert.is_nil(range(nil))
  end)

  it("blames a plugin that raises or names no target", function()
    local echoing = strategy "echo"
    assert_fails("failed: spec/unit/config_spec.lua:%d+: broken", echoing.exact, "raise")
    for _, result in ipairs { 3, -1, 0.5, 0 / 0, "a_3", "0", true, {} } do
      assert_fails("neither a target", echoing.exact, result)
    end
    assert_fails("neither a target", echoing.range, { 0, 3 })
    assert_fails("not a list", echoing.range, 1)
  end)

  it("lets a partial plugin name no target", function()
    local partial = strategy "partial"
    assert.is_nil(partial.exact "a_3")
    assert.same({ "a_1" }, partial.range { 1, 3 })
  end)

  it("makes no garbage for an exact key", function()
    local exact = strategy("echo").exact
    local function garbage()
      collectgarbage "stop"
      local before = collectgarbage "count"
      for i = 1, 100000 do exact(i % 3) end
      local made = collectgarbage "count" - before
      collectgarbage "restart"
      return made
    end
    garbage()
    assert.is_true(garbage() < 100)
  end)
end)

describe("looking a name up", function()
  local function where(rules, schema, name)
    local found = rules:table(schema, name)
    return (found.implicit and "implicit " or found.kind .. " ") .. places(found)
  end

  it("respects schemas", function()
    local rules = config.parse(with_rules [[
- !SINGLE
  tables: [ds_0.public.city, ds_0.old.status, ds_0.log]
  defaultDataSource: ds_1
- !BROADCAST
  tables: [status, sales.tax]
]])
    assert.equal("broadcast ds_0.status ds_1.status", where(rules, nil, "status"))
    assert.equal(rules:table(nil, "status"), rules:table("any", "status"))
    assert.equal("single ds_0.status", where(rules, "old", "status"))
    for _, schema in ipairs { "pg_catalog", "pg_temp", "information_schema" } do
      assert.equal("implicit ds_1.status", where(rules, schema, "status"))
    end
    assert.equal("broadcast ds_0.tax ds_1.tax", where(rules, "sales", "tax"))
    assert.equal("implicit ds_1.tax", where(rules, nil, "tax"))
    assert.equal("single ds_0.city", where(rules, nil, "city"))
    assert.equal("single ds_0.city", where(rules, "public", "city"))
    assert.equal("implicit ds_1.city", where(rules, "other", "city"))
    assert.equal("single ds_0.log", where(rules, "other", "log"))
    assert.same({ "city", "tax" }, { rules.tables[1].name, rules.tables[5].name })
    assert_problem(with_rules "- !SINGLE\n  tables: [ds_0.public.a]\n- !BROADCAST\n  tables: [a]", "already has a rule")
  end)

  it("follows wildcards, and warns where they name no one source", function()
    local rules = config.parse(with_rules "- !SINGLE\n  tables: [ds_1.*.*, ds_0.sales.*]")
    assert.equal("implicit ds_1.x", where(rules, nil, "x"))
    assert.equal("implicit ds_0.x", where(rules, "sales", "x"))
    assert.same({}, rules.warnings)
    for _, tables in ipairs { "'*.*.*'", "ds_1.public.*, ds_0.public.*" } do
      rules = config.parse(with_rules("- !SINGLE\n  tables: [" .. tables .. "]"))
      assert.equal("implicit ds_0.x", where(rules, nil, "x"))
      assert.matches('"ds_0" is assumed', rules.warnings[1].message)
    end
  end)

  it("folds names unless they are quoted", function()
    local rules = config.parse(sharding("  tables:\n" .. listed("T_A", "ds_0.T_A_${0..1}", "Id", "echo")
      .. listed("b", "ds_0.b_0", [['"userId"']], "echo")))
    local folded, quoted = rules:table(nil, "t_a"), rules:table(nil, "T_A")
    assert.same({ "id", "t_a_1" }, { folded.table.columns[1], folded.table.exact "T_A_1" })
    assert.same({ "Id", "T_A_1" }, { quoted.table.columns[1], quoted.table.exact(1) })
    assert.equal("sharded ds_0.t_a_0 ds_0.t_a_1", where(rules, nil, "t_a"))
    assert.equal("implicit ds_0.B", where(rules, nil, "B"))
    assert.same({ "userId" }, rules:table(nil, "b").table.columns)
  end)
end)
