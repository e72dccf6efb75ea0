local parse = require "moonshard.ffi.parse"
local shape = require "moonshard.ffi.shape"

local state = shape.state

local function slots(text)
  shape.scan(text)
  local found = {}
  for k = 1, state.slot_count do found[k] = shape.slot_text(k) end
  return found
end

local function value_of(literal)
  shape.scan("SELECT a IN (" .. literal .. ")")
  return (select(2, shape.cell(0)))
end

local function statements(text)
  local found = {}
  for i, span in ipairs(shape.split(text)) do found[i] = text:sub(span.start + 1, span.stop) end
  return found
end

local function failure(text)
  local ok, caught = pcall(shape.scan, text)
  assert.is_false(ok)
  return caught
end

describe("a shape's key", function()
  it("is shared within each group and by no two groups", function()
    local groups = {
      { "1", "2147483647", "000000000000000000000007" }, { "2147483648" }, { "2147483649", "9223372036854775807" },
      { "9223372036854775808" }, { "9223372036854775809", "18446744073709551617", "1.5", "1e3" },
      { "'a'", "E'\\''", "$x$'$x$", "'a'\n'b'" }, { "$1", "$7" }, { "1a" }, { "2a" }, { "$1a" }, { "1 a" },
      { "$1, $2", "$2, $1" }, { "$1, $1, $2" }, { "$1, $2, $2" }, { "/*a*/", "/*/*b*/*/", "--c" },
      { "N'a'" }, { "N'b'" }, { "B'1'" }, { "B'0'" }, { "U&'a'" }, { "U&'b'" },
      { [[U&"!0061" UESCAPE '!']] }, { [[U&"!0061" UESCAPE '#']] }, { "a::float (24)" }, { "a::float (25)" },
      { "a IN (1)", "a IN (1, -2147483648,3)" }, { "a IN (2147483648)", "a IN (-9223372036854775808)" },
      { "a IN (1, 'b')", "a IN ('b', 1, 2)" }, { "a IN (1, NULL)" }, { "a IN ((1))" },
      { "a IN ((1, 'b'))", "a IN ((1,'b'), (2,'c'))" }, { "a IN (('b', 1))" }, { "a IN ((1, 2, 3))" },
    }
    local group_of = {}
    for _, group in ipairs(groups) do
      local key = shape.scan("SELECT " .. group[1])
      assert.is_nil(group_of[key], group[1])
      group_of[key] = group
      for _, text in ipairs(group) do assert.equal(key, shape.scan("SELECT " .. text), text) end
    end
  end)

  it("is equal only for equal trees, up to constants", function()
    local templates = {
      "SELECT ? FROM t WHERE a = ? AND b IN (#)", "INSERT INTO t VALUES (#), (#)",
      "SELECT -?, a::float(?), ARRAY[#]", "SELECT ??", "SELECT ?\n?",
      "SELECT (a, b) IN ((#)) ORDER BY ? LIMIT ?", "SELECT s.in(#), s.values(#), t.array[?]",
      [[SELECT U&"!0061" UESCAPE ?]], "SELECT n?, date ?", "UPDATE t SET a = ? WHERE b NOT IN (#)",
    }
    local literals = {
      "1", "30", "-4", "2147483648", "1.5", "'!'", "'#'", "E'\\n'", "$$d$$", "$1", "$2", "NULL", "a", "/*c*/",
      "1a", "B'1'",
    }
    local function literal() return literals[math.random(#literals)] end
    local function list() return math.random(2) == 1 and literal() or literal() .. ", " .. literal() end
    local function outline(node)
      if type(node) ~= "table" then return tostring(node) end
      if node.A_Const or node.ParamRef then return "constant" end
      local fields = {}
      for name, child in pairs(node) do
        if name ~= "location" then fields[#fields + 1] = name .. "=" .. outline(child) end
      end
      table.sort(fields)
      return "{" .. table.concat(fields, ",") .. "}"
    end
    math.randomseed(2)
    local outlines, repeats = {}, 0
    for _ = 1, 8000 do
      local text = templates[math.random(#templates)]:gsub("[?#]", function(hole)
        return hole == "?" and literal() or list()
      end)
      local scanned, key = pcall(shape.scan, text)
      if scanned then
        local parsed, stmts = pcall(parse.statement, text)
        -- The grammar also checks some constants, such as UESCAPE's; those are in the key.
        local found = parsed and outline(stmts) or "rejected"
        if outlines[key] then
          repeats = repeats + 1
          assert.equal(outlines[key], found, text)
        end
        outlines[key] = found
      end
    end
    assert.is_true(repeats > 2000)
  end)
end)

describe("slots", function()
  it("cover literals and comments, after an empty sentinel", function()
    assert.same({ "1", "'a'", "/*c*/", "$2", "2.5", "--d" }, slots "SELECT -1, 'a' /*c*/, $2, NULL, 2.5 --d")
    assert.same({ 0, 0, 2, false }, { state.slots[0].start, state.slots[0].stop, state.max_param, state.params_repeat })
    assert.same({ shape.PARAM, 2 }, { shape.cell(state.slots[4].first_cell) })
  end)

  it("collapse lists of simple items", function()
    assert.same({ "1, -2.5, null", "'a',TRUE" }, slots "SELECT a IN ( 1, -2.5, null ), ARRAY['a',TRUE]")
    assert.same({ "(1, $1), (DEFAULT, 'b')", "--c" }, slots "INSERT INTO t VALUES (1, $1), (DEFAULT, 'b') --c")
    local list = state.slots[1]
    local item = state.items[list.first_item + 1]
    assert.same({ shape.LIST, 2, 2, 30, 44 }, { list.kind, list.count, list.arity, item.start, item.stop })
    assert.same({ shape.DEFAULT }, { shape.cell(list.first_cell + 2) })
  end)

  it("read the integers of a list alike, however it is spaced", function()
    local function read(items, separator)
      local found = { key = shape.scan("SELECT a IN (" .. table.concat(items, separator) .. ")") }
      assert.equal(#items, state.slots[1].count)
      for i = 1, #items do found[i] = { state.cells[i - 1].kind, tostring((select(2, shape.cell(i - 1)))) } end
      return found
    end
    for _, item in ipairs({
      "0", "007", "2147483647", "2147483648", "999999999999999999", "9223372036854775807", "9223372036854775808",
      "18446744073709551617", "1.5", "1e3", "-4", "NULL",
    }) do
      local items = { "1", "2", item, "3", "4" }
      for _, separator in ipairs({ ",", ", ", ",\n" }) do assert.same(read(items, " , "), read(items, separator)) end
    end
  end)

  it("collapse all of a list or none", function()
    for _, text in ipairs {
      "SELECT a IN (1, 2, b)", "SELECT a IN (1, - 2)", "SELECT a IN (1, 2::int)", "SELECT a IN ((1), 2)",
      "SELECT ARRAY[(1, 2)]", "VALUES (1), (2, a)", "VALUES (1), (2), (a)", "SELECT s.in(1, 2)",
      "SELECT; CREATE TABLE p PARTITION OF t FOR VALUES IN (1, 2)", shape.OPEN_LISTS .. "SELECT a IN (1, 2)",
    } do
      assert.same({ "1", "2" }, slots(text), text)
      assert.equal(2, state.cell_count)
    end
    assert.same({ "1", "/**/", "2" }, slots "VALUES (1) /**/, (2)")
    assert.same({ "$1", "$2", "3, 4", "$1" }, slots "SELECT a IN ($1, $2), b IN (3, 4), $1")
    assert.is_true(state.params_repeat)
  end)

  it("hold 100,000 items, whose memory is given back afterwards", function()
    local key = shape.scan("VALUES " .. ("(1, 'a'), "):rep(99999) .. "(2, 'z')")
    assert.equal(100000, state.slots[1].count)
    assert.same({ shape.STRING, "z" }, { shape.cell(199999) })
    assert.equal(key, shape.scan "VALUES (1, 'a')")
    assert.is_true(state.cell_memory.capacity < 4096)
  end)

  it("come back with ensure, even after a failed scan", function()
    shape.scan "SELECT 1"
    failure "SELECT 2, '"
    shape.ensure "SELECT 1"
    assert.equal("1", shape.slot_text(1))
    assert.has_error(function() shape.cell(1) end)
  end)
end)

describe("a cell's value", function()
  it("keeps every digit", function()
    assert.equal("9.007199254741e+15", tostring(value_of "9007199254740992"))
    assert.equal("-9007199254740993LL", tostring(value_of "-9007199254740993"))
    assert.equal("-9223372036854775808LL", tostring(value_of "-9223372036854775808"))
    assert.equal("9223372036854775808", value_of "9223372036854775808")
    assert.equal("-1.50e3", value_of "-1.50e3")
  end)

  it("is the string that PostgreSQL's parser reads, or nil where that fails", function()
    local pieces = {
      "a", "é", "''", "\\\\", "\\'", "\\n", "\\b", "\\q", "\\é", "\\1", "\\101", "\\400", "\\8", "\\x", "\\x4", "\\xc3",
      "\\xa9", "\\0", "\\u00e9", "\\u12", "\\u0000", "\\ud83d", "\\ude00", "\\ud83d\\ude00", "\\U0001F600",
      "\\U00110000", "'\n'", "' --c'\r '", "1", "$",
    }
    math.randomseed(3)
    local decoded, rejected = 0, 0
    for _ = 1, 5000 do
      local body = ""
      for _ = 1, math.random(0, 3) do body = body .. pieces[math.random(#pieces)] end
      local form = ({ "E'%s'", "e'%s'", "'%s'", "$q$%s$q$" })[math.random(4)]
      if form ~= "'%s'" or not body:find "\\'" then
        local literal = form:format(body)
        local ok, stmts = pcall(parse.statement, "SELECT " .. literal)
        local expected = ok and stmts[1].stmt.SelectStmt.targetList[1].ResTarget.val.A_Const.sval.sval or nil
        assert.equal(expected, value_of(literal), literal)
        decoded, rejected = decoded + (ok and 1 or 0), rejected + (ok and 0 or 1)
      end
    end
    assert.is_true(decoded > 3000 and rejected > 500)
  end)
end)

describe("splitting", function()
  it("skips empty statements and semicolons that separate nothing", function()
    assert.same({}, statements " ; /*c*/ ;; --d")
    assert.same({ "/*h*/ SELECT ';'", "a (b; c) --d" }, statements "; /*h*/ SELECT ';' ;a (b; c) --d\n")
    assert.equal(2, state.statements)
  end)

  it("keeps a routine's body whole", function()
    local routine = "CREATE OR REPLACE FUNCTION f() BEGIN ATOMIC SELECT CASE WHEN a THEN 1 END; SELECT 2; END"
    assert.same({ "BEGIN", routine, "END" }, statements("BEGIN; " .. routine .. "; END"))
    assert.equal(2, #statements "CREATE PROCEDURE p() BEGIN ATOMIC END; SELECT 1")
    assert.equal(2, #statements "CREATE VIEW v AS SELECT begin atomic FROM t; SELECT 1")
  end)
end)

describe("a scan", function()
  it("rejects what is not UTF-8 text, wherever it lies", function()
    for _, bad in ipairs { "\0", "\128", "\192\128", "\224\128\128", "\237\160\128", "\244\144\128\128", "\226\130" } do
      for before = 0, 17 do
        for after = 0, 9 do assert.equal("22021", failure(("a"):rep(before) .. bad .. ("b"):rep(after)).sqlstate) end
      end
    end
    assert.same({ "'é表\240\159\152\128'" }, slots "SELECT 'é表\240\159\152\128'")
  end)

  it("says what is unterminated, and where", function()
    for open, what in pairs {
      ["'a"] = "quoted string", ["E'a\\'"] = "quoted string", ['"a""'] = "quoted identifier",
      ["/*/**/"] = "/* comment", ["$a$b$A$"] = "dollar-quoted string", ["b'1"] = "bit string literal",
    } do
      local message = ('unterminated %s at or near "%s"'):format(what, open)
      assert.same({ sqlstate = "42601", message = message, position = 3 }, failure("é " .. open))
    end
  end)

  it("rejects parameters that cannot be bound", function()
    for _, param in ipairs { "$0", "$65536", "$4294967297", "$99999999999999999999999" } do
      assert.equal("42P02", failure("SELECT " .. param).sqlstate)
    end
  end)
end)
