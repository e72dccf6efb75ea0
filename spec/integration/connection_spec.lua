local cqueues = require "cqueues"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"
local sandbox = require "moonshard.sandbox.postgres"
local socket = require "cqueues.socket"

local failure_of, run = postgres.failure_of, postgres.run

local function source_for(server, changes)
  local source = postgres.shared().source(server, "ds_0", "postgres")
  for name, setting in pairs(changes or {}) do source[name] = setting end
  return source
end

local function first_row(source, sql)
  return result.raw(run(source, sql)).rows[1]
end

describe("connecting", function()
  local server

  setup(function()
    server = sandbox.start { settings = { standard_conforming_strings = "off", client_encoding = "LATIN1" } }
    local admin = source_for(server)
    local hba = assert(io.open(server.directory .. "/data/pg_hba.conf", "w"))
    hba:write("host all by_md5 127.0.0.1/32 md5\nhost all by_text 127.0.0.1/32 password\n",
      "host all trusted 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n")
    hba:close()
    run(admin, "SELECT pg_reload_conf()")
    run(admin, [[DO $$ BEGIN
      CREATE USER by_scram PASSWORD 'sécret,=1';
      CREATE USER by_text PASSWORD 'sécret,=1';
      CREATE USER trusted;
      SET password_encryption = md5;
      CREATE USER by_md5 PASSWORD 'sécret,=1';
    END $$]])
  end)

  teardown(function() server:stop() end)

  for _, user in ipairs { "by_scram", "by_md5", "by_text" } do
    it("logs in " .. user, function()
      assert.same({ user }, first_row(source_for(server, { user = user, password = "sécret,=1" }), "SELECT user"))
      for _, password in ipairs { "hunter2", false } do
        local failure = failure_of(run, source_for(server, { user = user, password = password }), "SELECT 1")
        assert.equal("28P01", failure.sqlstate)
        assert.matches('^data source "ds_0": ', failure.message)
        assert.not_matches("hunter2", failure.message)
      end
    end)
  end

  for i, case in ipairs {
    { "a combining accent", "se\u{301}cret" },
    { "a ligature and a no-break space", "\u{FB01}n\u{A0}al" },
    { "a soft hyphen", "se\u{AD}cret" },
    { "the character that grows most", "\u{FDFA}" },
    { "nothing but a soft hyphen", "\u{AD}" },
    { "a control character", "\u{FB01}\t" },
    { "a character that Unicode 3.2 lacks", "\u{FB01}\u{1F600}" },
    { "both directions of writing", "\u{5D0}\u{FB01}" },
    { "a prohibited character that normalising would remove", "a\u{340}" },
    { "directions that mix only once normalised", "\u{5D0}\u{2122}\u{5D0}" },
  } do
    it("hashes as the server does a password with " .. case[1], function()
      local user, password = "prepped_" .. i, case[2]
      run(source_for(server), ("CREATE USER %s PASSWORD '%s'"):format(user, password))
      assert.same({ user }, first_row(source_for(server, { user = user, password = password }), "SELECT user"))
    end)
  end

  it("hashes a password that is not UTF-8 as it is", function()
    run(source_for(server), "CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
    run(source_for(server, { database = "latin" }), "CREATE USER latin PASSWORD 'sécret\u{AA}'")
    local source = source_for(server, { user = "latin", password = "s\233cret\170" })
    assert.same({ "latin" }, first_row(source, "SELECT user"))
  end)

  it("needs no password where the server asks for none", function()
    assert.same({ "trusted" }, first_row(source_for(server, { user = "trusted", password = false }), "SELECT user"))
  end)

  it("overrides the settings that quoting depends on, and passes the URL's", function()
    local options = { ApplicationName = "shop", currentSchema = "sales", options = "-c client_encoding=SJIS" }
    assert.same({ "UTF8", "on", "shop", "sales" }, first_row(source_for(server, { options = options }), [[
      SELECT current_setting('client_encoding'), current_setting('standard_conforming_strings'),
        current_setting('application_name'), current_setting('search_path')]]))
  end)

  for i, setting in ipairs { "array_nulls = off", "transform_null_equals = on", "extra_float_digits = 0" } do
    it("overrides a role's " .. setting .. ", and refuses it behind PgBouncer", function()
      local login = { user = "legacy_" .. i, password = "p" }
      run(source_for(server), ("CREATE USER %s PASSWORD 'p'"):format(login.user))
      run(source_for(server), ("ALTER USER %s SET %s"):format(login.user, setting))
      assert.same({ "t", "t", "0.30000000000000004" }, first_row(source_for(server, login),
        "SELECT ('{NULL}'::text[])[1] IS NULL, (1 = NULL) IS NULL, 0.1::float8 + 0.2"))
      login.pgbouncer = true
      local failure = failure_of(run, source_for(server, login), "SELECT 1")
      assert.equal("0A000", failure.sqlstate)
      assert.matches(setting:match "%S+", failure.message)
    end)
  end

  it("takes a server's default settings behind PgBouncer", function()
    assert.same({ "1" }, first_row(source_for(server, { pgbouncer = true }), "SELECT 1"))
  end)

  it("reports a missing database", function()
    assert.equal("3D000", failure_of(run, source_for(server, { database = "missing" }), "SELECT 1").sqlstate)
  end)

  it("does not go on in plain text when the URL demands TLS", function()
    for _, options in ipairs { { sslmode = "require" }, { sslmode = "verify-full" } } do
      assert.matches("TLS", failure_of(run, source_for(server, { options = options }), "SELECT 1").message)
    end
  end)

  it("names a source that is down", function()
    server:stop()
    local failure = failure_of(run, source_for(server), "SELECT 1")
    assert.equal("08001", failure.sqlstate)
    assert.matches('^data source "ds_0": cannot connect to 127.0.0.1:' .. server.port, failure.message)
  end)
end)

describe("a server that misbehaves", function()
  local function message(type, body)
    return type .. string.char(0, 0, 0, #body + 4) .. body
  end

  local function request(code, data)
    return message("R", string.char(0, 0, 0, code) .. (data or ""))
  end

  local function challenge(rest)
    return function(heard) return request(11, "r=" .. heard:match("r=(.*)$") .. rest) end
  end

  local function greeting(conforming)
    return request(0) .. message("S", "client_encoding\0UTF8\0")
      .. message("S", "standard_conforming_strings\0" .. conforming .. "\0") .. message("Z", "I")
  end

  local READY, SASL = greeting("on"), request(10, "SCRAM-SHA-256\0\0")
  local ONE_COLUMN = message("T", "\0\1x\0" .. ("\0"):rep(18))
  local CHALLENGE = challenge("x,s=c2FsdA==,i=1")
  local HANG_UP = false

  -- Answers each thing that the client sends with the script's next entry.
  local function failure_against(script, connect_timeout, password)
    local listener = assert(socket.listen("127.0.0.1", 0):listen())
    local mock = { host = "127.0.0.1", port = select(3, listener:localname()), user = "u", password = password or "p" }
    local source, controller, failure = source_for(mock), cqueues.new(), nil
    source.pool.connect_timeout = connect_timeout or 10
    controller:wrap(function()
      local client = listener:accept()
      client:setmode("b", "bn")
      client:onerror(function(_, _, code) return code end)
      for _, answer in ipairs(script) do
        local heard = client:read(-4096)
        if answer == HANG_UP then return client:close() end
        client:write(type(answer) == "function" and answer(heard) or answer)
      end
      client:read("*a")
      client:close()
    end)
    controller:wrap(function() failure = failure_of(run, source, "SELECT 1") end)
    assert(controller:loop(20))
    listener:close()
    assert(controller:empty(), "the connection was left open")
    assert.matches('^data source "ds_0": ', failure.message)
    return failure
  end

  for _, case in ipairs {
    { "is not PostgreSQL", "08P01", { "HTTP/1.1 400 Bad Request\r\n\r\n" } },
    { "hangs up at once", "08001", { HANG_UP } },
    { "wants Kerberos", "08001", { request(7) } },
    { "offers only channel binding", "08001", { request(10, "SCRAM-SHA-256-PLUS\0\0") } },
    { "negotiates down from protocol 3.0", "08P01", { message("v", ("\0"):rep(8)) .. READY } },
    { "keeps backslash escapes", "0A000", { greeting("off") } },
    { "reports no settings", "0A000", { request(0) .. message("Z", "I") } },
    { "ignores the nonce", "08P01", { SASL, request(11, "r=" .. ("x"):rep(40) .. ",s=c2FsdA==,i=1") } },
    { "wants endless hashing", "08P01", { SASL, challenge("x,s=c2FsdA==,i=99999999999") } },
    { "skips its proof", "08P01", { SASL, CHALLENGE, READY } },
    { "has a wrong proof", "08001", { SASL, CHALLENGE, request(12, "v=" .. ("A"):rep(43) .. "=") } },
    { "hangs up on a statement", "08006", { READY, HANG_UP } },
    { "sends an undescribed row", "08P01", { READY, message("D", "\0\0") } },
    { "sends a row of another width", "08P01", { READY, ONE_COLUMN .. message("D", "\0\0") } },
    { "sends a field longer than its row", "08P01", { READY, ONE_COLUMN .. message("D", "\0\1\0\0\0\9x") } },
    { "cuts a description short", "08P01", { READY, message("T", "\0\1x") } },
    { "is ready without an answer", "08P01", { READY, message("Z", "I") } },
    { "sends an empty error", "08P01", { READY, message("E", "\0") } },
  } do
    it(case[1], function()
      assert.equal(case[2], failure_against(case[3]).sqlstate)
    end)
  end

  it("wants Kerberos of a user who has no password", function()
    assert.matches("unsupported kind of authentication", failure_against({ request(7) }, nil, "").message)
  end)

  it("never answers", function()
    local failure = failure_against({}, 0.1)
    assert.equal("08001", failure.sqlstate)
    assert.matches("timeout", failure.message)
  end)
end)
