local Reader = require "moonshard.sql.script_reader"

-- A file that gives `size` bytes at a time, so that a cut falls at every place.
local function trickle(text, size)
  local at = 1
  return { read = function()
    local length = at == 1 and 8 or size
    at = at + length
    return at - length <= #text and text:sub(at - length, at - 1) or nil
  end }
end

local function items_of(source)
  local reader, found = Reader.new(source, "s.sql"), {}
  for item in reader.next, reader do
    local chunks = {}
    if item.kind == "copy_from" then reader:expect_rows() end
    for chunk in reader.rows, reader do chunks[#chunks + 1] = chunk end
    found[#found + 1] = { item.line, item.kind, item.sql, table.concat(chunks) }
  end
  return found
end

local function failure_of(text)
  local ok, failure = pcall(items_of, text)
  assert.is_false(ok)
  return failure.message
end

describe("the script reader", function()
  it("finds statements, commands and rows, wherever the input is cut", function()
    local script = table.concat({
      "\239\187\191\\restrict a'b", "-- it's; a comment", "SELECT $$;", "\\.", "COPY t FROM stdin;", "$$, E'\\';';;",
      "copy t (a)", "  from STDIN;", "it's\t\\\\.", "\\.5", "a\\.", "\\.",
      "COPY t FROM stdin; SELECT 2;", "\\.\r", "COPY (SELECT 'from stdin') TO stdout;", "COPY t FROM 'file';",
      "COPY t FROM stdin;", "last",
    }, "\n")
    local wanted = {
      { 1, "command", "\\restrict a'b", "" },
      { 3, "statement", "SELECT $$;\n\\.\nCOPY t FROM stdin;\n$$, E'\\';'", "" },
      { 7, "copy_from", "copy t (a)\n  from STDIN", "it's\t\\\\.\n\\.5\na\\.\n" },
      { 13, "copy_from", "COPY t FROM stdin", "" },
      { 14, "statement", "SELECT 2", "" },
      { 15, "copy_to", "COPY (SELECT 'from stdin') TO stdout", "" },
      { 16, "statement", "COPY t FROM 'file'", "" },
      { 17, "copy_from", "COPY t FROM stdin", "last" },
    }
    assert.same(wanted, items_of(script))
    for size = 1, 40 do assert.same(wanted, items_of(trickle(script, size))) end
  end)

  it("keeps a hint that comes before a statement", function()
    local hinted = "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_1 */\nDELETE FROM t"
    assert.same({ { 1, "statement", "SELECT 1", "" }, { 2, "statement", hinted, "" } },
      items_of("/* no hint */ SELECT 1;" .. hinted))
  end)

  it("takes an end marker with no line break after it", function()
    assert.same({ { 1, "copy_from", "COPY t FROM stdin", "1\n" } }, items_of "COPY t FROM stdin;\n1\n\\.")
  end)

  it("fails on a dump that ends anywhere before its closing comment", function()
    local start = "--\n-- PostgreSQL database dump\n--\n"
    local body = "SET a = 1;\nCOPY t FROM stdin;\n1\n2\n\\.\nSELECT 12;\n"
    for length = 0, #body do assert.matches("the dump is cut short", failure_of(start .. body:sub(1, length))) end
    assert.equal(3, #items_of(start .. body .. "--\n-- PostgreSQL database dump complete\n--\n"))
  end)

  it("names the way out for what is not a script", function()
    assert.matches("pg_restore %-f %-", failure_of "PGDMP\1\14")
    assert.matches("^s.sql:1: the lines end in CR alone", failure_of "\\restrict a\rSELECT 1;\r")
    assert.matches("^s.sql:2: [^\n]*NUL", failure_of "SELECT\n'\0'; SELECT 2;")
    assert.matches("gunzip", failure_of "\31\139\8")
    assert.matches("UTF%-16", failure_of "\255\254S\0")
  end)
end)
