-- `moonshard serve` up to the first query, and around it: log-in, limits, cancel, workers and signals.
local eventually = require("spec.support.nginx").eventually
local int32 = require "moonshard.server.int32"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local raw_client = require "spec.support.raw_client"
local serve = require "spec.support.serve"

local USERS = [[
databaseName: tracker
authority:
  users:
  - {user: admin, password: secret}
  - {user: tenant_7, password: secret}
  - {user: acme@127.0.0.%%, password: "%s", vars: {tenant: 8}}
  - {user: remote@10.1.2.3, password: secret}
  - local@localhost:secret
]]
local VERSION_3, CANCEL, GSS = 0x30000, 80877102, 80877104
local connect, message = raw_client.connect, raw_client.message

local function log_in(port)
  local client = connect(port):start "admin"
  assert.equal("ok", client:prove())
  return client
end

describe("moonshard serve", function()
  local folder, database, rules, rules_text, server, others

  local function psql(settings, ...)
    local words = { database.bin .. "/psql", "-XAtq", ("host=127.0.0.1 port=%d user=admin password=secret "
      .. "dbname=tracker %s"):format(server.port, settings) }
    for _, sql in ipairs { ... } do table.move({ "-c", sql }, 1, 2, #words + 1, words) end
    local outcome = process.run(words)
    return (outcome.stdout .. outcome.stderr):match "^(.-)\n*$"
  end

  local function await_backends(condition, count)
    eventually(condition, function()
      return database:query("postgres", "SELECT count(*) FROM pg_stat_activity WHERE datname LIKE 'spec%' AND "
        .. condition).rows[1][1] == tostring(count)
    end)
  end

  local function start_another(...)
    others[#others + 1] = serve.start(rules, ...)
    return others[#others]
  end

  setup(function()
    folder, database, others = process.make_folder(), postgres.shared(), {}
    local verifier = database:query("postgres", "CREATE ROLE serve_acme PASSWORD 'pässword'")
      and database:query("postgres", "SELECT rolpassword FROM pg_authid WHERE rolname = 'serve_acme'").rows[1][1]
    process.write_file(folder .. "/tenant.lua", process.read_file "rules/tenants/tenant.lua")
    rules_text = process.read_file("rules/tenants/rules.yaml"):gsub("schema: schema.sql", "")
      :gsub("url: %S+", function()
        return ('url: "postgresql://%s:%s@%s:%d/%s"'):format(database.user, database.password, database.host,
          database.port, database:fresh_database())
      end) .. USERS:format(verifier)
    rules = process.write_file(folder .. "/rules.yaml", rules_text)
    server = serve.start(rules, "--listen", folder .. ":5432", "--workers", 2, "--metrics", 0, "--max-message-size", 1)
    assert.equal("", psql("", "CREATE TABLE project (tenant_id int, id int, name text)"))
  end)

  teardown(function()
    for _, each in ipairs { server, unpack(others) } do each:stop() end
    database:query("postgres", "DROP ROLE serve_acme")
    process.remove_folder(folder)
  end)

  it("does not start without a user who has a password, or on a port that is taken", function()
    local path = process.write_file(folder .. "/open.yaml",
      "dataSources: {ds: {url: 'postgresql://127.0.0.1/ds'}}\nauthority: {users: [{user: app}]}")
    local outcome = process.run { "build/moonshard", "serve", path, "--listen", "0" }
    assert.equal(1, outcome.status)
    assert.matches("open.yaml:2: .*it has no password.*name no user who can log in", outcome.stderr)
    outcome = process.run { "build/moonshard", "serve", rules, "--listen", server.port }
    assert.matches("cannot listen on %d+: Address already in use", outcome.stderr)
  end)

  it("admits a user only with the password, from its host, to the rules' database", function()
    assert.equal("1", psql("user=local host=" .. folder .. " port=5432", "SELECT 1"))
    for _, settings in ipairs { "password=wrong", "user=nobody", "user=remote", "user=acme" } do
      assert.matches('FATAL:  password authentication failed for user "%a+"$', psql(settings, "SELECT 1"))
    end
    assert.matches('FATAL:  database "other" does not exist', psql("dbname=other", "SELECT 1"))
    assert.equal("08P01", connect(server.port):start("admin"):send(message("Q", "SELECT 1\0")):outcome())
  end)

  it("challenges an unknown user as it does a known one", function()
    local function salt(user) return connect(server.port):start(user):challenge():match ",s=(.*),i=4096$" end
    assert.equal(salt "nobody", salt "nobody")
    assert.not_equal(salt "nobody", salt "nobody2")
    assert.equal(#salt "acme", #salt "nobody")
  end)

  it("confines a login to its tenant, whatever it sets", function()
    assert.equal("", psql("user=tenant_7", "INSERT INTO project VALUES (7, 1, 'seven')"))
    assert.equal("eight", psql("user=acme password=pässword", "INSERT INTO project VALUES (8, 1, 'eight')",
      "SELECT name FROM project"))
    assert.equal("seven", psql("user=tenant_7 options='-c app.tenant=8'", "SET app.tenant = 9",
      "SELECT name FROM project"))
    assert.matches("only its own rows", psql("user=tenant_7", "TRUNCATE project"))
  end)

  it("lets a tenant read definitions from the catalog, and nothing about the rows of others", function()
    assert.matches("^public|project|table|", psql("user=tenant_7", "\\dt"))
    assert.matches("^tenant_id|integer|", psql("user=tenant_7", "\\d project"))
    assert.equal("3", psql("user=tenant_7",
      "SELECT count(*) FROM information_schema.columns WHERE table_name = 'project'"))
    for _, sql in ipairs { "TABLE pg_stats", "TABLE pg_catalog.pg_stat_activity", "DELETE FROM pg_description" } do
      assert.matches("only read definitions", psql("user=tenant_7", sql))
    end
  end)

  it("applies start-up settings, and refuses bad ones", function()
    assert.equal("Asia/Tokyo\na, b\n5MB", psql([[options='-c TimeZone=Asia/Tokyo -csearch_path=a,\\ b --work-mem=5MB']],
      "SHOW TimeZone", "SHOW search_path", "SHOW work_mem"))
    assert.equal("22023", connect(server.port):start("admin", nil, "TimeZone\0Nowhere'\0"):prove())
    assert.equal("0A000", connect(server.port):start("admin", nil, "client_encoding\0LATIN1\0"):prove())
  end)

  it("declines GSSAPI and newer protocols, and goes on", function()
    local client = connect(server.port):send(message("", int32.encode(GSS)))
    assert.equal("N", client:take(1))
    client:start("admin", VERSION_3 + 2, "_pq_.x\0y\0")
    assert.same({ "v", "\0\3\0\0\0\0\0\1_pq_.x\0" }, { client:read() })
    assert.equal("ok", client:prove())
    assert.equal("0A000", connect(server.port):start("admin", 0x20000):outcome())
  end)

  it("drops a client that breaks the protocol, and no other", function()
    local bystander = log_in(server.port)
    assert.equal("08P01", connect(server.port):send("GET / HTTP/1.1\r\n\r\n"):outcome())
    for _, bytes in ipairs {
      "?", "Q\0\0\0\3", "Q" .. int32.encode(2 ^ 20 + 5), message("Q", "no end"), message("S", "x"), message("p", ""),
      message("B", "\0\0\0\0\0\1\0\0\0\9short\0\0"),
    } do
      local client = log_in(server.port)
      assert.equal("08P01", client:send(bytes):outcome(), bytes)
      assert.is_nil(client:read())
    end
    assert.equal("ok", bystander:query("SELECT '" .. ("x"):rep(900000) .. "'"))
  end)

  it("cancels through any worker, but only with the secret", function()
    local client = log_in(server.port)
    local function cancel(key)
      assert.equal("closed", connect(server.port):send(message("", int32.encode(CANCEL) .. key)):outcome())
    end
    for _ = 1, 3 do
      client:send(message("Q", "SELECT pg_sleep(60)\0"))
      await_backends("wait_event = 'PgSleep'", 1)
      cancel(client.key:sub(1, 4) .. "nope")
      await_backends("wait_event = 'PgSleep'", 1)
      cancel(client.key)
      assert.equal("57014", client:outcome())
    end
    cancel(client.key)
    assert.equal("ok", client:query "SELECT 1")
  end)

  it("cancels and rolls back for a client that goes away", function()
    local client = log_in(server.port)
    assert.equal("ok", client:query "BEGIN; CREATE TABLE abandoned (n int)")
    client:send(message("Q", "SELECT pg_sleep(60)\0"))
    await_backends("wait_event = 'PgSleep'", 1)
    client.socket:close()
    await_backends("(wait_event = 'PgSleep' OR state LIKE 'idle in%')", 0)
    assert.equal("", psql("", "CREATE TABLE abandoned (n int)"))
  end)

  it("adds up the workers' metrics", function()
    local function failures()
      local scraper = connect(tonumber(server:await "Metrics on %S+:(%d+)/")):send "GET /metrics HTTP/1.1\r\n\r\n"
      scraper:take(math.huge)
      assert.matches("\nmoonshard_clients %d+\n", scraper.bytes)
      return tonumber(scraper.bytes:match 'errors_total{class="3B"} (%d+)' or 0)
    end
    for _ = 1, 4 do assert.equal("3B001", log_in(server.port):query "BEGIN; RELEASE missing") end
    assert.equal(4, failures())
  end)

  it("reloads its users on SIGHUP, and keeps them if the rules are faulty", function()
    process.write_file(rules, "dataSources: 7")
    server:signal "HUP"
    server:await "old rules stay.*old rules stay"
    assert.equal("1", psql("", "SELECT 1"))
    process.write_file(rules, rules_text .. "  - {user: newcomer, password: secret}\n")
    server:signal "HUP"
    server:await "are reloaded.*are reloaded"
    assert.equal("1", psql("user=newcomer", "SELECT 1"))
  end)

  it("requires TLS once it has a certificate, and limits clients and the time to log in", function()
    local certificate, key = folder .. "/server.crt", folder .. "/server.key"
    assert.equal(0, process.run({ "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
      "-nodes", "-subj", "/CN=127.0.0.1", "-keyout", key, "-out", certificate }).status)
    local secure = start_another("--tls-cert", certificate, "--tls-key", key)
    local strict = start_another("--max-clients", 1, "--login-timeout", 1)
    local silent = connect(strict.port)
    assert.equal(("x"):rep(3000000), psql(("port=%d sslmode=verify-full sslrootcert=%s"):format(secure.port,
      certificate), "SELECT repeat('x', 3000000)"))
    assert.matches("only encrypted", psql("sslmode=disable port=" .. secure.port, "SELECT 1"))

    -- A slow machine may miss the one second.
    local function attempt()
      local client = connect(strict.port)
      local ok, outcome = pcall(function() return client:start("admin"):prove() end)
      return ok and outcome ~= "closed" and { client = client, outcome = outcome }
    end
    local first = eventually("a log-in", attempt)
    assert.same({ "ok", "53300" }, { first.outcome, eventually("a second log-in", attempt).outcome })
    assert.equal("closed", silent:outcome())
    assert.equal("ok", first.client:query "SELECT 1")
  end)

  it("lets a transaction finish after SIGTERM", function()
    local last = start_another()
    local idle, working = log_in(last.port), log_in(last.port)
    assert.equal("ok", working:query "BEGIN; CREATE TABLE finished (n int)")
    last:signal "TERM"
    assert.equal("57P01", idle:outcome())
    assert.equal("ok", working:query "COMMIT")
    assert.equal("57P01", working:outcome())
    assert.equal("0", last:await "exit status (%d+)")
    assert.matches('"finished" already exists', psql("", "CREATE TABLE finished (n int)"))
  end)
end)
