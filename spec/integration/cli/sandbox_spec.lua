local process = require "spec.support.process"

local RULES = [[
schema: dump.sql
dataSources:
  main: {url: "jdbc:mysql://127.0.0.1:1/a"}
  copy: {url: "postgresql://127.0.0.1:1/a?sslmode=require"}
  ds_1: {url: "postgresql://127.0.0.1:1/b"}
rules:
- !READWRITE_SPLITTING
  dataSourceGroups: {ds_0: {writeDataSourceName: main, readDataSourceNames: [copy]}}
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t_${0..1}
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}
      tableStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}
  shardingAlgorithms: {two: {type: MOD, props: {sharding-count: 2}}}
]]

local DUMP = [[
\restrict abc
SET transaction_timeout = 0;
SELECT pg_catalog.set_config('search_path', '', false);
CREATE FUNCTION public.total() RETURNS bigint LANGUAGE sql AS $$ SELECT count(*) FROM public.t; $$;
CREATE TABLE public.t (id integer NOT NULL, body text);
--
-- Name: t; Type: TABLE
--
ALTER TABLE public.t OWNER TO app;
CREATE SEQUENCE public.t_id_seq AS integer; ALTER TABLE public.t_id_seq OWNER TO app;
ALTER SEQUENCE public.t_id_seq OWNED BY public.t.id;
ALTER TABLE ONLY public.t ALTER COLUMN id SET DEFAULT nextval('public.t_id_seq'::regclass);
CREATE PUBLICATION everything FOR ALL TABLES;
CREATE VIEW public.v AS SELECT id FROM public.t;
COPY public.t (id, body) FROM stdin;
1	it's\ta\\b;
2	\N
\.

SELECT pg_catalog.setval('public.t_id_seq', 2, true);
ALTER TABLE ONLY public.t ADD CONSTRAINT t_pkey PRIMARY KEY (id);
GRANT SELECT ON TABLE public.t TO reader;
]]

describe("moonshard lua --sandbox", function()
  local folder, rules
  before_each(function()
    folder = process.make_folder()
    process.run { "sh", "-c", 'chmod 755 "$1" && mkdir -m 1777 "$1/tmp"', "sh", folder }
    rules = process.write_file(folder .. "/rules.yaml", RULES)
    process.write_file(folder .. "/dump.sql", DUMP)
  end)
  after_each(function() process.remove_folder(folder) end)

  local function run(script)
    return process.run({ "env", "TMPDIR=" .. folder .. "/tmp", "build/moonshard", "lua", "--sandbox", rules, "-", rules,
      "--own" }, script)
  end
  local function left() return process.run({ "ls", "-A", folder .. "/tmp" }).stdout end

  it("loads a dump for rules with replicas and foreign URLs, and keeps a reload on the shards", function()
    local outcome = run [[
      local engine = assert(require("moonshard").load(arg[1]))
      assert(engine:reload())
      local rows = assert(engine:query "SELECT body FROM t ORDER BY id")
      local granted = assert(engine:query "SELECT has_table_privilege('reader', 't', 'SELECT') AS is")[1].is
      print(arg[2], #rows, rows[1].body, type(rows[2].body), granted)]]
    assert.same({ 0, "--own\t2\tit's\ta\\b;\tuserdata\ttrue\n" }, { outcome.status, outcome.stdout }, outcome.stderr)
    assert.matches("^moonshard: [^\n]*dump.sql:13: left out of the sandbox: [^\n]*\n$", outcome.stderr)
    assert.equal("", left())
  end)

  it("cleans up after a faulty schema or script", function()
    assert.matches("stdin:1: boom\n$", run('error "boom"').stderr)
    process.write_file(folder .. "/dump.sql", "-- one\n\nCREATE TABLE t (id nonsense);")
    assert.matches('^moonshard: [^\n]*dump.sql:3: type "nonsense" does not exist[^\n]*\n$', run("").stderr)
    assert.equal("", left())
  end)

  it("cleans up after being killed", function()
    local outcome = run [[
      print(os.execute('test -n "$(ls "$TMPDIR")"'))
      io.stdout:flush()
      os.execute("kill -KILL " .. io.open("/proc/self/stat"):read "*n")]]
    assert.same({ 137, true }, { outcome.status, outcome.stdout:find "^true" ~= nil or outcome.stdout == "0\n" })
    for _ = 1, 300 do
      if left() == "" then break end
      process.run { "sleep", "0.1" }
    end
    assert.equal("", left())
  end)
end)
