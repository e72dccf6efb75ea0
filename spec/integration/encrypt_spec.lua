local null = require "moonshard.util.null"
local registry = require "moonshard.registry"
local world = require "spec.support.world"

local KEY, OTHER_KEY = ("0f"):rep(32), ("a1"):rep(32)

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/ds_0"}
  ds_1: {url: "postgresql://127.0.0.1:1/ds_1"}
rules:
- !SHARDING
  autoTables:
    person: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: halves}}}
    handset: {shardingStrategy: {standard: {shardingColumn: phone, shardingAlgorithmName: hashed}}}
  shardingAlgorithms:
    halves: {type: MOD, props: {sharding-count: 2}}
    hashed: {type: HASH_MOD, props: {sharding-count: 2}}
- !ENCRYPT
  tables:
    person:
      columns:
        phone: {cipher: {name: phone_c, encryptorName: aes}, assistedQuery: {name: phone_a, encryptorName: md5}}
        tax: {cipher: {name: tax_c, encryptorName: gcm}, assistedQuery: {name: tax_a, encryptorName: hmac}}
        nick: {cipherColumn: nick_c, plainColumn: nick_p, encryptorName: aes, queryWithCipherColumn: false}
    handset:
      columns:
        phone: {cipherColumn: phone, encryptorName: aes}
    login:
      columns:
        mail: {cipher: {name: mail_c, encryptorName: gcm}, assistedQuery: {name: mail_a, encryptorName: hmac}}
        alias: {cipher: {name: alias_c, encryptorName: gcm}, assistedQuery: {name: alias_a, encryptorName: hmac}}
    badge:
      columns:
        code: {cipherColumn: code_c, plainColumn: code_p, encryptorName: aes, queryWithCipherColumn: false}
  encryptors:
    aes: {type: AES, props: {aes-key-value: secret}}
    md5: {type: MD5}
    gcm: {type: AES_GCM, props: {key: ]] .. KEY .. [[}}
    hmac: {type: HMAC, props: {key: ]] .. OTHER_KEY .. [[}}
]]

local SETUP = {
  "CREATE TABLE person (id int PRIMARY KEY, phone text NOT NULL, tax varchar(40), nick text, age int)",
  "CREATE TABLE handset (phone text PRIMARY KEY, model text)",
  "CREATE TABLE badge (code text PRIMARY KEY, doc jsonb, marks int[])",
  "CREATE TABLE login (mail text PRIMARY KEY, n int)",
  "ALTER TABLE login ADD alias text NOT NULL CONSTRAINT one_alias UNIQUE",
  "INSERT INTO login VALUES ('SECRET-m', 1, 'SECRET-a')",
  "CREATE INDEX by_tax ON person (tax, age)",
  "INSERT INTO person VALUES (1, 'SECRET-1', 'SECRET-x', 'al', 30), (2, 'SECRET-2', 'SECRET-x', 'bo', 40)",
  "INSERT INTO person (age, tax, phone, id) VALUES (50, NULL, 'SECRET-1', 3), (60, 'SECRET''y', 'SECRET-é', 4)",
  "INSERT INTO handset VALUES ('SECRET-1', 'a'), ('SECRET-2', 'b'), ('SECRET-9', 'c')",
}

