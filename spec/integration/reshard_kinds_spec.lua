-- `moonshard reshard` of tables whose nodes the rules do not simply list: later tables, partitions and hinted ones.
local fixture = require "spec.support.resharding"
local map = require("moonshard.util.collections").map
local reshard = require "moonshard.admin.reshard"

local contents, direct, open, options = fixture.contents, fixture.direct, fixture.open, fixture.options
local value, verifies = fixture.value, fixture.verifies

local TABLES = "SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class "
  .. "WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND relname ~ '%s'"

-- Each of the tables has January 2024 on the sources, and later months. With several sources, `id` picks one.
local function monthly(names, sources, rest)
  local lines = { "- !SHARDING", "  shardingAlgorithms:", "    m: {type: MOD, props: {sharding-count: 2}}",
    "    months: {type: INTERVAL, props: {datetime-pattern: yyyy-MM-dd, datetime-lower: '2024-01-01', "
    .. "sharding-suffix-pattern: yyyyMM, datetime-interval-unit: Months}}", "  tables:" }
  for name in names:gmatch "%S+" do
    lines[#lines + 1] = ("    %s: {actualDataNodes: 'ds_${%s}.%s_202401', %s tableStrategy: {standard: "
      .. "{shardingColumn: day, shardingAlgorithmName: months}}}"):format(name, sources, name,
      sources == "0..1" and "databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: m}}," or "")
  end
  return table.concat(lines, "\n") .. "\n" .. (rest or "")
end

local function stopped_in_copy()
  return options { progress = function(_, done) return done == 0 or error("stopped", 0) end }
end

