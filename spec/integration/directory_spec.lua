local Engine = require "moonshard.engine"
local Transaction = require "moonshard.admin.repair.transaction"
local column = require("spec.support.sessions").column
local config = require "moonshard.config"
local contention = require "spec.support.contention"
local copies = require "moonshard.exec.directory.copies"
local host = require "moonshard.standalone.host"
local move = require "moonshard.admin.repair.move"
local nginx = require "spec.support.nginx"
local tables = require "moonshard.admin.verify.tables"
local world = require "spec.support.world"

local RULES = [=[
dataSources:
  ds_0: {url: "postgresql://u@127.0.0.1/ds_0"}
  ds_1: {url: "postgresql://u@127.0.0.1/ds_1"}
rules:
- !SHARDING
  defaultDatabaseStrategy: {standard: {shardingColumn: tenant, shardingAlgorithmName: by_tenant}}
  tables:
    line: {actualDataNodes: "ds_${0..1}.line"}
    invoice: {actualDataNodes: "ds_${0..1}.invoice"}
    product: {actualDataNodes: "ds_${0..1}.product"}
    event:
      actualDataNodes: ds_${0..1}.event
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_bucket}}
  shardingAlgorithms:
    by_tenant: {type: DIRECTORY, props: {table: tenant, key-column: name, target-column: source}}
    by_bucket:
      type: LUA
      props:
        source: |
          return {
            directory = { table = "bucket", key = "number", value = "shard" },
            exact = function(id, _, look_up) return tonumber(look_up(id % 4)) end,
          }
- !BROADCAST
  tables: [tenant, bucket]
]=]

local SETUP = {
  "CREATE TABLE tenant (name text PRIMARY KEY, source text, plan text)",
  "CREATE TABLE invoice (tenant text, id serial, total numeric, tags text[], PRIMARY KEY (tenant, id))",
  "CREATE TABLE product (tenant text, id int, picture bytea, PRIMARY KEY (tenant, id))",
  [[CREATE TABLE line (tenant text, invoice int, product int,
    FOREIGN KEY (tenant, invoice) REFERENCES invoice, FOREIGN KEY (tenant, product) REFERENCES product)]],
  "CREATE TABLE bucket (number int PRIMARY KEY, shard int)",
  "CREATE TABLE event (id int PRIMARY KEY)",
  "INSERT INTO tenant VALUES ('acme', 'ds_0'), ('birch', 'ds_1'), ('cedar', 'ds_0')",
  "INSERT INTO bucket VALUES (0, 0), (1, 1), (2, 0), (3, 1)",
}
local ACME = "SELECT count(*) FROM invoice WHERE tenant = 'acme'"

