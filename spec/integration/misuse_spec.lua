local world = require "spec.support.world"

describe("a mistaken call", function()
  local w, engine

  lazy_setup(function()
    w = world.new { setup = { "CREATE TABLE mark (n int)" } }
    engine = w.engine
  end)
  lazy_teardown(function() w:close() end)

  it("cannot set anything in engine:query that no statement would use", function()
    for _, sql in ipairs {
      "SET ROLE pg_monitor", "SET LOCAL ROLE pg_monitor", "SET search_path = other", "SET TIME ZONE 'Asia/Tokyo'",
      "SELECT set_config('app.user', 'ann', false)", "SELECT set_config('app.user', 'ann', true)",
      "SELECT set_config('app.user', 'ann', false), 1", "SET TRANSACTION READ ONLY", "SET CONSTRAINTS ALL DEFERRED",
      "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY", "SET work_mem = '8MB'; SET ROLE pg_monitor; -- done",
      "BEGIN; SET ROLE pg_monitor; COMMIT", "INSERT INTO mark VALUES (1); SET ROLE pg_monitor",
    } do
      assert.equal("0A000", select(3, engine:query(sql)), sql)
    end
    assert.matches("use engine:session", select(2, engine:query "SET ROLE pg_monitor"), 1, true)
    assert.same({}, engine:query "TABLE mark")
  end)

  it("may set something in engine:query for the rest of the string", function()
    assert.equal("pg_monitor", assert(engine:query "SET ROLE pg_monitor; SELECT current_user AS name")[1].name)
    assert(engine:query "BEGIN; SET LOCAL work_mem = '8MB'; SELECT 1; RESET work_mem; COMMIT")
  end)

  it("gets an error that quotes only a little of a long statement", function()
    local long = ("é"):rep(50000)
    for sql, beginning in pairs {
      ["SELECT 1 /* " .. long] = 'unterminated /* comment at or near "/* é',
      ["SELECT 'x" .. long] = "unterminated quoted string",
      ["SELECT 1 '" .. long .. "'"] = "syntax error",
      ["SELECT * FROM customer WHERE id = '" .. long .. "'"] = "invalid input syntax",
      ["INSERT INTO customer (id) VALUES ('" .. long .. "')"] = "invalid input syntax",
    } do
      local _, raised = pcall(w.session.rows, w.session, sql)
      local planned = beginning ~= "invalid input syntax" and select(2, engine:plan(sql)) or nil
      for _, message in ipairs { select(2, engine:query(sql)), raised.message, planned } do
        assert.matches(beginning, message, 1, true)
        assert.is_true(#message <= 500, beginning)
        assert.not_matches("[\128-\255]", (message:gsub("é", "")))
      end
    end
  end)
end)
