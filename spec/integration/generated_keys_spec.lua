local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://127.0.0.1:1/a"}
  ds_1: {url: "postgresql://127.0.0.1:1/b"}
rules:
- !SHARDING
  defaultDatabaseStrategy: {standard: {shardingColumn: owner, shardingAlgorithmName: halves}}
  tables:
    item: {actualDataNodes: "ds_${0..1}.item", keyGenerateStrategy: {column: id, keyGeneratorName: ids}}
    token: {actualDataNodes: "ds_${0..1}.token", keyGenerateStrategy: {column: id, keyGeneratorName: bare}}
  shardingAlgorithms: {halves: {type: MOD, props: {sharding-count: 2}}}
  keyGenerators:
    ids: {type: SNOWFLAKE}
    bare: {type: UUID, props: {dashes: false}}
]]

describe("keys", function()
  local w

  setup(function()
    w = world.new { rules = RULES, setup = {
      "CREATE TABLE item (id bigint, owner bigint UNIQUE, n int, weight float8, amount numeric)",
      "CREATE TABLE token (id uuid, owner int UNIQUE)",
    } }
  end)
  teardown(function() w:close() end)
  before_each(function()
    assert(w.session:query("DELETE FROM item; INSERT INTO item (id, owner) VALUES (1, 1), (2, 2)"))
  end)

  describe("that are generated are listed only if stored", function()
    for _, case in ipairs {
      { 0, "INSERT INTO item (owner) VALUES (1) ON CONFLICT (owner) DO UPDATE SET n = 1" },
      { 0, "INSERT INTO item (owner) VALUES (1) ON CONFLICT DO NOTHING" },
      { 1, "INSERT INTO item (owner) VALUES (1) ON CONFLICT (owner) DO UPDATE SET id = excluded.id" },
      { 2, "INSERT INTO item AS i (owner) VALUES (1), (3), (2), (4) ON CONFLICT (owner) DO UPDATE SET n = i.n" },
      { 2, "INSERT INTO item (id, owner) VALUES (DEFAULT, 2), (DEFAULT, 3), (7, 5), (DEFAULT, 4) "
        .. "ON CONFLICT DO NOTHING RETURNING owner" },
      { 2, "INSERT INTO item (owner) SELECT generate_series(1, 4) ON CONFLICT DO NOTHING" },
      { 1, "WITH i AS (INSERT INTO item (owner) VALUES (2), (3) ON CONFLICT DO NOTHING RETURNING owner) TABLE i" },
    } do
      it(case[2], function()
        local answer, stored = assert(w.session:query(case[2])), {}
        for i, row in ipairs(assert(w.session:query("SELECT id FROM item WHERE id > 99 ORDER BY id"))) do
          stored[i] = row.id
        end
        assert.equal(case[1], #stored)
        assert.same(stored, answer.generated_keys)
        for _, row in ipairs(answer) do assert.same({ owner = row.owner }, row) end
      end)
    end

    it("when a trigger skips a row or replaces its key", function()
      assert(w.session:query([[CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.owner = 3 THEN RETURN NULL; ELSIF NEW.owner = 4 THEN NEW.id := 4; END IF; RETURN NEW; END $$]]))
      assert(w.session:query("CREATE TRIGGER meddle BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION meddle()"))
      finally(function() assert(w.session:query("DROP TRIGGER meddle ON item")) end)
      local keys = assert(w.session:query("INSERT INTO item (owner) VALUES (3), (4), (5)")).generated_keys
      assert.same({ assert(w.session:query("SELECT id FROM item WHERE owner = 5"))[1].id }, keys)
    end)

    it("also when the column prints them in another way", function()
      local sql = "INSERT INTO token (owner) VALUES (1), (1) ON CONFLICT DO NOTHING"
      local keys = assert(w.session:query(sql)).generated_keys
      assert.same({ (assert(w.session:query("TABLE token"))[1].id:gsub("-", "")) }, keys)
    end)
  end)

  describe("given as a Lua number of 2^53 or more", function()
    it("are refused where an integer is wanted", function()
      assert(w.session:query("INSERT INTO item (id, owner) VALUES (9007199254740992, 9007199254740992)"))
      for _, number in ipairs { 9007199254740993, -2 ^ 53, 2 ^ 60 } do
        for sql, parameter in pairs {
          ["DELETE FROM item WHERE owner = $1"] = number,
          ["DELETE FROM item WHERE id = $1"] = number,
          ["DELETE FROM item WHERE owner = ANY ($1)"] = { 1, number },
          ["SELECT id FROM item WHERE owner = $1"] = number,
          ["INSERT INTO item (owner) VALUES ($1)"] = number,
        } do
          for _ = 1, 2 do
            local _, message, sqlstate = w.engine:query(sql, parameter)
            assert.equal("22P02", sqlstate, sql)
            assert.matches("may have lost digits", message)
          end
        end
        assert.error_matches(function() w.session:hint { database = number } end, "may have lost digits")
      end
      assert.equal(3, #assert(w.engine:query("TABLE item")))
      assert.equal(1, assert(w.engine:query("DELETE FROM item WHERE owner = $1", 9007199254740992LL)).affected_rows)
    end)

    it("keep their value as a float or a numeric", function()
      local sql = "UPDATE item SET weight = $1, amount = $2 WHERE owner = 1 RETURNING weight, amount"
      assert.same({ weight = 2 ^ 60, amount = "1152921504606846976" }, assert(w.engine:query(sql, 2 ^ 60, 2 ^ 60))[1])
    end)
  end)
end)