local LIKE_POSTGRES = {
  "SELECT * FROM person",
  "TABLE handset",
  "SELECT (phone), p.tax AS t, nick, (SELECT phone FROM handset WHERE model = 'c') FROM person p ORDER BY id",
  { "SELECT id FROM person WHERE phone = $1 OR ($2) = tax OR nick = $3", { "SECRET-2", "SECRET'y", "al" } },
  "SELECT id FROM person WHERE tax IN ('SECRET-x', NULL) AND phone NOT IN ('SECRET-2'::text, 'SECRET-3')",
  { "SELECT id FROM person WHERE tax <> ALL ($1) OR phone = ANY (ARRAY['SECRET-2'])", { "{SECRET-x}" } },
  "SELECT id FROM person WHERE tax IS DISTINCT FROM 'SECRET-x' AND phone IS NOT NULL",
  "SELECT upper(nick) FROM person WHERE nick > 'b' ORDER BY nick",
  "SELECT nick::varchar(1), (nick COLLATE \"C\"), CASE WHEN age > 30 THEN 'x' ELSE nick END FROM person",
  "INSERT INTO badge (doc['a'], code, marks[2]) VALUES ('1', 'k', 5) RETURNING *",
  "INSERT INTO login VALUES ('SECRET-m', 2, 'SECRET-b') ON CONFLICT ON CONSTRAINT login_pkey DO NOTHING",
  "INSERT INTO login VALUES ('SECRET-n', 2, 'SECRET-a') ON CONFLICT ON CONSTRAINT one_alias DO NOTHING",
  "INSERT INTO login VALUES ('SECRET-n', 2, NULL)",
  "ALTER TABLE login ALTER alias DROP NOT NULL",
  "INSERT INTO login VALUES ('SECRET-o', 2, NULL)",
  "SELECT * FROM login GROUP BY mail",
  "SELECT tax FROM person UNION ALL (SELECT 'SECRET-a' UNION ALL SELECT 'SECRET-a')",
  "SELECT phone FROM person UNION ALL (SELECT 'SECRET-a' UNION SELECT 'SECRET-a')",
  "SELECT * FROM badge GROUP BY code",
  "SELECT marks, code FROM badge GROUP BY 2",
  "SELECT tax, count(*) FROM person GROUP BY tax",
  "SELECT tax AS t, count(*) FROM person GROUP BY 1 HAVING tax = 'SECRET-x'",
  "SELECT phone, count(DISTINCT tax), count(tax) FROM person GROUP BY phone HAVING phone <> 'SECRET-2'",
  "SELECT DISTINCT phone FROM person",
  "SELECT * FROM person JOIN handset USING (phone) WHERE phone = 'SECRET-1' AND nick IS NOT NULL",
  "SELECT * FROM person p LEFT JOIN handset h ON h.phone = p.phone",
  "SELECT a.id, b.id FROM person a JOIN person b ON a.tax = b.tax",
  "SELECT model FROM handset WHERE phone IN (SELECT phone FROM person WHERE age > 35)",
  "SELECT b FROM person q (a, b) WHERE b = 'SECRET-2'",
  "WITH q AS (SELECT phone FROM person UNION SELECT phone FROM handset) SELECT * FROM q WHERE phone <> 'SECRET-1'",
  "SELECT model FROM handset WHERE phone = 'SECRET-9'",
  "SELECT id FROM person WHERE 'SECRET-1' IN (SELECT phone FROM handset)",
  "SELECT id FROM person WHERE (tax, age) = ('SECRET-x', 30) OR (id, phone) IN ((3, 'SECRET-1'), (4, 'SECRET-1'))",
  "SELECT id FROM person WHERE (tax, id) IN (SELECT tax, id + 1 FROM person)",
  "SELECT id FROM person WHERE (phone, 'a') = (SELECT phone, model FROM handset WHERE model = 'a')",
  "SELECT id FROM person WHERE (id, tax) IN (VALUES (1, 'SECRET-x'), (3, 'SECRET-x'))",
  "SELECT id FROM person WHERE 'SECRET-2' IN (phone, 'SECRET-3') OR COALESCE(tax, '') = ''",
  { "SELECT id FROM person WHERE tax = $1 OR $1 IS NULL", { "SECRET-x" } },
  { "SELECT id FROM person WHERE $1::text[] IS NULL OR tax = ANY ($1)", { "{SECRET-x}" } },
  { "SELECT id FROM person WHERE tax <> ALL ($1)", { null } },
  "SELECT COALESCE(tax, 'SECRET-0'), NULLIF(phone, 'SECRET-1'), phone::text, tax::text FROM person",
  "SELECT CASE tax WHEN 'SECRET-x' THEN phone WHEN 'SECRET-y' THEN NULL ELSE 'SECRET-0' END FROM person",
  "SELECT id, count(*) OVER (PARTITION BY tax), lag(tax, 1, 'SECRET-0') OVER (ORDER BY id) FROM person",
  "SELECT phone, phone = 'SECRET-1', GROUPING(phone), count(*) FROM person GROUP BY ROLLUP (phone, age)",
  "SELECT phone, (SELECT count(*) FROM person b WHERE b.phone = a.phone) FROM person a GROUP BY phone",
  "SELECT COALESCE(tax, 'SECRET-0'), tax IS NULL, count(DISTINCT (phone, age)) FROM person GROUP BY tax",
  "SELECT phone = 'SECRET-1', count(*) FROM person GROUP BY phone = 'SECRET-1'",
  { "SELECT DISTINCT tax = $1 FROM person ORDER BY tax = $1", { "SECRET-x" } },
  "SELECT NULLIF(phone, 'SECRET-1') k FROM person GROUP BY k HAVING NULLIF(phone, 'SECRET-1') <> 'SECRET-2'",
  { "SELECT DISTINCT tax IN ($1, 'SECRET-y') FROM person ORDER BY tax IN ($1, 'SECRET-y')", { "SECRET-x" } },
  { "SELECT tax = ANY ($1), count(*) FROM person GROUP BY tax = ANY ($1)", { "{SECRET-x}" } },
  { "SELECT id FROM person WHERE $1::text IS NULL OR tax IN ('SECRET-y', $1)", { "SECRET-x" } },
  "SELECT id FROM person WHERE (tax, phone) IS NOT NULL",
  "SELECT DISTINCT ON (age) tax FROM person ORDER BY age",
  "SELECT DISTINCT ON (phone) 1 AS phone_c FROM person",
  "SELECT * FROM person a JOIN person b USING (id) WHERE a.tax = 'SECRET-x'",
  "SELECT p.*, count(h.model) FROM person p LEFT JOIN handset h USING (phone) GROUP BY p.id",
  "SELECT j.age FROM (person JOIN handset h ON h.phone = person.phone) j GROUP BY j.id",
  "SELECT public.person.tax, (handset.*) FROM public.person JOIN handset USING (phone)",
  "SELECT count(p.*) FROM person p LEFT JOIN handset h ON h.phone = p.phone WHERE h IS NULL",
  "SELECT phone FROM handset EXCEPT SELECT 'SECRET-1'",
  { "UPDATE person SET tax = COALESCE($1, tax), phone = COALESCE($2, phone) WHERE id = 3", { "SECRET-w", null } },
  "UPDATE person SET (age, tax, nick) = (61, CASE WHEN tax = 'SECRET-w' THEN 'SECRET-v' ELSE (tax) END, 'di')",
  "UPDATE person SET tax = (SELECT tax FROM person WHERE id = 4) WHERE id = 3",
  "INSERT INTO person SELECT id + 10, phone, tax AS t, nick FROM person WHERE id < 3 RETURNING *",
  "INSERT INTO person (id, phone) SELECT 20, 'SECRET-7' WHERE NOT EXISTS (SELECT FROM person WHERE phone = 'SECRET-7')",
  "INSERT INTO person (id, tax, phone) VALUES (21, (SELECT tax FROM person WHERE id = 1), 'SECRET-8'), (22, NULL, 5)",
  "INSERT INTO person (phone, id) VALUES ('SECRET-8')",
  { "INSERT INTO person (id, phone) VALUES (23, $1)", { "SECRET\255" } },
  { "UPDATE person SET tax = $1", { "SECRET\0" } },
  { "SELECT id FROM person WHERE tax = ANY ($1)", { "{SECRET\255}" } },
  "UPDATE person SET tax = DEFAULT WHERE id = 21",
  { "UPDATE person SET tax = ($1), age = 1, nick = 'cy' WHERE phone = 'SECRET-1' RETURNING *", { "SECRET-z" } },
  "INSERT INTO person VALUES (1, 'SECRET-5', DEFAULT) ON CONFLICT (id) DO UPDATE SET phone = excluded.phone",
  "INSERT INTO handset VALUES ('SECRET-1', 'd'), (12345, 'e') ON CONFLICT (phone) DO UPDATE SET model = 'f'",
  "INSERT INTO handset SELECT phone FROM person WHERE id = 4",
  "INSERT INTO person (id, phone) VALUES (9, NULL)",
  "DELETE FROM person WHERE tax = 'SECRET-x' RETURNING tax",
  "CREATE INDEX ON person (age) INCLUDE (phone) WHERE phone IS NOT NULL",
  "COMMENT ON COLUMN person.phone IS 'with its country code'",
  "ANALYZE person (age, phone)",
  "ALTER TABLE person DROP COLUMN tax, ADD COLUMN note text",
  "ALTER TABLE person ADD COLUMN tax text",
}