describe("moonshard reshard", function()
  lazy_setup(fixture.setup)
  lazy_teardown(fixture.teardown)
  before_each(fixture.before_each)
  after_each(fixture.after_each)

  it("makes the later tables that rows need, also for rows that come during the copy", function()
    local old = open("old.yaml", 1)
    assert(old:query [[
      CREATE TABLE event (id serial, day date, PRIMARY KEY (id, day));
      CREATE TABLE detail (id int, day date, FOREIGN KEY (id, day) REFERENCES event);
      INSERT INTO event (day) VALUES ('2024-01-05'), ('2024-03-05'), ('2025-02-01');
      INSERT INTO detail VALUES (2, '2024-03-05')]])
    local rules = monthly("event detail", "0..1", "  bindingTables: ['event, detail']")
    local function new() return open("new.yaml", 2, rules, "old.yaml") end
    local targets = map(reshard.dry_run(new(), options()), function(flow) return flow.to end)
    table.sort(targets)
    assert.same({ "ds_0.detail_202403", "ds_0.event_202403", "ds_1.event_202401", "ds_1.event_202502" }, targets)
    assert.has_error(function() reshard.run(new(), stopped_in_copy()) end, "stopped")
    reshard.run(new(), options { no_switch = true })
    assert(old:query "INSERT INTO event (day) VALUES ('2025-03-01')")
    -- This row comes after the comparison.
    reshard.run(new(), options { say = function(line)
      if line:find "^detail" then direct(1, "UPDATE event SET day = '2025-04-01' WHERE id = 3") end
    end })

    local final = open("final.yaml", 2, rules)
    assert.equal("(1,2024-01-05);(2,2024-03-05);(3,2025-04-01);(4,2025-03-01)", contents(final, "event"))
    assert.equal("detail_202401 detail_202403 detail_202502 detail_202503 detail_202504", direct(2, TABLES:format "^d"))
    assert.equal(5, value(final, "INSERT INTO event (day) VALUES ('2025-03-02') RETURNING id"))
    assert.equal("23503", select(3, final:query "INSERT INTO detail VALUES (7, '2025-03-02')"))
    assert.equal("23514", select(3, final:query "INSERT INTO event (day) VALUES ('2024-02-02')"))
    verifies "final.yaml"
  end)

  it("moves later tables, with one that is empty and one that is made meanwhile, and merges them again", function()
    local broadcast = "- !BROADCAST\n  tables: [kind]"
    local old = open("old.yaml", 1, monthly("event", "[0]", broadcast))
    assert(old:query [[
      CREATE TABLE kind (id int PRIMARY KEY); INSERT INTO kind VALUES (1);
      CREATE TABLE event (id serial PRIMARY KEY, day date, kind int REFERENCES kind);
      CREATE TABLE event_202402 (LIKE event_202401 INCLUDING ALL);
      CREATE TABLE event_202403 (LIKE event_202401 INCLUDING ALL);
      INSERT INTO event (day) VALUES ('2024-01-05'), ('2024-02-05'), ('2024-02-06')]])
    local rules = monthly("event", "0..1", broadcast)
    direct(2, "CREATE TABLE event_202409 ()")
    direct(1, "ALTER TABLE event_202403 ADD CONSTRAINT early CHECK (day < '2024-03-20')")
    local refusal = fixture.refusal(open("new.yaml", 2, rules, "old.yaml"))
    assert.matches("ds_1.event_202409 exists already", refusal)
    assert.matches("constraint early is only on ds_0.event_202403", refusal)
    direct(1, "ALTER TABLE event_202403 DROP CONSTRAINT early")
    direct(2, "DROP TABLE event_202409")
    local new = open("new.yaml", 2, rules, "old.yaml")
    reshard.run(new, options { say = function(line)
      if line:find "^switched" then return end
      fixture.let_notice()
      assert.matches("is being resharded", select(2, old:query "DROP TABLE event_202402"))
      assert(old:query [[CREATE TABLE IF NOT EXISTS event_202404 (LIKE event_202401 INCLUDING ALL);
        UPDATE event SET day = '2024-04-01' WHERE id = 3]])
    end })
    assert(new:query "INSERT INTO event (day) VALUES ('2024-03-01'), ('2024-03-02')")
    local rows = "(1,2024-01-05,);(2,2024-02-05,);(3,2024-04-01,);(4,2024-03-01,);(5,2024-03-02,)"
    assert.equal(rows, contents(open("two.yaml", 2, rules), "event"))
    assert.equal("3", direct(2, "SELECT id FROM event_202404"))
    verifies "two.yaml"
    reshard.drop_old(new, options())

    -- The new table's row has the key of one that is staged already, with its index.
    local back, two = open("back.yaml", 2, broadcast, "two.yaml"), open("two.yaml", 2, rules)
    reshard.run(back, options { no_switch = true })
    assert(two:query [[CREATE TABLE event_202405 (LIKE event_202404 INCLUDING ALL);
      UPDATE event SET day = '2024-05-01' WHERE id = 2]])
    reshard.run(back, options())
    assert.equal(rows:gsub("2024%-02%-05", "2024-05-01"), contents(open("final.yaml", 2, broadcast), "event"))
    assert.equal("event", direct(1, TABLES:format "^event"))
  end)

  it("waits for a later table that a transaction has made and filled, but not committed", function()
    local old = open("old.yaml", 2, monthly("event", "[0]"))
    local session, rules = old:session(), monthly("event", "[1]")
    finally(function() session:close() end)
    assert(old:query "CREATE TABLE event (day date)")
    assert(session:query [[BEGIN; CREATE TABLE event_202405 (LIKE event_202401);
      INSERT INTO event VALUES ('2024-05-05')]])
    reshard.run(open("new.yaml", 2, rules, "old.yaml"), options { say = function(line)
      if line:find "^waiting, since an open transaction" then assert(session:query "COMMIT") end
    end })
    assert.equal("(2024-05-05)", contents(open("final.yaml", 2, rules), "event"))
  end)

  describe("of a partitioned table", function()
    local ROWS = "(1,2024-01-05,1,1);(2,2024-03-05,1,2);(4,2024-02-07,2,1)"

    local function prepare()
      local old = open("old.yaml", 1)
      assert(old:query [[
        CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.edits := NEW.edits + 1; RETURN NEW; END';
        CREATE TABLE kind (id int PRIMARY KEY); INSERT INTO kind VALUES (1), (2);
        CREATE TABLE pay (id serial, day date, kind int REFERENCES kind CHECK (kind > 0), edits int DEFAULT 0,
          PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
        CREATE TABLE pay_202401 PARTITION OF pay FOR VALUES FROM ('2024-01-01') TO ('2024-02-01');
        CREATE TABLE pay_202402 PARTITION OF pay FOR VALUES FROM ('2024-02-01') TO ('2024-03-01');
        CREATE TABLE pay_rest PARTITION OF pay DEFAULT PARTITION BY LIST (id);
        CREATE TABLE pay_other PARTITION OF pay_rest DEFAULT;
        CREATE INDEX by_kind ON pay (kind);
        CREATE TRIGGER bump BEFORE INSERT ON pay FOR EACH ROW EXECUTE FUNCTION bump();
        CREATE VIEW total AS SELECT count(*) FROM pay;
        INSERT INTO pay (day, kind) VALUES ('2024-01-05', 1), ('2024-01-06', 1), ('2024-06-01', 1)]])
      return old
    end

    -- Stops once in the copy, and writes once it is complete.
    local function move(old, rules)
      local new = open("new.yaml", 2, rules, "old.yaml")
      assert.has_error(function() reshard.run(new, stopped_in_copy()) end, "stopped")
      reshard.run(new, options { no_switch = true })
      assert(old:query [[UPDATE pay SET day = '2024-03-05' WHERE id = 2; DELETE FROM pay_other WHERE id = 3;
        INSERT INTO pay (day, kind) VALUES ('2024-02-07', 2)]])
      reshard.run(new, options())
      local final = open("final.yaml", 2, rules)
      assert.same({ ROWS, "(3)" }, { contents(final, "pay"), contents(final, "total") })
      assert.same({ id = 5, edits = 1 },
        final:query "INSERT INTO pay (day) VALUES ('2024-01-09') RETURNING id, edits"[1])
      assert.equal("23503", select(3, final:query "INSERT INTO pay (day, kind) VALUES ('2024-01-10', 3)"))
      assert.equal("t", direct(2, "SELECT bool_and(convalidated) FROM pg_constraint"))
      verifies "final.yaml"
      reshard.drop_old(final, options())
      assert.same({ "0", "0" }, { fixture.leftovers(1), fixture.leftovers(2) })
      return final
    end

    it("keeps the partitions on another source", function()
      local old = prepare()
      local rules = "- !BROADCAST\n  tables: [kind]\n- !SINGLE\n  tables: [ds_1.pay, ds_1.pay_202401%s]"
      assert(old:query "CREATE UNIQUE INDEX one_a_day ON pay_202401 (day)")
      assert.matches("pay_202402: it is a partition of pay, and so must have the same rule",
        fixture.refusal(open("new.yaml", 2, rules:format "", "old.yaml")))
      local final = move(old, rules:format ", ds_1.pay_202402, ds_1.pay_rest, ds_1.pay_other")
      assert.equal("(2,2024-03-05,1,2)", contents(final, "pay_other"))
      assert.equal("23505", select(3, final:query "INSERT INTO pay (day) VALUES ('2024-01-09')"))
      assert.equal("1", direct(2, "SELECT count(*) FROM pg_constraint WHERE contype = 'f' AND conparentid = 0"))
      assert.equal("t", direct(2, "SELECT bool_and(indisvalid) FROM pg_index"))
    end)

    it("merges the partitions into shards, unless that would lose what only a partition has", function()
      local old, rules = prepare(), monthly("pay", "0..1", "- !BROADCAST\n  tables: [kind]")
      assert(old:query [[CREATE UNIQUE INDEX one_a_day ON pay_202401 (day); CREATE VIEW rest AS TABLE pay_rest;
        ALTER TABLE pay_other ADD CONSTRAINT fk FOREIGN KEY (edits) REFERENCES kind, ALTER kind SET NOT NULL]])
      local refusal = fixture.refusal(open("new.yaml", 2, rules, "old.yaml"))
      for _, reason in ipairs {
        "index one_a_day is only on this partition", "view public.rest depends", 'key "fk"', "NOT NULL on kind is only",
      } do
        assert.matches(reason, refusal, 1, true)
      end
      assert(old:query [[DROP INDEX one_a_day; DROP VIEW rest;
        ALTER TABLE pay_other DROP CONSTRAINT fk, ALTER kind DROP NOT NULL]])
      move(old, rules)
      assert.equal("pay pay_202401 pay_202402 pay_202403 pay_202406", direct(1, TABLES:format "^pay"))
    end)
  end)

  it("moves a hinted table's nodes whole, or its rows by a column, and refuses another hint strategy", function()
    local function hinted(nodes, expression)
      return ("- !SHARDING\n  tables: {t: {actualDataNodes: '%s', tableStrategy: {hint: {shardingAlgorithmName: h}}}}\n"
        .. "  shardingAlgorithms: {h: {type: HINT_INLINE, props: {algorithm-expression: '%s'}}}")
        :format(nodes, expression)
    end
    local function with_hint(key, sql)
      return ("/* SHARDINGSPHERE_HINT: SHARDING_TABLE_VALUE=%d */ %s"):format(key, sql)
    end
    local old = open("old.yaml", 2, hinted("ds_0.t_${0..1}", "t_${value % 2}"))
    assert(old:query "CREATE TABLE t (id int PRIMARY KEY)")
    assert(old:query(with_hint(0, "INSERT INTO t VALUES (1), (2)")))
    assert.matches("hints are not stored",
      fixture.refusal(open("new.yaml", 2, hinted("ds_0.t_${0..2}", "t_${value % 3}"), "old.yaml")))

    local rules = hinted("ds_1.log_0, ds_0.log_1", "log_${value % 2}")
    local new = open("new.yaml", 2, rules, "old.yaml")
    reshard.run(new, options { no_switch = true })
    assert(old:query(with_hint(1, "INSERT INTO t VALUES (3)")))
    reshard.run(new, options())
    local moved = open("moved.yaml", 2, rules)
    assert.equal("(1);(2)", value(moved, with_hint(2, fixture.CONTENTS:format "t")))
    assert.equal("(3)", value(moved, with_hint(3, fixture.CONTENTS:format "t")))

    reshard.run(open("keyed.yaml", 2, fixture.by_mod(2, "t.id"), "moved.yaml"), options())
    assert.equal("(1);(2);(3)", contents(open("final.yaml", 2, fixture.by_mod(2, "t.id")), "t"))
    verifies "final.yaml"
  end)
end)
