local schema_file = require "moonshard.catalog.schema_file"

local function failure_of(...)
  local ok, failure = pcall(...)
  assert.is_false(ok)
  return failure
end

describe("a schema file", function()
  it("may come from pg_dump, with a BOM and CRLF", function()
    local found = schema_file.parse("\239\187\191" .. table.concat({
      "\\restrict abc",
      "SELECT pg_catalog.set_config('search_path', '', false);",
      "CREATE TABLE public.t (id integer NOT NULL, note character varying(5));",
      "CREATE TABLE s.u (id integer);",
      "COPY public.t (id, note) FROM stdin;",
      "1\tit's",
      "\\.",
      "ALTER TABLE ONLY public.t ADD CONSTRAINT t_pkey PRIMARY KEY (id);",
      "CREATE TABLE old (a int); DROP TABLE old;",
      "CREATE AGGREGATE public.product(int) (sfunc = int4mul, stype = int);",
    }, "\r\n"), "dump.sql")
    assert.same({ "id" }, found:get(nil, "t").primary_key)
    assert.equal("t", found:index(nil, "t_pkey"))
    assert.equal("s", found:get("s", "u").schema)
    assert.is_nil(found:get(nil, "u"))
    assert.is_nil(found:get(nil, "old"))
    assert.is_true(found:routine("product").aggregate)
  end)

  it("says on which line it is wrong", function()
    local failure = failure_of(schema_file.parse, "-- é\nSELECT 1;\nCREATE TABLE t (\n  a int,,\n);", "s.sql")
    assert.equal("F0000", failure.sqlstate)
    assert.matches("^s.sql:4: syntax error", failure.message)
    assert.matches("^s.sql:2: ", failure_of(schema_file.parse, "SELECT 1;\nSELECT 'a", "s.sql").message)
    assert.equal("F0000", failure_of(schema_file.load, "spec/missing.sql").sqlstate)
  end)
end)
