local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local RULES = [[
dataSources: {ds_0: {url: "%s"}, ds_1: {url: "%s"}}
rules:
- !SHARDING
  autoTables:
    buyer: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}}
    sale: {shardingStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}}
  shardingAlgorithms: {two: {type: MOD, props: {sharding-count: 2}}}
]]

local SHOP = [[
CREATE ROLE load_owner;
CREATE TABLE buyer (id serial PRIMARY KEY, name text);
CREATE TABLE sale (id int GENERATED ALWAYS AS IDENTITY, buyer int CONSTRAINT across REFERENCES buyer, note text);
CREATE FUNCTION buyers() RETURNS SETOF buyer LANGUAGE sql AS 'SELECT * FROM buyer';
CREATE FUNCTION label(buyer) RETURNS text LANGUAGE sql AS 'SELECT $1.name';
CREATE FUNCTION count_sales() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM count(*) FROM sale; RETURN NEW; END';
INSERT INTO buyer (name) VALUES ('größe'), (NULL), (E'a\n\\.\n');
INSERT INTO sale (buyer, note) SELECT n % 3 + 1, repeat('x', n) FROM generate_series(1, 1000) n;
CREATE TRIGGER counting AFTER UPDATE ON buyer FOR EACH ROW EXECUTE FUNCTION count_sales();
CREATE VIEW named AS SELECT s.id, b.name, s.note FROM sale s JOIN buyer b ON b.id = s.buyer;
CREATE MATERIALIZED VIEW totals AS SELECT buyer, count(*) FROM sale GROUP BY 1;
ALTER TABLE sale OWNER TO load_owner;
ALTER MATERIALIZED VIEW totals OWNER TO load_owner;]]

local QUESTIONS = [[
SELECT md5(string_agg(n::text, '' ORDER BY id)) FROM named n;
SELECT * FROM totals ORDER BY 1;
SELECT prorettype::regtype FROM pg_proc WHERE proname = 'buyers';
SELECT tableowner FROM pg_tables WHERE tablename = 'sale';
INSERT INTO buyer (name) VALUES ('new') RETURNING id;]]

describe("the output of pg_dump", function()
  local server, folder, rules, shop, dump
  local function psql(url, script)
    local outcome = process.run({ server.bin .. "/psql", "-Xq", "--csv", "-vON_ERROR_STOP=1", url }, script)
    assert.equal(0, outcome.status, outcome.stderr)
    return outcome.stdout
  end
  local function moonshard(input, command, ...)
    return process.run({ "build/moonshard", command, rules, ... }, input)
  end
  local function database() return server:url(server:fresh_database()) end

  lazy_setup(function()
    server, folder = postgres.shared(), process.make_folder()
    shop = database()
    rules = process.write_file(folder .. "/rules.yaml", RULES:format(database(), database()))
    psql(shop, SHOP)
    dump = process.run { server.bin .. "/pg_dump", "--clean", "--if-exists", shop }.stdout
  end)
  lazy_teardown(function() process.remove_folder(folder) end)

  it("is checked beforehand, with the line of all that cannot be kept", function()
    local path = process.write_file(folder .. "/shop.sql", dump)
    local line = select(2, dump:match("^(.*)ALTER TABLE ONLY public.sale\n"):gsub("\n", "")) + 1
    local outcome = moonshard(nil, "check", "--schema", path, "--strict")
    assert.equal(1, outcome.status)
    assert.matches("shop.sql:" .. line .. ': warning: cannot be kept: a foreign key from "sale"', outcome.stderr)
    assert.matches("row type of its own[^\n]*\n  CREATE FUNCTION public.label", outcome.stderr)
    assert.matches("add %-%-sandbox", outcome.stderr)
  end)

  it("is checked in a sandbox, which keeps its findings if a later statement fails", function()
    local path = process.write_file(folder .. "/bad.sql", "CREATE TEMP TABLE a ();\nCREATE TABLE b (x int, x int);\n")
    local outcome = moonshard(nil, "check", "--schema", path, "--sandbox")
    assert.equal(1, outcome.status)
    assert.matches('bad.sql:1: warning: cannot be kept.*bad.sql:2: error: column "x".*1 error', outcome.stderr)
  end)

  it("stops at what cannot be kept, and says how to go on", function()
    local outcome = moonshard(dump, "run")
    assert.equal(1, outcome.status)
    assert.matches("row type of its own.*%-%-skip%-refused", outcome.stderr)
  end)

  it("loads with --skip-refused, names what it leaves out, and answers as its origin does", function()
    local outcome = moonshard(dump, "run", "--skip-refused")
    assert.equal(0, outcome.status, outcome.stderr)
    local left_out = {}
    for heading in outcome.stderr:gmatch "left out: [^\n]*\n  (%u+ %u+)" do left_out[#left_out + 1] = heading end
    assert.same({ "DROP FUNCTION", "CREATE FUNCTION", "ALTER FUNCTION", "CREATE TRIGGER", "ALTER TABLE" }, left_out)
    assert.equal(psql(shop, QUESTIONS), moonshard(QUESTIONS, "run", "--format", "csv").stdout)
    assert.matches('uses the sharded table "buyer"', moonshard("SELECT * FROM buyers()", "run").stderr)
  end)

  it("stores no row of a COPY that is cut short", function()
    local outcome = moonshard("-- PostgreSQL database dump\nCREATE TABLE cut (a int);\nCOPY cut FROM stdin;\n1", "run")
    assert.equal(1, outcome.status)
    assert.matches("the dump is cut short", outcome.stderr)
    assert.equal(0, moonshard("7\n", "run", "-c", "COPY cut FROM STDIN").status)
    assert.equal("a\n7\n", moonshard("TABLE cut", "run", "--format", "csv").stdout)
  end)

  it("names a bad row's line in the script, and skips a refusal inside a transaction", function()
    local script = "BEGIN;\nCREATE PUBLICATION p;\nCOPY buyer FROM stdin;\n70\ta\n%s\tb\n\\.\nCOMMIT;\n"
    assert.matches("line 5 of the script", moonshard(script:format "x", "run", "--skip-refused").stderr)
    script = script:format "71" .. "COPY (SELECT id FROM buyer WHERE id >= 70 ORDER BY 1) TO STDOUT"
    assert.equal("70\n71\n", moonshard(script, "run", "--skip-refused", "--format", "csv").stdout)
  end)

  it("may make one database, which the rules replace, and not a second", function()
    local outcome = moonshard("-- PostgreSQL database dump\nSET later_timeout = 0;\nCREATE DATABASE a;\n\\connect a\n"
      .. "CREATE DATABASE b;\n", "run", "--skip-refused")
    assert.equal(1, outcome.status)
    assert.matches("stdin:3: left out.*stdin:4: left out.*stdin:5: [^\n]*several databases", outcome.stderr)
  end)
end)
