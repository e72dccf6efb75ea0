local deployment = require "spec.support.deployment"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local process = require "spec.support.process"

local ROWS = 99990

describe("reloading the rules", function()
  local site, engine, session

  local function place_of(id, on)
    return assert((on or engine):query("SELECT place FROM t WHERE id = $1", id))[1].place
  end

  local function backend(on)
    return assert((on or engine):query("SELECT pg_backend_pid() AS pid FROM t WHERE id = 2"))[1].pid
  end

  local function assert_ends(pid)
    for _ = 1, 500 do
      if not site.server:query("postgres", "SELECT FROM pg_stat_activity WHERE pid = " .. pid).rows[1] then return end
      host.sleep(0.01)
    end
    error("the connection is still open")
  end

  setup(function() site = deployment.new(ROWS) end)
  teardown(function() site:remove() end)
  before_each(function()
    engine = assert(moonshard.load(site:write {}))
    session = engine:session()
  end)
  after_each(function()
    session:close()
    engine:close()
  end)

  it("applies to plans, to new sessions and to old ones, which keep their settings", function()
    assert(session:query("SET application_name = 'kept'"))
    assert.equal("ds_0", place_of(2, session))
    site:write { shift = 1, size = 3 }
    assert.is_true(engine:reload())
    assert.equal("ds_1", engine:plan("SELECT place FROM t WHERE id = $1", 2).units[1].source)
    assert.equal("ds_1", place_of(2))
    assert.equal("ds_1", place_of(2, session))
    assert.equal("kept", session:query("SHOW application_name")[1].application_name)
  end)

  it("goes on reading the file that it was last given", function()
    assert(engine:reload(site:write { name = "other.yaml", shift = 1 }))
    assert(engine:reload())
    assert.equal("ds_1", place_of(2))
  end)

  it("finds a plugin that was registered since", function()
    site:write { shift = 1, algorithm = "{type: reload_spec_shifted}" }
    assert.equal("F0000", select(3, engine:reload()))
    moonshard.register {
      kind = "algorithm", name = "reload_spec_shifted",
      new = function() return { exact = function(id) return (id + 1) % 2 end } end,
    }
    assert(engine:reload())
    assert.equal("ds_1", place_of(2))
  end)

  it("keeps the old rules and their path when the new ones are faulty", function()
    process.write_file(site.folder .. "/broken.sql", "CREATE TABEL")
    for _, path in ipairs {
      site.folder .. "/absent.yaml",
      site:write { name = "a.yaml", shift = 1, props = "max-gather-rows: many" },
      site:write { name = "b.yaml", shift = 1, head = "schema: broken.sql\n" },
    } do
      local reloaded, message, sqlstate = engine:reload(path)
      assert.same({ nil, "string", "F0000" }, { reloaded, type(message), sqlstate })
      assert.equal("ds_0", place_of(2))
    end
    assert.is_true(engine:reload())
  end)

  it("keeps the connections if the data sources are as they were, and else closes them", function()
    local pid = backend()
    assert(engine:reload(site:write { shift = 2, head = "# moved down a line\n" }))
    assert.equal(pid, backend())
    assert(engine:reload(site:write { size = 3 }))
    assert_ends(pid)
  end)

  it("lets a transaction finish on the old rules, even on a source that it had not used", function()
    assert(session:query("BEGIN; INSERT INTO t VALUES (99998, 'early')"))
    local pid = backend(session)
    assert(engine:reload(site:write { shift = 1, size = 3 }))
    assert(session:query("INSERT INTO t VALUES (99999, 'late')"))
    assert.same({ "ds_0", "ds_1" }, { place_of(2, session), place_of(2) })
    assert(session:query("COMMIT"))
    assert.same({ { "late" } }, site.server:query(site.databases[1], "SELECT place FROM t WHERE id = 99999").rows)
    assert.equal("ds_1", place_of(2, session))
    assert_ends(pid)
  end)

  it("lets a stream finish on the old rules", function()
    local count, pid = 0, nil
    for row in session:rows("SELECT pg_backend_pid() AS pid FROM t WHERE id BETWEEN 1 AND $1", ROWS) do
      count, pid = count + 1, row.pid
      if count == 1 then
        assert(engine:reload(site:write { shift = 1, size = 3 }))
        assert.equal("ds_0", place_of(2, session))
      end
    end
    assert.equal(ROWS, count)
    assert.equal("ds_1", place_of(2, session))
    assert_ends(pid)
  end)

  it("is not held back by a loop that was left", function()
    for row in session:rows("SELECT id FROM t") do
      if row.id then break end
    end
    assert(engine:reload(site:write { shift = 1, size = 3 }))
    assert.equal("ds_1", place_of(2, session))
  end)

  it("does not reopen a closed engine", function()
    engine:close()
    assert.equal("55000", select(3, engine:reload()))
  end)
end)
