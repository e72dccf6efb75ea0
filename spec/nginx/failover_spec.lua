local moonshard = require "moonshard"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local sandbox = require "moonshard.sandbox.postgres"
local shop = require "spec.support.shop"
local socket = require "cqueues.socket"

-- These run on either host, with its global `engine`.
local function port_of(path, sql)
  local own = assert(require("moonshard").load(path))
  local rows, message, sqlstate = own:query(sql or "SELECT inet_server_port() AS port")
  own:close()
  return rows and rows[1].port or sqlstate .. " " .. message
end

local function write_both(id)
  local written, message = engine:query("INSERT INTO item VALUES ($1, 0), ($2, 1)", id, id + 1000)
  if not written then return message end
  return engine:query("SELECT inet_server_port() AS port FROM item WHERE owner = 0 AND id = $1", id)[1].port
end

describe("a URL with several hosts", function()
  local first, second, other, databases, folder, web, closed_port

  local function url(servers, query, database)
    local hosts = {}
    for i, server in ipairs(servers) do hosts[i] = "127.0.0.1:" .. server.port end
    return ("postgresql://%s:%s@%s/%s?%s"):format(first.user, first.password, table.concat(hosts, ","),
      database or "postgres", query or "")
  end

  -- A process remembers its choice for each source name, so every case gets a new one.
  local cases = 0
  local function rules_for(servers, query)
    cases = cases + 1
    return process.write_file(folder .. "/case.yaml",
      ('dataSources: {ds_%d: {url: "%s"}}'):format(cases, url(servers, query)))
  end

  local function on(server, sql)
    return postgres.run(first.source(server, "direct", databases[1]), sql)
  end

  local function catch_up()
    local position = first:query("postgres", "SELECT pg_current_wal_lsn()").rows[1][1]
    nginx.eventually("the standby has caught up", function()
      return on(second, ("SELECT WHERE pg_last_wal_replay_lsn() >= '%s'"):format(position)).count == 1
    end)
  end

  setup(function()
    local rules
    folder, first, other, closed_port = process.make_folder(), postgres.start(), postgres.shared(), nginx.free_port()
    process.run { "chmod", "755", folder }
    rules, databases = shop.new({ first, other }, "connectionTimeoutMilliseconds: 20000")
    second = sandbox.start { replica_of = first }
    local single, both = first:url(databases[1]), url({ first, second }, "", databases[1])
    rules = rules:gsub(single:gsub("%p", "%%%0"), both)
    _G.engine = assert(moonshard.load(process.write_file(folder .. "/rules.yaml", rules)))
    web = nginx.start { rules = rules }
  end)

  teardown(function()
    _G.engine:close()
    _G.engine = nil
    web:stop()
    second:stop()
    first:stop()
    process.remove_folder(folder)
  end)

  local hosts = {
    standalone = function(fn, ...) return fn(...) end, nginx = function(...) return web:run(...) end,
  }

  for name, run in pairs(hosts) do
    it("finds the server that the target asks for, " .. name, function()
      local down = { port = closed_port }
      for _, case in ipairs {
        { first, "", { down, second, first } },
        { first, "target_session_attrs=any", { second, first } },
        { second, "target_session_attrs=any", { down, second } },
        { first, "targetServerType=master&loadBalanceHosts=true", { second, first } },
        { second, "target_session_attrs=standby", { first, second } },
        { second, "targetServerType=secondary", { first, second } },
        { second, "targetServerType=preferSecondary", { first, second } },
        { first, "target_session_attrs=prefer-standby", { first, down } },
        { first, "target_session_attrs=read-only&options=-cdefault_transaction_read_only%3Don", { first, second } },
      } do
        assert.equal(case[1].port, run(port_of, rules_for(case[3], case[2])), case[2])
      end
      assert.matches(("^08001 .*:%d: [Cc]onnection refused; 127.0.0.1:%d: it is a standby, and the target is primary")
        :format(closed_port, second.port), run(port_of, rules_for { down, second }))
      assert.matches("^08001 .*it is a primary", run(port_of, rules_for({ first }, "target_session_attrs=standby")))
      assert.matches("^28P01 ", run(port_of, rules_for({ down, first }, "password=wrong")))
    end)
  end

  it("passes over a host that says nothing", function()
    local listener = assert(socket.listen("127.0.0.1", 0):listen())
    local path = rules_for({ { port = select(3, listener:localname()) }, first }, "connect_timeout=20")
    local exchange = web:begin(port_of, path)
    assert.equal(first.port, port_of(path))
    assert.equal(first.port, exchange:results())
    listener:close()
  end)

  it("spreads processes over the hosts, and keeps each on one", function()
    local seen = {}
    nginx.eventually("both hosts were chosen", function()
      local path = rules_for({ first, second },
        "target_session_attrs=read-only&load_balance_hosts=random&options=-cdefault_transaction_read_only%3Don")
      local port = port_of(path)
      assert.equal(port, port_of(path))
      seen[port] = true
      return seen[first.port] and seen[second.port]
    end)
  end)

  it("cancels on the server that runs the statement", function()
    assert.equal("57014 canceling statement due to statement timeout", port_of(
      rules_for({ first, second }, "target_session_attrs=standby"),
      "SELECT 1; SET statement_timeout = 100; SELECT pg_sleep(60)"))
  end)

  it("follows a promotion, and lets recovery finish a commit on the new primary", function()
    for name, run in pairs(hosts) do assert.equal(first.port, run(write_both, #name)) end
    local open = engine:session()
    assert(open:query "BEGIN; INSERT INTO item VALUES (1, 0), (1001, 1)")
    -- A branch whose decider, ds_1, has no decision for it.
    local decisions = require "moonshard.txn.decisions"
    local facts = require("moonshard.pg.control_connection").run(engine.rules.source_named.ds_1, engine.pools.host,
      decisions.create)
    local gid = decisions.gid("00000000-0000-4000-8000-000000000000", 1, facts.identity, "ds_1")
    local prepared = process.run { first.bin .. "/psql", first:url(databases[1]), "-Xc",
      ("BEGIN; INSERT INTO item VALUES (2, 0); PREPARE TRANSACTION '%s'"):format(gid) }
    assert.equal(0, prepared.status, prepared.stderr)
    catch_up()
    first:control "stop"
    for _, run in pairs(hosts) do assert.matches("it is a standby", run(write_both, 3)) end
    on(second, "SELECT pg_promote()")
    for name, run in pairs(hosts) do assert.equal(second.port, run(write_both, 100 + #name)) end
    assert.is_nil((open:query "COMMIT"))
    open:close()
    assert(engine:recover())
    assert.equal(0, on(second, "SELECT FROM pg_prepared_xacts").count)
    assert.same({ { n = 8, least = 5 } }, engine:query "SELECT count(*) AS n, min(id) AS least FROM item")
    assert.matches('"ds_0" has moved from', web:log())
  end)

  it("does not go back to a former primary that has been started again", function()
    first:control "start"
    for name, run in pairs(hosts) do
      assert.equal(second.port, run(port_of, rules_for { first, second }), name)
    end
    local program = first.bin .. "/pg_dump"
    local dump = process.run { "build/moonshard", "dump", folder .. "/rules.yaml", "--pg-dump", program }
    assert.matches("\n110\t0\t", dump.stdout, dump.stderr)
    second:control "stop"
    for _, run in pairs(hosts) do assert.matches("it is a former primary", run(write_both, 4)) end
  end)

  it("gives up its connections to a primary that has been made read-only", function()
    local path = process.write_file(folder .. "/case.yaml", ('dataSources: {ds: {url: "%s"}}')
      :format(url({ first, second }, "target_session_attrs=read-write", "template1")))
    local own = assert(moonshard.load(path))
    local session = own:session()
    assert(session:query "BEGIN; SELECT 1")
    assert.equal(first.port, own:query("SELECT inet_server_port() AS port")[1].port)
    second:control "start"
    on(first, "ALTER SYSTEM SET default_transaction_read_only = on")
    on(first, "SELECT pg_reload_conf()")
    nginx.eventually("it has moved", function()
      return own:query("SELECT inet_server_port() AS port")[1].port == second.port
    end)
    assert.matches("another server has taken over", (select(2, session:query "SELECT 1")))
    session:close()
    own:close()
  end)
end)