local REFUSED = {
  "SELECT * FROM json_populate_record(NULL::person, '{}')",
  "SELECT id FROM person ORDER BY phone",
  "SELECT * FROM person ORDER BY 2",
  "SELECT phone || 'x' FROM person",
  "SELECT id FROM person WHERE phone BETWEEN 'a' AND 'b'",
  "SELECT id FROM person WHERE phone = lower('SECRET-1')",
  "SELECT id FROM person WHERE phone = tax",
  "SELECT DISTINCT tax FROM person",
  "SELECT max(c) FROM (SELECT phone AS c FROM person) q",
  "SELECT to_json(q) FROM (SELECT phone FROM person) q",
  "SELECT p FROM person p",
  "SELECT p.ctid FROM person p JOIN handset USING (phone)",
  "SELECT ARRAY(SELECT phone FROM person)",
  "SELECT id FROM person WHERE phone IN (1, 2)",
  "DELETE FROM person WHERE phone NOT IN ('SECRET-1', 2)",
  "SELECT id FROM person WHERE (id, tax) IN (VALUES (1, NULL), (2, true))",
  "SELECT id FROM person WHERE phone = DEFAULT",
  "SELECT id FROM person WHERE phone = +5",
  "UPDATE person SET phone = +true",
  "INSERT INTO person (id, phone, tax) SELECT 8, 'SECRET-8', DEFAULT",
  "INSERT INTO person (id, phone[1]) VALUES (8, 'SECRET-8')",
  { "INSERT INTO person (id, phone) VALUES ($1::int, $1)", { "08" } },
  { "UPDATE person SET phone = $1 WHERE id = $1", { "01" } },
  "CREATE POLICY own ON handset USING (phone = 'SECRET-1')",
  "CREATE RULE log AS ON DELETE TO badge DO ALSO INSERT INTO badge VALUES ('SECRET-1')",
  "SELECT COALESCE(phone, model) FROM handset",
  "SELECT NULLIF(tax, 'SECRET-x') FROM person",
  "SELECT tax FROM person UNION SELECT NULL",
  "SELECT tax FROM person UNION ALL (SELECT 'SECRET-a' EXCEPT SELECT 'SECRET-a')",
  "SELECT tax, count(*) FROM person GROUP BY ROLLUP (tax)",
  "SELECT p.tax AS t FROM person p, generate_series(1, 2) GROUP BY t",
  "SELECT count(*) FROM (SELECT phone FROM handset UNION SELECT model FROM handset) q",
  "SELECT * FROM unnest(ARRAY['a']) UNION SELECT phone FROM handset",
  "SELECT (SELECT c FROM generate_series(1, 1)) FROM (SELECT phone AS c FROM handset) q",
  "SELECT a FROM (handset CROSS JOIN generate_series(1, 1)) j (a)",
  "SELECT model FROM handset JOIN json_to_recordset('[]') r (phone text) USING (phone)",
  "WITH RECURSIVE r AS (SELECT c FROM s), s AS (SELECT phone AS c FROM handset) SELECT * FROM r",
  "SELECT phone FROM handset UNION (SELECT 'b' UNION SELECT 'a' ORDER BY 1 LIMIT 1)",
  "SELECT phone_c FROM person",
  "UPDATE person SET phone_a = 'x'",
  "INSERT INTO person (id, phone_c) VALUES (8, 'x')",
  "ALTER TABLE person RENAME TO people",
  "CREATE TABLE people (LIKE person)",
  "SELECT phone FROM person UNION ALL SELECT model FROM handset",
  "UPDATE person SET phone = upper('SECRET-1')",
  "UPDATE handset SET model = phone",
  "INSERT INTO handset SELECT model FROM handset",
  "INSERT INTO handset (model, phone) VALUES ((SELECT phone FROM person LIMIT 1), 'SECRET-8')",
  "CREATE INDEX ON person (lower(phone))",
  "ALTER TABLE person ALTER phone SET DEFAULT 'SECRET-0'",
}

