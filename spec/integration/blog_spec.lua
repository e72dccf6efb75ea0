-- A blog's schema, with the foreign keys and sequences that a new user would write.
local cqueues = require "cqueues"
local world = require "spec.support.world"

local RULES = [[
dataSources:
  ds_0: { url: "postgresql://localhost/a" }
  ds_1: { url: "postgresql://localhost/b" }
rules:
- !SHARDING
  tables:
    author:
      actualDataNodes: ds_${0..1}.author
      databaseStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } }
  childTables:
    post: { parent: author, joinKey: author_id, parentKey: id }
    remark: { parent: post, joinKey: post_id, parentKey: id }
  shardingAlgorithms:
    by_id: { type: MOD, props: { sharding-count: 2 } }
]]
local SETUP = {
  "CREATE TABLE author (id int PRIMARY KEY, email text UNIQUE, rank bigint)",
  [[CREATE TABLE post (id int PRIMARY KEY, author_id int NOT NULL REFERENCES author, slug text UNIQUE, edits int,
    score float8, day date, tags text[], mark char(3))]],
  "CREATE TABLE remark (id int PRIMARY KEY, post_id int REFERENCES post ON DELETE CASCADE, body text)",
  "CREATE FUNCTION edited() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.edits := OLD.edits + 1; RETURN NEW; END'",
  "CREATE TRIGGER edited BEFORE UPDATE ON post FOR EACH ROW EXECUTE FUNCTION edited()",
  "CREATE SEQUENCE ranks",
}
local ROWS = {
  "DELETE FROM remark", "DELETE FROM post", "DELETE FROM author", "SELECT setval('ranks', 10)",
  "INSERT INTO author VALUES (1, 'ann'), (2, 'bob'), (3, 'cy'), (4, 'di')",
  [[INSERT INTO post VALUES (1, 1, 'a', 0, 0.30000000000000004, '2024-03-04', '{"a,b",NULL,"\\"}', 'x'),
    (2, 2, 'b', 0, NULL, NULL, '{}', ''), (3, 1, 'c', 0, 'NaN', NULL, NULL, NULL)]],
  [[INSERT INTO remark VALUES (1, 1, 'é "x"'), (2, 1, NULL), (3, 2, ''), (4, 3, 'NULL')]],
}
-- The join runs on the nodes, so a row that was left behind is missing from it.
local CONTENTS = { "TABLE post", "TABLE remark",
  "SELECT r.id, p.id FROM author a JOIN post p ON p.author_id = a.id JOIN remark r ON r.post_id = p.id" }
local WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname IN ($1, $2)"

