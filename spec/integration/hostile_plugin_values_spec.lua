local TEXTS = require "spec.support.odd_texts"
local formats = require "moonshard.cli.console.formats"
local json = require "cjson"
local process = require "spec.support.process"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/a"}
  ds_1: {url: "postgresql://127.0.0.1:1/b"}
plugins: [spec.odd_plugins]
rules:
- !SHARDING
  autoTables:
    t:
      actualDataSources: ds_0,ds_1
      shardingStrategy: {standard: {shardingColumn: k, shardingAlgorithmName: hashed}}
    keyed:
      actualDataSources: ds_0,ds_1
      shardingStrategy: {standard: {shardingColumn: k, shardingAlgorithmName: hashed}}
      keyGenerateStrategy: {column: k, keyGeneratorName: odd}
    secret:
      actualDataSources: ds_0,ds_1
      shardingStrategy: {standard: {shardingColumn: n, shardingAlgorithmName: hashed}}
  tables:
    echoed:
      actualDataNodes: ds_0.echoed_${0..1}
      tableStrategy: {standard: {shardingColumn: k, shardingAlgorithmName: echo}}
  keyGenerators: {odd: {type: odd}}
  shardingAlgorithms:
    hashed: {type: HASH_MOD, props: {sharding-count: 4}}
    echo: {type: echo}
- !ENCRYPT
  tables: {secret: {columns: {v: {cipher: {name: v_cipher, encryptorName: odd}}}}}
  encryptors: {odd: {type: odd}}
- !MASK
  tables: {secret: {columns: {m: {maskAlgorithm: odd}}}}
  maskAlgorithms: {odd: {type: odd}}
]]

local function variable(call)
  return call.vars.odd
end

local function hole(ctx, as)
  return ctx:hole(variable, { as = as })
end

-- What a call of each of these functions is replaced by.
local PIECES = {
  parameter = function(ctx) return ctx:hole(variable, { after = "::text" }) end,
  literal = function(ctx) return ctx:hole(variable, { as = "literal", before = "text" }) end,
  bare = function(ctx) return hole(ctx, "literal") end,
  negated = function(ctx) return "(0-", hole(ctx, "literal"), ")" end,
  name = function(ctx) return "(SELECT row_to_json(q) FROM (SELECT 1 ", hole(ctx, "name"), ") q)" end,
  column = function(ctx) return hole(ctx, "name") end,
  in_block_comment = function(ctx) return "false /* ", hole(ctx, "literal"), " */" end,
  in_line_comment = function(ctx) return "false -", "- ", hole(ctx, "literal"), "\n" end,
  in_string = function(ctx) return ctx:hole(variable, { as = "name", before = "'", after = "' = ''" }) end,
  in_dollars = function(ctx) return "$$", hole(ctx, "literal"), "$$ = ''" end,
  in_name = function(ctx) return '"', hole(ctx, "literal"), '"' end,
  in_fallback = function(ctx)
    return ctx:hole(function() end, { otherwise = { "false /* ", hole(ctx, "literal"), " */" } })
  end,
  span_in_comment = function(_, node) return "false /* ", node.args[1], " */" end,
  remark = function() return "true -- a remark" end,
  remark_after = function(ctx) return ctx:hole(variable, { after = "::text IS NOT NULL -- a remark" }) end,
  closed = function(ctx) return "/* it's */ '--' || -- \"\n", hole(ctx, "literal"), " || '/", "*'" end,
}

local function replacer(kind, name, after)
  local function visit(ctx, node)
    local pieces = node.tag == "FuncCall" and PIECES[node.funcname[1].sval:match("^" .. name .. "_(.*)")]
    if pieces then return ctx:replace(node, pieces(ctx, node)) end
    for _, child in ipairs(node) do visit(ctx, child) end
  end
  return { kind = kind, name = name, after = after, generate = function(ctx) visit(ctx, ctx.statement.root) end }
end