describe("encrypted columns", function()
  local w

  lazy_setup(function()
    w = world.new({ rules = RULES, setup = SETUP })
  end)

  lazy_teardown(function()
    w:close()
  end)

  for _, case in ipairs(REFUSED) do
    local sql, params = case[1] or case, case[2]
    it("refuse " .. sql, function()
      local _, message, sqlstate = w.session:raw(sql, params)
      assert.same("0A000", sqlstate, message)
    end)
  end

  it("place a row by its clear key", function()
    assert.same(1, #assert(w.engine:plan("SELECT * FROM handset WHERE phone = $1", "SECRET-1")).units)
    -- A Java hash is as odd as the sum of its characters, so only SECRET-2's is odd.
    assert.same({ { "b" } }, w:on("ds_1", "SELECT model FROM handset_1").rows)
  end)

  for _, case in ipairs(LIKE_POSTGRES) do
    local sql, params = case[1] or case, case[2]
    it("answer as PostgreSQL, and send no clear value: " .. sql, function()
      local is_planned = w:same(sql, params) and not sql:find("^[AC]")
      local plan = is_planned and assert(w.engine:plan(sql, unpack(params or {})))
      for _, unit in ipairs(plan and plan.units or {}) do
        for i = 0, #unit.params do
          assert.not_matches("SECRET", require("moonshard.util.value").text(unit.params[i]) or unit.sql)
        end
      end
      w:same("SELECT * FROM person")
      w:same("SELECT * FROM handset")
    end)
  end

  it("fail a read of ciphertext that was altered", function()
    assert(w.session:raw("UPDATE person SET tax = 'SECRET-t' WHERE id = 4"))
    w:on("ds_0", "UPDATE person_0 SET tax_c = overlay(tax_c PLACING 'AAAA' FROM 20)")
    local _, message, sqlstate = w.session:raw("SELECT tax FROM person")
    assert.same("38000", sqlstate)
    assert.matches("not ciphertext under this key", message)
  end)
end)

describe("the encryptor", function()
  local function new(name, props)
    return registry.instantiate(registry.find("encryptor", name), props)
  end

  it("SM4 gives the standard's test block, then a block of padding", function()
    local key = "0123456789abcdeffedcba9876543210"
    local block = key:gsub("..", function(pair) return string.char(tonumber(pair, 16)) end)
    local sm4 = new("SM4", { ["sm4-key"] = key, ["sm4-mode"] = "ecb" })
    assert.matches("^681edf34d206965e86b3e94f536e4246" .. ("%x"):rep(32) .. "$", sm4.encrypt(block))
    assert.same(block, sm4.decrypt(sm4.encrypt(block):upper()))
  end)

  it("SM4 in CBC mode starts from its vector", function()
    local key = "0123456789abcdeffedcba9876543210"
    local sm4 = new("SM4", { ["sm4-key"] = key, ["sm4-iv"] = key, ["sm4-mode"] = "CBC" })
    assert.matches("^681edf34d206965e86b3e94f536e4246", sm4.encrypt(("\0"):rep(16)))
  end)

  it("AES_GCM never repeats itself, and opens what an earlier release stored", function()
    local gcm = new("AES_GCM", { key = KEY })
    assert.not_same(gcm.encrypt(""), gcm.encrypt(""))
    assert.same("stored", gcm.decrypt("v1:YV/t1fSgfoTnTnz15ssHcOCFmNPgJ32EhqBYDEpgKSrBzA=="))
    assert.has_error(function() new("AES_GCM", { key = OTHER_KEY }).decrypt(gcm.encrypt("a")) end)
  end)

  it("HMAC is HMAC-SHA-256 in hex", function()
    local expected = "d42bb127b415de2216cca69b2b655a82f8c5f3d9e32baca31241caf1eb4ff398"
    assert.same(expected, new("HMAC", { key = KEY }).encrypt("a"))
  end)
end)
