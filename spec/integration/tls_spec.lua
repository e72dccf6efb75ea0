local moonshard = require "moonshard"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local sandbox = require "moonshard.sandbox.postgres"

local CERTIFICATES = [[
set -e; cd "$1"; key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
for ca in ca other; do openssl req -x509 $key -subj /CN=$ca -keyout $ca.key -out $ca.crt; done
openssl req -x509 $key -subj /CN=server -CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:localhost \
  -addext basicConstraints=CA:FALSE -keyout server.key -out server.crt
openssl req -x509 $key -subj /CN=middle -CA ca.crt -CAkey ca.key -keyout middle.key -out middle.crt
for pair in client:middle direct:ca; do
  openssl req -x509 $key -subj /CN=by_cert -CA ${pair#*:}.crt -CAkey ${pair#*:}.key -addext basicConstraints=CA:FALSE \
    -keyout ${pair%:*}.key -out ${pair%:*}.crt
done
openssl pkcs12 -export -in client.crt -inkey client.key -certfile middle.crt -passout pass:word -out client.p12
cat middle.crt >> client.crt; cat client.crt client.key > client.pem
openssl pkcs8 -topk8 -in client.key -passout pass:word -out locked.key
openssl pkcs8 -topk8 -in client.key -passout pass:word -outform DER -out locked.pk8
openssl pkcs8 -topk8 -in direct.key -nocrypt -outform DER -out direct.pk8
openssl x509 -in direct.crt -outform DER -out direct.der
chmod 755 .; chmod 644 *.crt client.* locked.* direct.*; chown --reference="$2" server.key]]

-- Runs on either host. Returns whether the connection has TLS, or the failure. `milliseconds` limits the statement.
local function probe(path, sql, milliseconds)
  local engine = assert(require("moonshard").load(path))
  if milliseconds then
    -- Connecting takes none of that time.
    assert(engine:query "SELECT 1")
    engine.rules.limits.statement_timeout = milliseconds
  end
  local rows, message, sqlstate
  for _ = 1, 2 do
    rows, message, sqlstate = engine:query(sql or "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
  end
  engine:close()
  if rows then return rows[1].ssl end
  return sqlstate .. " " .. message
end

describe("TLS", function()
  local folder, server, web

  local function rules_for(host, query, user, target)
    target = target or server
    return process.write_file(folder .. "/rules.yaml",
      ('dataSources: { ds: { url: "postgresql://%s:%d/postgres?%s", username: %s, password: "%s" } }\n')
        :format(host, target.port, query, user or target.user, target.password))
  end

  setup(function()
    folder = process.make_folder()
    server = sandbox.start { settings = { unix_socket_directories = "." } }
    local data, admin = server.directory .. "/data", postgres.shared().source(server, "ds", "postgres")
    local made = process.run { "sh", "-c", CERTIFICATES, "sh", folder, data }
    assert(made.status == 0, made.stderr)
    for _, sql in ipairs {
      "ALTER SYSTEM SET ssl = on", ("ALTER SYSTEM SET ssl_cert_file = '%s/server.crt'"):format(folder),
      ("ALTER SYSTEM SET ssl_key_file = '%s/server.key'"):format(folder),
      ("ALTER SYSTEM SET ssl_ca_file = '%s/ca.crt'"):format(folder), "CREATE USER by_cert",
      ("CREATE USER only_tls PASSWORD '%s'"):format(server.password),
      ("CREATE USER only_plain PASSWORD '%s'"):format(server.password),
    } do postgres.run(admin, sql) end
    process.write_file(data .. "/pg_hba.conf", "hostnossl all only_tls all reject\nhostssl all only_plain all reject\n"
      .. "hostssl all by_cert all cert\nhost all all all scram-sha-256\nlocal all all scram-sha-256\n")
    postgres.run(admin, "SELECT pg_reload_conf()")
    nginx.eventually("TLS is on", function() return probe(rules_for("127.0.0.1", "")) == true end)
    web = nginx.start { http = ("lua_ssl_trusted_certificate %s/ca.crt;"):format(folder) }
  end)

  teardown(function()
    if web then web:stop() end
    server:stop()
    process.remove_folder(folder)
  end)

  for _, host in ipairs {
    { name = "standalone", run = probe, root = "ca.crt" },
    { name = "in nginx", run = function(...) return web:run(probe, ...) end, root = "system" },
  } do
    local run, root = host.run, "&sslrootcert=" .. host.root

    it("follows sslmode " .. host.name, function()
      for query, secured in pairs {
        [""] = true, ["sslmode=disable"] = false, ["sslmode=allow"] = false, ["sslmode=require"] = true,
        ["sslmode=verify-ca" .. root] = true,
      } do
        assert.equal(secured, run(rules_for("127.0.0.1", query)), query)
      end
      assert.is_true(run(rules_for("127.0.0.1", "sslmode=allow", "only_tls")))
      assert.is_false(run(rules_for("127.0.0.1", "sslmode=prefer", "only_plain")))
      assert.matches("^28000", run(rules_for("127.0.0.1", "sslmode=require", "only_plain")))
      assert.matches("^08001 .*does not offer TLS", run(rules_for("127.0.0.1", "ssl=true", nil, postgres.shared())))
    end)

    it("checks the name and the authority " .. host.name, function()
      for _, query in ipairs { "sslmode=verify-full", "ssl=true" } do
        assert.is_true(run(rules_for("localhost", query .. root)))
        assert.matches("^08001 .*mismatch", run(rules_for("127.0.0.1", query .. root)))
      end
      for _, mode in ipairs { "require", "verify-ca", "verify-full" } do
        for _, file in ipairs { "other.crt", "missing.crt" } do
          local query = ("sslrootcert=%s&sslmode=%s"):format(file, mode)
          assert.matches("^08001 .*TLS failed", run(rules_for("localhost", query)))
        end
      end
    end)

    it("logs in with a client certificate " .. host.name, function()
      for _, query in ipairs {
        "sslcert=client.crt&sslkey=client.key", "sslcert=client.pem", "sslcert=direct.der&sslkey=direct.pk8",
        "sslcert=client.crt&sslkey=locked.key&sslpassword=word", "sslkey=client.p12&sslpassword=word",
        "sslcert=client.crt&sslkey=locked.pk8&sslpassword=word",
      } do
        assert.equal(true, run(rules_for("127.0.0.1", query, "by_cert")), query)
      end
      for query, reason in pairs {
        ["sslmode=require"] = "requires a valid client certificate", ["sslcert=missing.crt"] = "No such file",
        ["sslcert=client.crt&sslkey=locked.key"] = "sslpassword", ["sslkey=client.p12&sslpassword=no"] = "sslpassword",
        ["sslcert=client.crt&sslkey=direct.key"] = "not the certificate's", ["sslkey=client.key"] = "no certificate",
      } do
        assert.matches(reason, run(rules_for("127.0.0.1", query, "by_cert")))
      end
    end)

    it("carries a large reply, and a cancellation, " .. host.name, function()
      local path = rules_for("localhost", "sslmode=require")
      assert.equal(3000000, #run(path, "SELECT repeat('x', 3000000) AS ssl"))
      assert.equal("57014 canceling statement due to statement timeout", run(path, "SELECT pg_sleep(60)", 300))
    end)

    it("gives way to a Unix socket " .. host.name, function()
      assert.is_true(run(rules_for("", "sslmode=require&host=" .. server.directory .. "/data"),
        "SELECT inet_server_addr() IS NULL AS ssl"))
    end)
  end

  it("names a failed check that nginx reports only by closing the socket", function()
    assert.matches("mismatch", web:run(function(port)
      local deadline = require("moonshard.nginx.clock").now() + 5
      local socket = assert(require("moonshard.nginx.socket").connect("127.0.0.1", port, deadline))
      socket.raw.sslhandshake = function(raw) return raw:close() end
      return (select(2, socket:start_tls({ host = "127.0.0.1", verifies_chain = true }, deadline)))
    end, server.port))
  end)

  it("says so when nginx cannot send a client certificate", function()
    assert.matches("needs a lua%-nginx%-module with setclientcert", web:run(function(port)
      local deadline = require("moonshard.nginx.clock").now() + 5
      local socket = assert(require("moonshard.nginx.socket").connect("127.0.0.1", port, deadline))
      socket.raw.setclientcert = false
      return (select(2, socket:start_tls({ host = "127.0.0.1", certificate = {} }, deadline)))
    end, server.port))
  end)

  it("takes up a renewed certificate, and hands it to pg_dump", function()
    local engine = assert(moonshard.load(rules_for("127.0.0.1", "sslcert=renewed.pem", "by_cert")))
    assert.matches("renewed.pem: No such file", (select(2, engine:query "SELECT 1")))
    process.write_file(folder .. "/renewed.pem", process.read_file(folder .. "/client.pem"))
    assert(engine:query "SELECT 1")
    os.remove(folder .. "/renewed.pem")
    local _, preamble = require("moonshard.admin.dump.pg_dump").entries(engine.rules.sources[1],
      { program = server.bin .. "/pg_dump" })
    assert.matches("SET client_encoding", preamble)
    engine:close()
  end)

  it("does not trust an unknown authority by default", function()
    assert.matches("^08001 .*TLS failed", probe(rules_for("localhost", "sslmode=verify-full")))
    assert.matches("^08001 .*needs a file", probe(rules_for("localhost", "sslmode=verify-ca")))
  end)

  it("sends a pipeline larger than the buffers while its replies arrive", function()
    local engine = assert(moonshard.load(rules_for("localhost", "sslmode=require")))
    local units, text = {}, ("x"):rep(500000)
    for i = 1, 40 do units[i] = { source = "ds", sql = "SELECT $1::text", params = { text } } end
    assert.equal(40, #engine:session().dispatcher:run(units))
    engine:close()
  end)
end)
