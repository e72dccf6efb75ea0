-- pg/copy.lua, on both hosts.
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

-- It also runs inside nginx, so it has no upvalues.
local function exercise(source, host_name)
  local copy, host = require "moonshard.pg.copy", require(host_name)
  local connection, seen = require("moonshard.pg.connection").open(source, host), {}
  local function note(name, fn)
    local ok, outcome = pcall(fn)
    seen[name] = ("%s %s"):format(ok and outcome or outcome.sqlstate or outcome, connection.status)
  end
  local function load(into, ...)
    local going = copy.from_stdin(connection, "COPY " .. into .. " FROM STDIN")
    for _, chunk in ipairs { ... } do going:send(chunk) end
    return going:finish()
  end
  local function unload(query)
    local coming, size = copy.to_stdout(connection, "COPY (" .. query .. ") TO STDOUT"), 0
    for chunk in coming.next, coming do size = size + (chunk:sub(-1) == "\n" and #chunk or math.huge) end
    return coming.count .. "/" .. size
  end
  local wide = ("1\t" .. ("x"):rep(10000) .. "\n"):rep(100)

  note("split rows", function() return load("t", "1\ta\n2", "\tb\n") end)
  note("bad row", function() return load("t", "x\ta\n") end)
  note("no table", function() return load "missing" end)
  note("early error", function()
    local going = copy.from_stdin(connection, "COPY t FROM STDIN")
    going:send "x\ta\n"
    for _ = 1, 1000 do going:send(wide) end
  end)
  note("many notices", function() return load("noisy", wide:rep(16)) end)
  note("abort", function()
    local going = copy.from_stdin(connection, "COPY t FROM STDIN")
    going:send "99\ta\n"
    going:abort "no more"
    return unload "SELECT n FROM t WHERE n = 99"
  end)
  note("out", function() return unload "SELECT 'abcd' FROM generate_series(1, 50000)" end)
  note("out fails", function() return unload "SELECT 1 / (9 - n) FROM generate_series(1, 9) n" end)
  local deadline = require("moonshard.pg.deadline").new(host)
  connection.channel.user_deadline = deadline
  deadline:begin_call()
  note("in too late", function()
    local going = copy.from_stdin(connection, "COPY t FROM STDIN")
    deadline:set(0)
    going:send "1\ta\n"
  end)
  deadline:end_call()
  deadline:begin_call()
  deadline:set(0.05)
  seen["out too late"] = select(2, pcall(unload, "SELECT pg_sleep(60)")).sqlstate
  connection:close()
  return seen
end

local EXPECTED = {
  ["split rows"] = "2 idle", ["bad row"] = "22P02 idle", ["no table"] = "42P01 idle", ["early error"] = "22P02 idle",
  ["many notices"] = "1600 idle", abort = "0/0 idle", out = "50000/250000 idle", ["out fails"] = "22012 idle",
  ["in too late"] = "57014 idle", ["out too late"] = "57014",
}

describe("COPY on a connection", function()
  local source
  lazy_setup(function()
    local server = postgres.shared()
    source = server:source("ds_0", server:fresh_database())
    postgres.run(source, [[DO $$ BEGIN
      CREATE TABLE t (n int, body text);
      CREATE TABLE noisy (LIKE t);
      CREATE FUNCTION say() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE NOTICE ''%'', NEW; RETURN NEW; END';
      CREATE TRIGGER say BEFORE INSERT ON noisy FOR EACH ROW EXECUTE FUNCTION say();
    END $$]])
  end)

  it("works standalone", function()
    assert.same(EXPECTED, exercise(source, "moonshard.standalone.host"))
  end)

  it("works in nginx", function()
    local server = nginx.start {
      rules = process.read_file "spec/fixtures/rules.yaml",
      files = { ["schema.sql"] = process.read_file "spec/fixtures/schema.sql" },
    }
    finally(function() server:stop() end)
    assert.same(EXPECTED, server:run(exercise, source, "moonshard.nginx.host"))
  end)
end)
