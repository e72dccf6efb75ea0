local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local terminal = require "moonshard.cli.terminal"

local RULES = [[
dataSources: {ds_0: {url: "%s"}, ds_1: {url: "%s"}}
rules:
- !SHARDING
  tables:
    t: {actualDataNodes: "ds_${0..1}.t", databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: two}}}
  shardingAlgorithms: {two: {type: MOD, props: {sharding-count: 2}}}
]]

describe("the shell's \\copy", function()
  local folder, rules
  local function shell(text) return process.run({ "build/moonshard", "shell", rules }, (text:gsub("DIR", folder))) end

  setup(function()
    local server = postgres.shared()
    folder = process.make_folder()
    rules = process.write_file(folder .. "/r.yaml",
      RULES:format(server:url(server:fresh_database()), server:url(server:fresh_database())))
  end)
  teardown(function() process.remove_folder(folder) end)

  it("writes a file or standard output, and keeps the file if the statement is wrong", function()
    local outcome = shell [[
CREATE TABLE t (id int PRIMARY KEY, "to" text);
INSERT INTO t VALUES (1, 'a,b'), (2, ' from x');
\copy (SELECT id, "to" FROM t WHERE "to" <> ') to x' ORDER BY id) TO 'DIR/it''s here.csv' csv header;
\copy missing to 'DIR/it''s here.csv'
\copy (SELECT max(id) FROM t) to stdout
\copy t to DIR/none/x
\copy t to program 'cat'
\copy t
]]
    assert.same({ "CREATE TABLE\nINSERT 0 2\nCOPY 2\n2\n", 1 }, { outcome.stdout, outcome.status }, outcome.stderr)
    assert.equal('id,to\n1,"a,b"\n2, from x\n', terminal.read(folder .. "/it's here.csv"))
    assert.matches("stdin:4: .*missing.*stdin:6: cannot open.*stdin:7: .*no program.*stdin:8: expected", outcome.stderr)
  end)

  it("reads a file or the lines that follow, and never takes those for SQL", function()
    process.write_file(folder .. "/in.csv", "\u{FEFF}id,to\r\n11,\"x\"\r\n12,y\r\n")
    local outcome = shell [[
CREATE TABLE IF NOT EXISTS t (id int PRIMARY KEY, "to" text);
\copy t (id, "to") from DIR/in.csv with (format csv, header)
\copy t (id) from stdin
13
\.
\copy missing from stdin
DROP TABLE t;
\.
\copy t from DIR
\copy t (id) from stdin
14
fifteen
\.
\copy (SELECT id FROM t WHERE id > 10 ORDER BY id) to stdout
]]
    assert.equal("CREATE TABLE\nCOPY 2\nCOPY 1\n11\n12\n13\n", outcome.stdout, outcome.stderr)
    assert.matches("missing.*cannot read.*line 2", outcome.stderr)
  end)
end)
