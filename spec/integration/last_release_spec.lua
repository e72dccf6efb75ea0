-- spec/fixtures/release_0_1 holds dumps of two databases that release 0.1.0 wrote.
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local FIXTURE = "spec/fixtures/release_0_1/"
local FIRST_ORDER, LAST_ORDER = 1344885042324729863LL, 1344885042324729870LL

describe("databases written by release 0.1.0", function()
  local server, folder, databases, path, engine

  local function psql(database, script)
    local outcome = process.run({ server.bin .. "/psql", "-qAt", "-vON_ERROR_STOP=1", server:url(database) }, script)
    assert(outcome.status == 0, outcome.stderr)
    return (outcome.stdout:gsub("\n$", ""))
  end

  lazy_setup(function()
    server, folder, databases = postgres.shared(), process.make_folder(), {}
    local rules = process.read_file(FIXTURE .. "rules.yaml"):gsub("postgresql://127.0.0.1:1/(ds_%d)", function(name)
      databases[name] = server:fresh_database()
      psql(databases[name], process.read_file(FIXTURE .. name .. ".sql"))
      return server:url(databases[name])
    end)
    rules = rules:gsub("worker%-id: 7", ("%%0, state-directory: %q"):format(folder))
    path = process.write_file(folder .. "/rules.yaml", rules)
    engine = assert(moonshard.load(path))
  end)
  lazy_teardown(function()
    engine:close()
    process.remove_folder(folder)
  end)

  it("pass `check --connect` and `verify` as they are", function()
    for _, words in ipairs { { "check", path, "--connect" }, { "verify", path } } do
      local outcome = process.run { "build/moonshard", unpack(words) }
      assert.equal(0, outcome.status, outcome.stdout .. outcome.stderr)
    end
  end)

  it("give every row by its key", function()
    for user = 1, 8 do
      assert.same({ { user_id = user } }, { unpack(assert(engine:query(
        "SELECT user_id FROM t_order WHERE user_id = $1 AND order_id = $2", user, FIRST_ORDER + user - 1))) })
    end
    for sql, expected in pairs {
      ["SELECT item AS v FROM t_line WHERE order_id = 1344885042324729864"] = "item of 2",
      ["SELECT what AS v FROM t_event WHERE at = '2025-01-31 23:59:59+00'"] = "january",
      ["SELECT what AS v FROM t_event WHERE at = '2025-02-01 00:00:00+00'"] = "february",
      ["SELECT max(code) AS v FROM t_status"] = "paid",
      ["SELECT body AS v FROM t_note"] = "kept",
      ["SELECT card AS v FROM t_account WHERE login = 'cy'"] = "4000-3",
      ["SELECT phone AS v FROM t_account WHERE card = '4000-2'"] = "555-2",
      ["SELECT login AS v FROM t_account WHERE phone = '555-1'"] = "ann",
    } do
      assert.equal(expected, assert(engine:query(sql))[1].v, sql)
    end
  end)

  it("take new rows, whose ids follow the old ones' layout", function()
    assert(engine:query "INSERT INTO t_account VALUES ('dee', '4000-4', '555-4')")
    assert.equal(4, #assert(engine:query "SELECT card, phone FROM t_account"))
    local new = assert(engine:query "INSERT INTO t_order (user_id) VALUES (9) RETURNING order_id / 4096 % 1024 AS w")
    assert.same({ 7, 7 }, { tonumber(LAST_ORDER / 4096 % 1024), new[1].w })
  end)

  it("get ids of another worker while a process of that release may be running on this host", function()
    local old_state = process.write_file(folder .. "/moonshard-snowflake-7", "")
    local beside = assert(moonshard.load(path))
    finally(function() beside:close() end)
    psql(databases.ds_0, "DELETE FROM moonshard.worker_lease_v1")
    local new = assert(beside:query "INSERT INTO t_order (user_id) VALUES (9) RETURNING order_id / 4096 % 1024 AS w")
    os.remove(old_state)
    assert.is_true(new[1].w >= 512)
  end)

  it("have their interrupted commits recovered", function()
    -- A gid names the decider's live identity, so a dump cannot hold one. This is its format in 0.1.0.
    local identity = psql(databases.ds_0, [[SELECT (SELECT system_identifier FROM pg_control_system()) || '.' || oid
      || '.' || 'moonshard.decision_v1'::regclass::oid FROM pg_database WHERE datname = current_database()]])
    for code, id in pairs {
      decided = "01a2c526-c073-7a0c-bdd2-049cd97f1af5", undecided = "01a2c526-c073-7a0c-bdd2-000000000000",
    } do
      psql(databases.ds_1, ("BEGIN; INSERT INTO t_event_202502 VALUES ('2025-02-02 00:00+00', '%s'); "
        .. "PREPARE TRANSACTION 'moonshard:1:%s:1:%s:ds_0'"):format(code, id, identity))
    end
    local report = assert(engine:recover())
    assert.same({ 1, 1 }, { report.committed, report.rolled_back })
    assert.equal("decided", psql(databases.ds_1, "SELECT what FROM t_event_202502 WHERE what LIKE '%decided'"))
  end)
end)