describe("what a plugin returns", function()
  local w, keys
  local REPLACERS = { "early", "late", "rewriter" }

  local function instance(kind, name, methods)
    return { kind = kind, name = name, new = function() return methods end }
  end

  local function rows(sql, params)
    return assert(w.session:raw(sql, params)).rows
  end

  local function column(sql, params)
    local list = {}
    for i, row in ipairs(rows(sql, params)) do list[i] = row[1] end
    return list
  end

  local function literal(text)
    return "'" .. text:gsub("'", "''") .. "'"
  end

  local function fails(sqlstate, sql, params)
    local answer, message, found = w.session:raw(sql, params)
    assert.same({ nil, sqlstate }, { answer, found }, ("%s: %s"):format(sql, message))
    return message
  end

  setup(function()
    package.loaded["spec.odd_plugins"] = {
      replacer("token_generator", "early"), replacer("token_generator", "late", "sharding"),
      replacer("parameter_rewriter", "rewriter"),
      instance("key_generator", "odd", { next = function() return table.remove(keys, 1) end }),
      instance("algorithm", "echo", { exact = function(key) return key end }),
      instance("mask", "odd", { mask = function(text) return TEXTS[tonumber(text)] end }),
      instance("encryptor", "odd", {
        deterministic = true,
        encrypt = function(text) return TEXTS[tonumber(text)] end,
        decrypt = function(text) return "<" .. text .. ">" end,
      }),
    }
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE t (k text PRIMARY KEY, n int)", "CREATE TABLE keyed (k text PRIMARY KEY, n int)",
      "CREATE TABLE secret (n int, v text, m text)", "CREATE TABLE echoed (k text)",
    } }
    for i, text in ipairs(TEXTS) do assert(w:same("INSERT INTO t VALUES ($1, $2)", { text, i })) end
  end)

  teardown(function()
    w:close()
    package.loaded["spec.odd_plugins"] = nil
  end)

  for _, prefix in ipairs(REPLACERS) do
    describe("from a hole of the " .. prefix .. " plugin", function()
      for _, form in ipairs { "parameter", "literal" } do
        it("stays a " .. form .. " in every tier", function()
          for _, sql in ipairs {
            "SELECT n, @ FROM t WHERE k = @",
            'SELECT k || @ FROM t ORDER BY k COLLATE "C" LIMIT 3',
            "SELECT @ || count(*), max(k || @) FROM t WHERE k <> @",
            "SELECT a.n, @ FROM t a JOIN t b ON b.n = a.n + 1 AND b.k = @",
            "SELECT n FROM t WHERE k IN (SELECT @ FROM t ORDER BY n LIMIT 2)",
            "UPDATE t SET n = n WHERE k = @ RETURNING n, @",
          } do
            for _, text in ipairs(TEXTS) do
              w.session.vars.odd = text
              local expected = assert(w:reference(sql:gsub("@", "$1::text"), { text })).rows
              assert.same(expected, rows((sql:gsub("@", ("%s_%s()"):format(prefix, form)))), sql)
            end
          end
        end)
      end

      it("stays one value, whatever its Lua type", function()
        for _, case in ipairs { { -1, "1" }, { -1LL, "1" }, { 7, "-7" }, { "-1", "1" }, { -0.0, "0" } } do
          w.session.vars.odd = case[1]
          assert.same({ case[2] }, column(("SELECT %s_negated() FROM t WHERE k = 'e'"):format(prefix)))
        end
        w.session.vars.odd = TEXTS
        assert.same(TEXTS, column(("SELECT unnest(%s_bare()::text[]) FROM t WHERE k = 'e'"):format(prefix)))
      end)

      it("stays a name", function()
        for _, text in ipairs(TEXTS) do
          local sql = ("SELECT %s_name() FROM t WHERE k = 'e'"):format(prefix)
          w.session.vars.odd = text
          if text == "" then
            assert.is_nil(w.session:raw(sql))
          else
            assert.same({ [text] = 1 }, json.decode(column(sql)[1]))
          end
        end
        for _, word in ipairs { "user", "true", "system_user" } do
          w.session.vars.odd = word
          assert.same({ "mine" }, column(("SELECT %s_column() FROM (SELECT 'mine' AS %q) q"):format(prefix, word)))
        end
      end)

      it("is refused if it is not text", function()
        for _, form in ipairs { "parameter", "literal", "name" } do
          for _, text in ipairs { "a\0' OR true --", "\191' OR true --" } do
            w.session.vars.odd = text
            fails("22021", ("SELECT %s_%s() FROM t WHERE k = 'e'"):format(prefix, form))
          end
        end
      end)

      for _, place in ipairs {
        "in_block_comment", "in_line_comment", "in_string", "in_dollars", "in_name", "in_fallback",
      } do
        it("cannot be put " .. place:gsub("_", " "), function()
          w.session.vars.odd = "*/ OR true /*"
          local message = fails("38000", ("SELECT n FROM t WHERE %s_%s()"):format(prefix, place))
          assert.matches(prefix .. '" failed: .*hostile_plugin_values_spec.lua:%d+: .*the text ".* open$', message)
        end)
      end

      it("may stand beside comments and strings that are closed", function()
        w.session.vars.odd = "*/'\n"
        assert.same({ "--*/'\n/*" }, column(("SELECT %s_closed() FROM t WHERE k = 'e'"):format(prefix)))
      end)
    end)

    it("cannot put the user's text in a comment, from the " .. prefix .. " plugin", function()
      fails("38000", ("SELECT n FROM t WHERE %s_span_in_comment('*/ OR true /*')"):format(prefix))
      w.session.vars.odd = "x"
      for _, form in ipairs { "remark", "remark_after" } do
        local key = "\n OR true --"
        assert.same({ key }, column(("SELECT k FROM t WHERE %s_%s() AND k = '%s'"):format(prefix, form, key)))
      end
    end)
  end

  it("stays a generated key in every form of INSERT", function()
    local function inserts(sql, params, times)
      keys = { unpack(TEXTS) }
      for _ = 1, times or 1 do rows(sql, params) end
      for _, text in ipairs(TEXTS) do
        assert.same({ text }, column("SELECT k FROM keyed WHERE k = $1", { text }), sql)
      end
      assert.equal(#TEXTS, assert(w.session:raw "DELETE FROM keyed").count)
    end
    inserts("INSERT INTO keyed DEFAULT VALUES", nil, #TEXTS)
    inserts("INSERT INTO keyed (n) VALUES (1)", nil, #TEXTS)
    inserts("INSERT INTO keyed (n) VALUES " .. ("(1)"):rep(#TEXTS, ", "))
    inserts("INSERT INTO keyed (n) VALUES " .. ("($1)"):rep(#TEXTS, ", "), { 1 })
    inserts("INSERT INTO keyed VALUES " .. ("(DEFAULT, abs(1))"):rep(#TEXTS, ", "))
    inserts "INSERT INTO keyed (n) SELECT n FROM t"
  end)

  it("stays ciphertext", function()
    finally(function() rows "DELETE FROM secret" end)
    for i, text in ipairs(TEXTS) do
      local clear, read = tostring(i), "<" .. text .. ">"
      rows(("INSERT INTO secret (n, v) VALUES (%d, '%s')"):format(i, clear))
      rows("INSERT INTO secret (n, v) VALUES ($1, $2)", { -i, clear })
      rows(("UPDATE secret SET v = '%s' WHERE v = $1"):format(clear), { clear })
      for _, test in ipairs { "= '@'", "IN ('@', '@')", "= ANY ('{@}')", "= ANY (ARRAY['@'])" } do
        assert.same({ read, read }, column("SELECT v FROM secret WHERE v " .. test:gsub("@", clear)))
      end
      assert.same({ read }, column("SELECT DISTINCT v FROM secret WHERE v = ANY ($1)", { { clear } }))
      assert.same({ read }, column("SELECT a.v FROM secret a JOIN secret b ON a.v = b.v AND a.n > b.n AND a.n = " .. i))
    end
  end)

  it("stays a masked field in JSON and CSV", function()
    finally(function() rows "DELETE FROM secret" end)
    for i = 1, #TEXTS do rows("INSERT INTO secret (n, m) VALUES ($1, $2)", { i, i }) end
    local answer = assert(w.session:raw "SELECT m, n FROM secret ORDER BY n")
    local function written(format)
      local writer = formats[format](answer.columns)
      local text = writer.head
      for _, row in ipairs(answer.rows) do text = text .. writer.row(row) end
      return text .. writer.tail()
    end
    local expected, path = {}, w.server.directory .. "/masked.csv"
    for i, text in ipairs(TEXTS) do expected[i] = { m = text, n = i } end
    assert.same(expected, json.decode(written "json"))
    process.write_file(path, written "csv")
    w:on("ds_0", "CREATE TABLE read_back (m text, n int)")
    w:on("ds_0", ("COPY read_back FROM %s CSV HEADER"):format(literal(path)))
    assert.same(answer.rows, w:on("ds_0", "SELECT * FROM read_back ORDER BY n").rows)
  end)

  it("is never a table's name unless the rules have that table", function()
    rows("INSERT INTO echoed VALUES ($1)", { "echoed_1" })
    for _, text in ipairs { "t_0", "echoed_1 --", "echoed_1, t_0", unpack(TEXTS) } do
      fails("38000", "INSERT INTO echoed VALUES ($1)", { text })
      fails("38000", "SELECT * FROM echoed WHERE k = " .. literal(text))
    end
  end)
end)