describe("routing from a directory", function()
  local w, other
  local fetch, fetches = copies.fetch, 0

  local function rules_for(text)
    local rules = config.parse(text, "spec/fixtures/inline.yaml")
    for _, source in ipairs(rules.sources) do
      for _, field in ipairs { "host", "port", "database", "user", "password" } do
        source[field] = w.engine.rules.source_named[source.name][field]
      end
    end
    return rules
  end

  local function home_of(tenant)
    local homes = {}
    for _, source in ipairs { "ds_0", "ds_1" } do
      homes[#homes + 1] = w:on(source, "SELECT FROM invoice WHERE tenant = $1", { tenant }).rows[1] and source or nil
    end
    return table.concat(homes, " ")
  end

  -- The other engine moves acme to the source that it is not on, so that the first one's cache is stale.
  local function move_acme(options)
    local target = home_of "acme" == "ds_0" and "ds_1" or "ds_0"
    local count, message, sqlstate = other:move_tenant("tenant", "acme", target, options)
    if count then assert.equal(target, home_of "acme") end
    return count, message, sqlstate
  end

  local function add_tenants(prefix, count)
    w:same(("INSERT INTO tenant SELECT '%s' || n, 'ds_' || n %% 2 FROM generate_series(1, %d) n"):format(prefix, count))
    fetches = 0
  end

  setup(function()
    w = world.new { rules = RULES, setup = SETUP }
    other = Engine.new(rules_for(RULES), host, {})
    function copies.fetch(...)
      fetches = fetches + 1
      return fetch(...)
    end
  end)
  after_each(function() w.session:close() end)
  teardown(function()
    copies.fetch = fetch
    other:close()
    w:close()
  end)

  it("stores and finds each tenant where the directory says, and asks once", function()
    w:same [[INSERT INTO invoice (tenant, total, tags) VALUES ('acme', 1.50, '{a,"b c",NULL}'), ('birch', 2, NULL),
      ('cedar', 3, '{}'), ('acme', NULL, '{{x},{y}}') RETURNING id]]
    w:same [[INSERT INTO product VALUES ('acme', 1, '\x00ff'), ('birch', 1, NULL)]]
    w:same "INSERT INTO line VALUES ('acme', 1, 1), ('acme', 4, 1), ('birch', 2, 1)"
    assert.same({ "ds_0", "ds_1" }, { home_of "acme", home_of "birch" })
    w:same("SELECT * FROM invoice WHERE tenant = $1", { "acme" })
    w:same "SELECT tenant, count(*) FROM invoice JOIN line USING (tenant) WHERE tenant IN ('acme', 'birch') GROUP BY 1"
    assert.equal(1, fetches)
  end)

  it("has no rows and no room for an unknown key, until it is listed", function()
    assert.same({}, w:same("SELECT * FROM invoice WHERE tenant = 'elm'").rows)
    assert.equal("23514", column(w.session, "INSERT INTO product VALUES ('elm', 1)"))
    assert(other:query "INSERT INTO tenant VALUES ('elm', 'ds_1')")
    assert(w:reference "INSERT INTO tenant VALUES ('elm', 'ds_1')")
    w:same "INSERT INTO product VALUES ('elm', 1)"
  end)

  it("sees a tenant of its own transaction, and forgets one that is rolled back", function()
    for _, level in ipairs { "READ COMMITTED", "REPEATABLE READ" } do
      assert(w.session:query("BEGIN ISOLATION LEVEL " .. level))
      assert(w.session:query "INSERT INTO tenant VALUES ('fir', 'ds_1')")
      assert(w.session:query "INSERT INTO product VALUES ('fir', 1)")
      assert(w.session:copy_from("COPY product (tenant, id) FROM STDIN", coroutine.wrap(function()
        coroutine.yield "fir\t2\n"
      end)))
      assert.equal("2", column(w.session, "SELECT count(*) FROM product WHERE tenant = 'fir'"))
      assert(w.session:query "ROLLBACK")
      assert.equal("23514", column(w.session, "INSERT INTO product VALUES ('fir', 1)"))
    end
  end)

  it("looks up all the keys of a list, a COPY or a row move at once", function()
    local names, lines = {}, {}
    for i = 1, 300 do names[i], lines[i] = ("'list%d'"):format(i), ("copy%d\t1\n"):format(i) end
    add_tenants("list", 300)
    w:same(("SELECT count(*) FROM product WHERE tenant IN (%s)"):format(table.concat(names, ", ")))
    assert.equal(1, fetches)
    add_tenants("copy", 300)
    local chunks = { table.concat(lines) }
    assert(w.session:copy_from("COPY product (tenant, id) FROM STDIN", function() return table.remove(chunks) end))
    assert(w:reference "INSERT INTO product SELECT name, 1 FROM tenant WHERE name LIKE 'copy%'")
    assert.equal(1, fetches)
    add_tenants("rows", 300)
    w:same "INSERT INTO product SELECT name, 1 FROM tenant WHERE name LIKE 'rows%'"
    assert.equal(1, fetches)
    add_tenants("xrows", 300)
    w:same "UPDATE product SET tenant = 'x' || tenant WHERE tenant LIKE 'rows%'"
    assert.equal(1, fetches)
    assert.same({ { "150" } }, w:on("ds_1", "SELECT count(*) FROM product WHERE tenant LIKE 'xrows%'").rows)
  end)

  it("moves a row to a tenant that is not cached, whichever node stood in for it", function()
    add_tenants("late", 2)
    w:same "INSERT INTO product VALUES ('cedar', 7)"
    w:same "UPDATE product SET tenant = 'late' || id - 6 WHERE tenant = 'cedar' AND id = 7"
    assert.same({ { "late1" } }, w:on("ds_1", "SELECT tenant FROM product WHERE id = 7").rows)
  end)

  it("never misroutes by a stale cache", function()
    for _, sql in ipairs {
      "SELECT * FROM product WHERE tenant IN ('acme', 'cedar')",
      "SELECT count(*) FROM line WHERE tenant = (SELECT min(tenant) FROM invoice)",
      "INSERT INTO invoice (tenant, id) VALUES ('acme', 100)",
    } do
      assert(move_acme())
      w:same(sql)
    end
    assert.equal(6, move_acme())
    local count = 0
    for _ in w.session:rows "SELECT * FROM invoice WHERE tenant = 'acme'" do count = count + 1 end
    assert.equal(3, count)
    assert(move_acme())
    -- By the cache, this contradicts the hint, and would be refused before any source could object.
    w.session:hint { source = home_of "acme" }
    w:same "INSERT INTO product VALUES ('acme', 3)"
  end)

  it("goes on with a transaction that meets a moved tenant", function()
    assert(w.session:query "BEGIN")
    assert.equal("1", column(w.session, "SELECT count(*) FROM invoice WHERE tenant = 'birch'"))
    assert(move_acme())
    assert(w.session:query "INSERT INTO invoice (tenant, id) VALUES ('acme', 101)")
    assert.equal("4", column(w.session, ACME))
    assert(w.session:query "ROLLBACK")
    assert(move_acme())
    assert(w.session:query "BEGIN; DECLARE c CURSOR FOR SELECT id FROM invoice WHERE tenant = 'acme' ORDER BY 1")
    assert.equal("1 4 100", column(w.session, "FETCH ALL c"))
  end)

  it("waits for a transaction that has used the tenant", function()
    assert(w.session:query "BEGIN")
    assert.equal("3", column(w.session, ACME))
    assert.equal("55P03", select(3, move_acme { wait = 0 }))
    assert(w.session:query "COMMIT")
  end)

  it("does not hold the tenant while it waits for a writer, which may ask for that tenant next", function()
    local lock_all = Transaction.lock_all
    finally(function() Transaction.lock_all = lock_all end)
    function Transaction.lock_all(self, list, _, ...) return lock_all(self, list, "20s", ...) end
    assert(w.session:query "BEGIN; UPDATE invoice SET total = total WHERE tenant = 'birch'")
    local moving = host.spawn(move_acme, { wait = 0 })
    host.sleep(0.3)
    assert.equal("3", column(w.session, ACME))
    assert(w.session:query "COMMIT")
    assert(select(2, assert(host.wait(moving))))
  end)

  it("keeps a REPEATABLE READ transaction's view, and fails its write", function()
    local sessions = { w.session, other:session() }
    for _, session in ipairs(sessions) do
      assert(session:query "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM tenant")
    end
    assert(move_acme())
    -- Now one engine's cache is as old as the snapshots, and the other's is newer.
    assert.equal(3, other:query(ACME)[1].count)
    for _, session in ipairs(sessions) do
      assert.equal("3", column(session, ACME))
      assert.equal("40001", column(session, "INSERT INTO product VALUES ('acme', 2)"))
      assert(session:query "ROLLBACK")
    end
  end)

  it("holds up the tenant's statements during a move, and then routes them anew", function()
    local write_together, read, write = Transaction.write_together, nil, nil
    finally(function() Transaction.write_together = write_together end)
    assert.equal("3", column(w.session, ACME))
    function Transaction.write_together(...)
      if not read then
        assert.equal("1", column(w.session, "SELECT count(*) FROM invoice WHERE tenant = 'birch'"))
        read = contention.blocked(w, w.engine:session(), "SELECT count(*) FROM line WHERE tenant = 'acme'")
        write = contention.blocked(w, w.session, "DELETE FROM invoice WHERE tenant = 'acme' AND id = 100 RETURNING id")
      end
      return write_together(...)
    end
    assert(move_acme())
    assert.same({ "2", "100" }, { read(), write() })
  end)

  it("works in nginx, where requests take turns in the middle of their look-ups", function()
    local server = nginx.start { rules = RULES:gsub("postgresql://[^\"]*/(ds_%d)", function(name)
      return w.server:url(w.engine.rules.source_named[name].database)
    end) }
    finally(function() server:stop() end)
    local function counts()
      local threads, found = {}, {}
      for i, name in ipairs { "acme", "birch", "nobody", "acme" } do
        threads[i] = _G.ngx.thread.spawn(function()
          return assert(_G.engine:query("SELECT count(*) FROM line WHERE tenant = $1", name))[1].count
        end)
      end
      for i, thread in ipairs(threads) do found[i] = select(2, _G.ngx.thread.wait(thread)) end
      return found
    end
    assert.same({ 2, 1, 0, 2 }, server:run(counts))
    assert(move_acme())
    assert.same({ 2, 1, 0, 2 }, server:run(counts))
    assert.equal(3, server:run(function() return _G.engine:move_tenant("tenant", "birch", "ds_0") end))
    w:same "SELECT * FROM line WHERE tenant = 'birch'"
  end)

  it("refuses SQL that would part an entry from its rows", function()
    for _, sql in ipairs {
      "UPDATE tenant SET source = 'ds_1'", "UPDATE tenant SET (plan, name) = ('a', 'b')", "DELETE FROM tenant",
      "INSERT INTO tenant VALUES ('acme', 'ds_1') ON CONFLICT (name) DO UPDATE SET source = excluded.source",
      "WITH gone AS (DELETE FROM public.tenant RETURNING 1) SELECT * FROM gone", "TRUNCATE tenant, invoice, line",
      "MERGE INTO tenant USING (SELECT 'acme' n) s ON name = n WHEN MATCHED THEN DELETE",
      "ALTER TABLE tenant ALTER source TYPE text USING 'ds_1'", "ALTER TABLE tenant RENAME source TO old",
      "ALTER TABLE tenant DROP source, ADD source text DEFAULT 'ds_1'", "DROP TABLE public.tenant, line",
    } do
      local _, message, sqlstate = w.session:raw(sql)
      assert.equal("0A000", sqlstate, sql)
      assert.matches("the directory", message)
    end
    assert(w.session:query "UPDATE tenant SET plan = 'gold' WHERE name = 'acme'")
  end)

  it("does not follow one copy that was changed behind its back", function()
    add_tenants("slip", 1)
    w:same "INSERT INTO product VALUES ('slip1', 1)"
    finally(function() w:on("ds_0", "UPDATE tenant SET source = 'ds_1' WHERE name = 'slip1'") end)
    w:on("ds_0", "UPDATE tenant SET source = 'ds_0' WHERE name = 'slip1'")
    w:same "SELECT * FROM product WHERE tenant = 'slip1'"
    assert.equal("40001", select(3, other:query "SELECT * FROM product WHERE tenant = 'slip1'"))
    local product = other.rules:table(nil, "product")
    local remedy = { table = product, from = product.nodes[2], columns = { "tenant" }, values = { "slip1" } }
    assert.equal(0, Transaction.run(other, function(transaction) return move(transaction, { { remedy } }) end))
  end)

  it("finds the directory whatever the search path is", function()
    add_tenants("path", 1)
    assert(w.session:query "SET search_path = ''")
    assert.equal("0", column(w.session, "SELECT count(*) FROM public.product WHERE tenant = 'path1'"))
  end)

  it("refuses a move that cannot be right, and removes only a tenant without rows", function()
    assert.matches('no target "ds_9"', (select(2, other:move_tenant("tenant", "acme", "ds_9"))))
    assert.matches("no entry for that key", (select(2, other:move_tenant("tenant", "nobody", "ds_0"))))
    assert.matches('reads a directory "tenants"', (select(2, other:move_tenant("tenants", "acme", "ds_0"))))
    assert.matches("still has rows", (select(2, other:remove_tenant("tenant", "elm"))))
    assert(w.session:query "DELETE FROM product WHERE tenant = 'elm'")
    assert.is_true(other:remove_tenant("tenant", "elm"))
    assert.equal("23514", column(w.session, "INSERT INTO product VALUES ('elm', 1)"))
  end)

  it("moves every spelling of a key that the directory takes for one", function()
    local loose = world.new { rules = RULES, setup = { "CREATE EXTENSION citext",
      "CREATE TABLE tenant (name citext PRIMARY KEY, source text)", "CREATE TABLE invoice (tenant text)",
      "INSERT INTO tenant VALUES ('Acme', 'ds_0'), ('birch', 'ds_0')",
      "INSERT INTO invoice VALUES ('Acme'), ('ACME'), ('birch')" } }
    finally(function() loose:close() end)
    assert.equal(2, loose.engine:move_tenant("tenant", "acme", "ds_1"))
    loose:same "SELECT * FROM invoice WHERE tenant = 'ACME'"
    loose:same "DROP TABLE invoice"
    loose:same "DROP TABLE tenant"
  end)

  it("serves a user's algorithm, whose entries are not its keys", function()
    w:same "INSERT INTO event SELECT generate_series(1, 12)"
    assert.equal(3, other:move_tenant("bucket", "1", "0"))
    w:same "SELECT * FROM event WHERE id IN (1, 5)"
    assert.same({ { "3" }, { "7" }, { "11" } }, w:on("ds_1", "SELECT id FROM event ORDER BY 1").rows)
    assert.equal("0A000", select(3, other:move_tenant("bucket", "1", "7")))
  end)

  it("previews by variables, and never by a guess", function()
    local session, sql = w.engine:session(), "SELECT * FROM invoice WHERE tenant = 'birch'"
    assert.matches('set the variable "tenant.birch"', (select(2, w.engine:plan(sql))))
    session.vars["tenant.birch"] = "ds_1"
    assert.equal("ds_1", session:plan(sql).units[1].source)
  end)

  it("refuses rules that read the directory in another way", function()
    local engine = Engine.new(rules_for((RULES:gsub("target%-column: source", "target-column: plan"))), host, {})
    finally(function() engine:close() end)
    assert(w.session:query "INSERT INTO tenant VALUES ('gum', 'ds_0', 'ds_1')")
    assert(w.session:query "INSERT INTO product VALUES ('gum', 1)")
    assert.matches("do not match its databases", (select(2, engine:query "SELECT FROM product WHERE tenant = 'gum'")))
    assert.error_matches(function() rules_for((RULES:gsub("%[tenant, ", "["))) end, "list it under !BROADCAST")
  end)

  it("lets verify find a row that is not where the directory says", function()
    local findings = {}
    local report = setmetatable({ find = function(_, _, text) findings[#findings + 1] = text end },
      { __index = function() return function() end end })
    w:on("ds_0", "INSERT INTO product VALUES ('slip1', 9)")
    tables.verify(other, other.rules:table(nil, "product"), report)
    assert.same({ "(tenant, id)=(slip1,9) is in ds_0.product, but it belongs on ds_1" }, findings)
  end)
end)
