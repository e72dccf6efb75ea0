local moonshard = require "moonshard"
local registry = require "moonshard.registry"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://u@127.0.0.1/a"}
  ds_1: {url: "postgresql://u@127.0.0.1/b"}
plugins: [%s]
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: a}}
      keyGenerateStrategy: {column: id, keyGeneratorName: k}
  keyGenerators: {k: {type: %s}}
  shardingAlgorithms:
    a:
      %s
%s]]

local MOD = "{type: MOD, props: {sharding-count: 2}}"
local POINT = "SELECT a FROM t WHERE id = 1"

describe("plugins", function()
  local folder

  setup(function()
    folder = os.tmpname()
    assert(os.remove(folder))
    os.execute("mkdir " .. folder)
  end)
  teardown(function() os.execute("rm -r " .. folder) end)

  local function write(name, text)
    local file = assert(io.open(folder .. "/" .. name, "w"))
    file:write(text)
    file:close()
    return folder .. "/" .. name
  end

  -- `source` is the text of p.lua.
  local function rules(given)
    if given.source then write("p.lua", given.source) end
    local listed = given.listed or given.source and "p.lua" or ""
    return write("rules.yaml", RULES:format(listed, given.key or "SNOWFLAKE", given.algorithm or MOD, given.more or ""))
  end

  local function engine_of(given)
    return assert(moonshard.load(rules(given)))
  end

  local function fails(sqlstate, parts, answer, message, found)
    assert.is_nil(answer)
    assert.equal(sqlstate, found, message)
    for _, part in ipairs(parts) do assert.matches(part, message, 1, true) end
  end

  local function routed(planner, sql)
    local units = assert(planner:plan(sql or POINT)).units
    assert.equal(1, #units)
    return units[1].source, units[1].sql
  end

  local function algorithm(name, body)
    return ('return { kind = "algorithm", name = "%s", new = function(props)\nreturn { exact = function(id)\n%s\n'
      .. "end } end }"):format(name, body)
  end

  local function decorator(body, fields)
    return ('return { kind = "decorator", name = "d", %s\ndecorate = function(ctx)\n%s\nend }')
      :format(fields or "", body)
  end

  local function commenter(kind, name, fields)
    return ('{ kind = "%s", name = "%s", %s %s = function(ctx) ctx:append(ctx.statement:whole(), " AND %s") end }')
      :format(kind, name, fields or "", kind == "decorator" and "decorate" or "generate", name)
  end

  describe("in a rules file", function()
    it("belong to one load", function()
      local first = engine_of { source = algorithm("mine", "return 0"), algorithm = "type: mine" }
      local second = engine_of { source = algorithm("mine", "return 1"), algorithm = "type: mine" }
      assert.same({ "ds_0", "ds_1" }, { routed(first), (routed(second)) })
      assert.is_nil(registry.find("algorithm", "mine"))
      assert(first:reload())
      assert.equal("ds_1", (routed(first)))
      write("p.lua", "return {")
      fails("F0000", { "rules.yaml:4:", "p.lua:1:" }, first:reload())
      assert.equal("ds_1", (routed(first)))
    end)

    it("take the global ones as they are at the load", function()
      moonshard.register(load(algorithm("spec_global", "return 0"))())
      local first = engine_of { algorithm = "type: spec_global" }
      moonshard.register(load(algorithm("spec_global", "return 1"))())
      assert.same({ "ds_0", "ds_1" }, { routed(first), (routed(engine_of { algorithm = "type: spec_global" })) })
    end)

    it("may be modules, and get their props", function()
      package.preload["spec.suffix"] = function()
        return {
          kind = "token_generator", name = "suffix", props = { n = { type = "integer", default = 1 } },
          new = function(props)
            return { generate = function(ctx) ctx:append(ctx.statement:whole(), " LIMIT " .. props.n + 1) end }
          end,
        }
      end
      finally(function() package.preload["spec.suffix"], package.loaded["spec.suffix"] = nil, nil end)
      assert.equal(POINT .. " LIMIT 2", select(2, routed(engine_of { listed = "spec.suffix" })))
      local entry = "{module: spec.suffix, props: {n: %s}}"
      assert.equal(POINT .. " LIMIT 6", select(2, routed(engine_of { listed = entry:format(5) })))
      fails("F0000", { "rules.yaml:4:", "an integer" }, moonshard.load(rules { listed = entry:format "x" }))
    end)

    it("stop the load when they are faulty", function()
      for part, given in pairs {
        ["cannot open"] = { listed = "absent.lua" },
        ["module 'absent.module' not found"] = { listed = "absent.module" },
        ["must return a plugin"] = { source = "return 1" },
        ["p.lua:1: early"] = { source = "error 'early'" },
        ["has no decorate function"] = { source = 'return { kind = "decorator", name = "d" }' },
        ["own rewriting"] = { source = "return " .. commenter("decorator", "sharding") },
        ['uses "absent"'] = { source = decorator("", 'uses = "absent",') },
        ["already has"] = { source = decorator "", listed = "p.lua, p.lua" },
        ["one of file, module and name"] = { listed = "{props: {}}" },
        ["no decorator or generator"] = { listed = "{name: absent}" },
        ["belong where"] = { source = algorithm("x", ""), listed = "{file: p.lua, props: {a: 1}}" },
        ["cannot be ordered"] = { source = decorator("", 'after = "sharding", before = "mask",') },
      } do
        fails("F0000", { "rules.yaml:4:", part }, moonshard.load(rules(given)))
      end
    end)
  end)

  describe("as a type", function()
    local CLASS = "{type: CLASS_BASED, props: {strategy: STANDARD, algorithmClassName: com.acme.ByParity, to: ds_1}}"

    it("stand in for a Java class", function()
      for _, name in ipairs { "com.acme.ByParity", "ByParity" } do
        assert.equal("ds_1", (routed(engine_of { source = algorithm(name, "return props.to"), algorithm = CLASS })))
      end
      fails("F0000", { "rules.yaml:15:", '"com.acme.ByParity"', '{ kind = "algorithm", name = "ByParity"' },
        moonshard.load(rules { algorithm = CLASS }))
      fails("F0000", { "algorithmClassName" }, moonshard.load(rules { algorithm = "type: CLASS_BASED" }))
    end)

    local function inline(...)
      return { algorithm = "type: LUA\n      props:\n        by: 1\n        source: |\n          "
        .. table.concat({ ... }, "\n          ") }
    end

    it("may be written in the YAML, whose lines errors then give", function()
      local engine = engine_of(inline("", "return function(id)", "  assert(id < 9, 'large')",
        "  return targets[(id + props.by) % 2 + 1] end"))
      assert.equal("ds_0", (routed(engine)))
      fails("38000", { folder .. "/rules.yaml:21: large" }, engine:plan "SELECT a FROM t WHERE id = 9")
      fails("F0000", { "rules.yaml:20: invalid Lua" }, moonshard.load(rules(inline("local a", "a = = 1"))))
      fails("F0000", { "must return a function" }, moonshard.load(rules(inline "return 1")))
      engine = engine_of { algorithm = "{type: LUA, props: {source: 'return function() return 7 end'}}" }
      fails("38000", { "returned 7", "rules.yaml:15" }, engine:plan(POINT))
    end)
  end)

  describe("in other strategies", function()
    local function engine_with(strategy, body)
      local path = rules { source = algorithm("d", body), algorithm = "type: d" }
      local file = assert(io.open(path))
      local text = file:read("*a"):gsub("standard: {shardingColumn: id,", strategy)
      file:close()
      return assert(moonshard.load(write("rules.yaml", text)))
    end

    it("get the keys of several columns", function()
      local engine = engine_with('complex: {shardingColumns: "id, a",', "return id.id - id.a")
      assert.equal("ds_1", (routed(engine, POINT .. " AND a = 0")))
      fails("38000", { "returned -1", folder .. "/p.lua:2" }, engine:plan(POINT .. " AND a = 2"))
    end)

    it("get the session's hint in its preview", function()
      local session = engine_with("hint: {", "return 1 - id"):session()
      session:hint { database = 1 }
      assert.equal("ds_0", (routed(session)))
    end)
  end)

  describe("that rewrite", function()
    it("run before sharding unless they say otherwise", function()
      local engine = engine_of { source = ("return { %s, %s, %s, %s }"):format(
        commenter("decorator", "late", 'after = "sharding",'), commenter("decorator", "b", 'after = "a",'),
        commenter("decorator", "a"), commenter("token_generator", "alone")) }
      local names = {}
      for i, each in ipairs(engine.rules.decorators) do names[i] = each.name end
      assert.equal("alone a b mask encrypt sharding late", table.concat(names, " "))
      assert.matches("AND alone .*AND a .*AND b .*AND late$", (select(2, routed(engine))))
    end)

    it("run a used generator only when asked", function()
      local user = '{ kind = "decorator", name = "d", %s decorate = function(ctx) '
        .. 'if ctx.statement.query.kind == "delete" then ctx:use "g" end end }'
      local source = "return { " .. commenter("token_generator", "g") .. ", " .. user .. " }"
      local engine = engine_of { source = source:format 'uses = "g",' }
      assert.equal(POINT, select(2, routed(engine)))
      assert.equal("DELETE FROM t WHERE id = 1 AND g", select(2, routed(engine, "DELETE FROM t WHERE id = 1")))
      fails("38000", { "`uses`" }, engine_of { source = source:format "" }:plan "DELETE FROM t WHERE true")
    end)

    it("see each unit after sharding, and the session's variables", function()
      local engine = engine_of { source = decorator([[ctx:replace(ctx.statement.references[1], ctx:hole(
        function(call, place) return place.source .. (call.vars.tail or "") end, { as = "name" }))]],
        'after = "sharding",') }
      local session = engine:session()
      session.vars.tail = " x"
      assert.equal('SELECT "ds_1 x" FROM t WHERE id = 1', select(2, routed(session)))
      assert.equal("SELECT ds_1 FROM t WHERE id = 1", select(2, routed(engine)))
    end)

    it("name both generators whose tokens overlap", function()
      local generator = '{ kind = "token_generator", name = "%s", '
        .. 'generate = function(ctx) ctx:replace(ctx.statement.references[1], "b") end }'
      local engine = engine_of { source = ("return { %s, %s }"):format(generator:format "one", generator:format "two") }
      fails("38000", { "one and two overlap" }, engine:plan(POINT))
    end)

    it("compose their restrictions", function()
      local restricting = [[{ kind = "decorator", name = "%s", decorate = function(ctx)
        for _, item in ipairs(ctx.statement.tables) do
          for _, test in ipairs { %s } do ctx:restrict(item, ctx:column(item, "id"), test) end
        end
      end }]]
      local w = world.new {
        rules = rules { source = ("return { %s, %s }"):format(restricting:format("x", '" > 1 OR false", " < 6"'),
          restricting:format("y", '" <> 3"')) },
        setup = { "CREATE TABLE t (id integer PRIMARY KEY, a integer)" },
      }
      finally(function() w:close() end)
      assert(w.session:query "INSERT INTO t SELECT g, g FROM generate_series(1, 7) g")
      assert(w:reference "INSERT INTO t VALUES (2, 2), (4, 4), (5, 5)")
      assert(w:same "SELECT * FROM t x FULL JOIN t y ON x.id = y.a + 1")
      assert(w:same "SELECT * FROM t LEFT JOIN t y ON t.id = y.a + 1 WHERE t.a = 1 OR true")
      assert(w:same "UPDATE t SET a = 0 RETURNING id")
      assert.equal(0, w.session:query("INSERT INTO t VALUES (3, 0) ON CONFLICT (id) DO UPDATE SET a = 0").affected_rows)
    end)
  end)

  it("work as the manual shows", function()
    local manual = assert(io.open "docs/plugins.md")
    local blocks = manual:read("*a"):gmatch "```lua\n(.-)```"
    manual:close()
    write("block.lua", blocks())
    write("actor.lua", blocks())
    local given = { listed = "block.lua, actor.lua", algorithm = "{type: block, props: {width: 5}}" }
    local session = engine_of(given):session()
    session.vars.actor = "import"
    assert.same({ "ds_1", "UPDATE t SET a = $1::text WHERE id = 7 /* billing */" },
      { routed(session, "UPDATE t SET a = actor() WHERE id = 7") })
  end)

  describe("that misbehave", function()
    local function hole(body, options)
      return decorator(("ctx:replace(ctx.statement.references[1], ctx:hole(function() %s end, %s))")
        :format(body, options or "nil"))
    end

    local function simple(kind, method, body)
      return ('return { kind = "%s", name = "d", new = function()\n\nreturn { %s = function() %s end } end }')
        :format(kind, method, body)
    end

    it("fail the statement with their name, file and line", function()
      local insert = "INSERT INTO t (a) VALUES (1)"
      for _, case in ipairs {
        { "3: boom", source = algorithm("d", "error 'boom'"), algorithm = "type: d" },
        { "2: bare", source = algorithm("d", "error('bare', 0)"), algorithm = "type: d" },
        { "2)", source = algorithm("d", "return 'ds_9'"), algorithm = "type: d" },
        { "2)", source = algorithm("d", "return {}"), algorithm = "type: d" },
        { "3: boom", source = decorator "error 'boom'" },
        { "2: table: ", source = decorator "error {}" },
        { "3: stack overflow", source = decorator "local function f() return 1 + f() end f()" },
        { "3: a piece is", source = decorator "ctx:append(ctx.statement:whole(), 'a', nil)" },
        { "3: expected a span", source = decorator "ctx:append({ first = 1, last = 99 }, '')" },
        { "3: expected a span", source = decorator "ctx:append(ctx.statement:whole(), {})" },
        { "3: ctx:check works only before", source = decorator("ctx:check(print)", 'after = "sharding",') },
        { "3: boom", source = decorator "ctx:check(function() error 'boom' end)" },
        { "3: boom", source = hole "error 'boom'" },
        { "3: it returned a function", source = hole "return print" },
        { "3: it returned a table", source = hole("return { a = 1 }", "{ as = 'literal' }") },
        { "3: it returned a number", source = hole("return 1", "{ as = 'name' }") },
        { "3: boom", source = simple("key_generator", "next", "error 'boom'"), key = "d", sql = insert },
        { "3: it returned nil", source = simple("key_generator", "next", ""), key = "d", sql = insert },
        {
          "3: it returned a number", source = simple("encryptor", "encrypt", "return 1"), sql = "UPDATE t SET a = 'x'",
          more = "- !ENCRYPT {encryptors: {e: {type: d}}, "
            .. "tables: {t: {columns: {a: {cipher: {name: c, encryptorName: e}}}}}}",
        },
      } do
        fails("38000", { '"d"', folder .. "/p.lua:" .. case[1] }, engine_of(case):plan(case.sql or POINT))
      end
      for _, text in ipairs { " AND AND", "; SELECT 1" } do
        local engine = engine_of { source = decorator(("ctx:append(ctx.statement:whole(), %q)"):format(text)) }
        fails("38000", { 'the SQL that "d" wrote is invalid' }, engine:plan(POINT))
      end
    end)

    it("leave the session usable", function()
      local w = world.new {
        rules = rules {
          source = simple("mask", "mask", "return nil"),
          more = "- !MASK {maskAlgorithms: {m: {type: d}}, tables: {t: {columns: {a: {maskAlgorithm: m}}}}}",
        },
        setup = { "CREATE TABLE t (id integer, a text)", "INSERT INTO t VALUES (1, 'x'), (2, 'y')" },
      }
      finally(function() w:close() end)
      fails("38000", { 'mask "d"', "p.lua:3: it returned nil" }, w.session:query "SELECT a FROM t")
      assert(w:same "SELECT id FROM t")
    end)

    it("cannot choose a replica that is not available", function()
      local choice
      local balancer = registry.instantiate({ kind = "load_balancer", name = "d", new = function()
        return { choose = function() return choice end }
      end }, nil, { "a", "b" })
      assert.is_nil(balancer.choose { "a" })
      choice = "b"
      assert.equal("b", balancer.choose { "a", "b" })
      assert.equal("38000", select(2, pcall(balancer.choose, { "a" })).sqlstate)
    end)

    it("differ from those that refuse", function()
      local refuse = 'require("moonshard.plugin").refuse "100% no"'
      for _, given in ipairs {
        { source = algorithm("d", refuse), algorithm = "type: d" },
        { source = decorator(refuse) }, { source = hole(refuse) },
      } do
        assert.same({ nil, "100% no", "0A000" }, { engine_of(given):plan(POINT) })
      end
    end)
  end)
end)