describe("a blog", function()
  local w, first, second

  local function same(...)
    for _, sql in ipairs { ... } do assert(w:same(sql)) end
  end

  local function refused(sql, words)
    local _, message, sqlstate = w.session:raw(sql)
    assert.same("0A000", sqlstate, message)
    assert.matches(words, message, 1, true)
  end

  -- Runs `later` while `earlier` is uncommitted, and commits that once it waits.
  local function racing(earlier, later)
    local controller, sources, outcome = cqueues.new(), w.engine.rules.sources, nil
    assert(first:raw "BEGIN")
    assert(first:raw(earlier))
    controller:wrap(function() outcome = { second:raw(later) } end)
    controller:wrap(function()
      while not outcome and w:on("ds_0", WAITING, { sources[1].database, sources[2].database }).rows[1][1] == "0" do
        cqueues.sleep(0.003)
      end
      assert(first:raw "COMMIT")
    end)
    assert(controller:loop())
    assert(w:reference(earlier))
    local expected, _, sqlstate = w:reference(later)
    assert.same({ expected and expected.count, sqlstate }, { outcome[1] and outcome[1].count, outcome[3] }, outcome[2])
  end

  setup(function()
    w = world.new { rules = RULES, setup = SETUP }
    first, second = w.engine:session(), w.engine:session()
  end)

  teardown(function()
    first:close()
    second:close()
    w:close()
  end)

  before_each(function()
    assert(first:raw "ROLLBACK")
    same(unpack(ROWS))
  end)

  describe("whose row gets a parent on another node, under a foreign key that is not deferred,", function()
    for _, sql in ipairs {
      "UPDATE remark SET post_id = 2 WHERE id = 1 RETURNING *",
      "UPDATE post p SET author_id = 2, slug = 'z' WHERE id = 1 RETURNING p.*",
      "UPDATE post SET author_id = 4 RETURNING id, edits",
      "UPDATE remark SET post_id = 3 - p.id FROM post p WHERE p.id = post_id AND p.id < 3",
      "MERGE INTO post USING (VALUES (3, 2)) v (id, author) ON post.id = v.id "
        .. "WHEN MATCHED THEN UPDATE SET author_id = author",
    } do
      it("moves it with its children: " .. sql, function() same(sql, unpack(CONTENTS)) end)
    end

    it("still checks the foreign key, and the unique keys", function()
      assert.same("23503", select(3, w:same "UPDATE post SET author_id = 6 WHERE id = 1"))
      assert.same("23503", select(3, w:same "UPDATE post SET author_id = 5 WHERE id = 1"))
      assert.same("23503", select(3, w:same "UPDATE remark SET post_id = 9"))
      assert.same("23505", select(3, w:same "UPDATE post SET author_id = 2, slug = 'b' WHERE id = 1"))
      assert.same("23505", select(3, w:same "UPDATE post SET author_id = 3 - author_id, slug = 'z' WHERE id < 3"))
      same(unpack(CONTENTS))
    end)

    it("loses nothing under settings that print values inexactly, and can bring the row back", function()
      for _, sql in ipairs { "BEGIN", "SET LOCAL extra_float_digits = 0", "SET LOCAL DateStyle = 'SQL, DMY'",
        "UPDATE post SET author_id = 2 WHERE id = 1", "UPDATE post SET author_id = 3 WHERE id = 1", "COMMIT" } do
        assert(first:raw(sql))
      end
      for id = 2, 3 do assert(w:reference("UPDATE post SET author_id = $1 WHERE id = 1", { id })) end
      same(unpack(CONTENTS))
    end)

    it("refuses where a trigger would notice, or the children's key changes too", function()
      same "DELETE FROM remark WHERE post_id = 3"
      refused("UPDATE post SET author_id = 2, id = 9 WHERE id = 3", "use two")
      for event, words in pairs { ["UPDATE ON post"] = "DEFERRABLE", ["DELETE ON post"] = "DELETE trigger" } do
        same("CREATE TRIGGER noticed AFTER " .. event .. " FOR EACH ROW EXECUTE FUNCTION edited()")
        refused("UPDATE post SET author_id = 2 WHERE id = 1", words)
        same "DROP TRIGGER noticed ON post"
      end
      refused("SELECT moonshard.take_row_v1(1, '(0,1)')", "take_row_v1")
      same(unpack(CONTENTS))
    end)

    for _, case in ipairs {
      { "UPDATE post SET author_id = 2 WHERE id = 1", "UPDATE remark SET body = 'late' WHERE id = 1" },
      { "UPDATE post SET author_id = 2 WHERE id = 1", "UPDATE post SET author_id = 3 WHERE id = 1" },
      { "UPDATE post SET author_id = 2 WHERE id = 1", "INSERT INTO remark VALUES (9, 1)" },
      { "INSERT INTO remark VALUES (9, 1)", "UPDATE post SET author_id = 2 WHERE id = 1" },
      { "DELETE FROM author WHERE id = 4", "UPDATE post SET author_id = 4 WHERE id = 1" },
    } do
      it(("agrees with a second session: %s, then %s"):format(unpack(case)), function()
        racing(unpack(case))
        same(unpack(CONTENTS))
      end)
    end
  end)

  it("finds a duplicate by the value that is stored, however one row spells it", function()
    same("ALTER TABLE author ADD nick varchar(3) UNIQUE, ADD UNIQUE (rank)",
      "UPDATE author SET nick = '150', rank = 2, email = '1.50' WHERE id = 1")
    for _, cells in ipairs { "'x', 7, '150  '", "'x', 7, 0150", "'x', 7, 1.5e2", "'x', 1.5, 'x'", "'x', ' 2', 'x'",
      "01.50, 7, 'x'", "E'1\\05650', 7, 'x'" } do
      assert.same("23505", select(3, w:same(("INSERT INTO author VALUES (6, %s)"):format(cells))))
    end
    same "ALTER TABLE author DROP nick, DROP CONSTRAINT author_rank_key"
  end)

  it("knows a constraint and an index by their own names, where each node has its table's name", function()
    same("ALTER TABLE remark ADD CONSTRAINT once UNIQUE (body) DEFERRABLE", "CREATE INDEX by_post ON remark (post_id)",
      "SELECT indexname FROM pg_indexes WHERE tablename = 'remark'")
    -- Release 0.1.0 added the table's name.
    for _, name in ipairs { "once", "once_remark" } do
      for _, source in ipairs(name ~= "once" and { "ds_0", "ds_1" } or {}) do
        w:on(source, "ALTER TABLE remark RENAME CONSTRAINT once TO " .. name)
      end
      for _, sql in ipairs { "BEGIN", "SET CONSTRAINTS once DEFERRED", "UPDATE remark SET body = 'NULL' WHERE id = 3",
        "UPDATE remark SET body = '' WHERE id = 4", "ROLLBACK" } do
        assert(first:raw(sql))
      end
    end
    same("ALTER TABLE remark DROP CONSTRAINT once", "DROP INDEX by_post")
  end)

  describe("that numbers rows with nextval in an UPDATE", function()
    it("draws once for each row", function()
      same("UPDATE author SET rank = nextval('ranks') WHERE id = 3 RETURNING *", "SELECT currval('ranks')",
        "UPDATE author a SET rank = nextval('ranks') * 2 FROM post WHERE author_id = a.id AND a.id = 1",
        "UPDATE author SET rank = nextval('ranks') WHERE false",
        "WITH u AS (UPDATE author SET rank = nextval('ranks') WHERE rank IS NULL RETURNING rank) TABLE u",
        "SELECT rank FROM author", "SELECT nextval('ranks')")
      assert(w:same("UPDATE author SET rank = nextval($1), email = $2 || nextval('ranks') WHERE id = $3 RETURNING *",
        { "ranks", "x", 2 }))
    end)

    it("moves a row whose key it sets", function()
      same("UPDATE author SET id = nextval('ranks') WHERE id = 4", "SELECT * FROM author WHERE id = 11")
    end)

    it("skips a row that a second session has just numbered", function()
      racing("UPDATE author SET rank = 1 WHERE id = 2", "UPDATE author SET rank = nextval('ranks') WHERE rank IS NULL")
      same "SELECT rank FROM author"
    end)

    it("refuses a call that not every row makes", function()
      refused("UPDATE author SET rank = coalesce(rank, nextval('ranks'))", "once for every row")
      refused("UPDATE author SET rank = nextval('ranks') WHERE random() < 0.5", "volatile")
      refused("DELETE FROM author WHERE id = 3 RETURNING nextval('ranks')", "nextval()")
      refused("UPDATE author SET rank = setval('ranks', 5) WHERE id = 3", "setval()")
      same "SELECT nextval('ranks')"
    end)
  end)
end)
