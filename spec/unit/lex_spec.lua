local parse = require "moonshard.ffi.parse"
local reference = require "spec.support.scanner"
local shape = require "moonshard.ffi.shape"

local FRAGMENTS = {
  " ", " ", "\n", "\r", "\t", "\f", "\v", "a", "e", "E", "b", "x", "n", "u", "U&", "_", "é", "表", "not", "1", "0", "42",
  "99999999999", ".", "..", "1.", ".5", "e3", "e+", "e-2", "$", "$1", "$$", "$a$", "$é1$", "$$a$$", "'", "''", "'a'",
  "'\n'", "E'", "\\", "\\'", "\\\\", "\\u00e9", '"', '"a"', '""', "/*", "*/", "/**/", "--", "+", "-", "*", "/", "<",
  ">", "=", "!", "~", "@", "#", "%", "^", "&", "|", "`", "?", ":", "::", ",", ";", "(", ")", "[", "]", "{",
}

local function kind_of_code(examples)
  local kinds = {}
  for kind, text in pairs(examples) do
    for _, token in ipairs(reference(text)) do kinds[token.code] = kind end
  end
  return kinds
end

local KINDS = kind_of_code {
  word = "a", quoted = 'U&"a"', number = "1 1.5", string = "'a' B'1' X'1' U&'a'", param = "$1", comment = "/**/ --",
  operator = "+ - * / % ^ < > = <= >= <> => := .. @@", junk = "$ \\ {",
}

local function expected_tokens(text, tokens)
  local lines = {}
  for _, token in ipairs(tokens) do
    local source = text:sub(token.start + 1, token.stop)
    local kind = token.keyword and "word" or KINDS[token.code] or source
    if source:find '^"' then kind = "quoted" end
    -- The reference gives no end for the U& forms.
    local stop = text:find("^[uU]&['\"]", token.start + 1) and "?" or token.stop
    lines[#lines + 1] = ("%04d-%s %s"):format(token.start, stop, kind)
  end
  return table.concat(lines, ", ")
end

local function actual_tokens(text)
  local tokens, lines = parse.tokens(text), {}
  for i = 1, tokens.n do
    local stop = text:find("^[uU]&['\"]", tokens.start[i] + 1) and "?" or tokens.stop[i]
    lines[i] = ("%04d-%s %s"):format(tokens.start[i], stop, tokens.kind[i])
  end
  for k = 1, shape.state.slot_count do
    local slot = shape.state.slots[k]
    if slot.kind == shape.COMMENT then lines[#lines + 1] = ("%04d-%d comment"):format(slot.start, slot.stop) end
  end
  table.sort(lines)
  return table.concat(lines, ", ")
end

local function spellings(text)
  local tokens, found = parse.tokens(text), {}
  for i = 1, tokens.n do found[i] = text:sub(tokens.start[i] + 1, tokens.stop[i]) end
  return found
end

describe("the lexer", function()
  it("agrees with libpg_query's scanner on random text", function()
    math.randomseed(15)
    local compared, rejected = 0, 0
    for _ = 1, 40000 do
      local parts = {}
      for i = 1, math.random(9) do parts[i] = FRAGMENTS[math.random(#FRAGMENTS)] end
      local text = table.concat(parts)
      local tokens = reference(text)
      local scanned, actual = pcall(actual_tokens, text)
      -- Unlike PostgreSQL, the reference does not continue a string past a comment.
      local comparable = not text:find "'%s*%-%-.*[\r\n]%s*'" and (scanned or actual.sqlstate ~= "42P02")
      -- The lexer reads what 16 and 17 added: 1_000, 0x10, and a vertical tab as a blank.
      if parse.version < 17 and (text:find "%d_%d" or text:find "0[xb]" or text:find "\v") then comparable = false end
      -- Unlike PostgreSQL, libpg_query 17 lets a name follow a parameter.
      if parse.version > 15 and text:find "%$%d+[%a_\128-\255]" then comparable = false end
      -- To 17, 1e3$1 is one bad token, not a number and a parameter. Neither can stand in a statement.
      if parse.version > 15 and text:find "[%d.][eE_][%d_eE]+%$" then comparable = false end
      if comparable and tokens then
        compared = compared + 1
        local expected = expected_tokens(text, tokens)
        if expected ~= actual then assert.equal(expected, actual, ("%q"):format(text)) end
      elseif comparable then
        rejected = rejected + 1
        -- Bad escapes and empty names are left to the parser.
        if scanned and not actual:find "junk" then assert(text:find "[eE]'.*\\" or text:find '""', text) end
      end
    end
    assert.is_true(compared > 15000 and rejected > 5000)
  end)

  it("reads the numbers of PostgreSQL 16, whatever the grammar", function()
    for text, value in pairs { ["1_001"] = 1001, ["0x10"] = 16, ["0XfF_ff"] = 65535, ["0o_17"] = 15, ["0b101"] = 5 } do
      local target = parse.statement("SELECT " .. text)[1].stmt.SelectStmt.targetList[1].ResTarget
      assert.same({ value, shape.INTEGER, value }, { target.val.A_Const.ival.ival, shape.cell(0) })
    end
    shape.scan "0x7FFFFFFFFFFFFFFF, 0x10000000000000001"
    assert.is_true(select(2, shape.cell(0)) == 0x7FFFFFFFFFFFFFFFLL)
    assert.equal(shape.DECIMAL, (shape.cell(1)))
    assert.same({ "1_0.2_5e1_0", "a" }, spellings "1_0.2_5e1_0\va")
    for text in ("1_ 1__0 1._5 0x 0x_ 0x1g 0b12 0o8 1e_1"):gmatch "%S+" do
      assert.same({ "junk" }, parse.tokens(text).kind, text)
    end
  end)

  it("ends operators, numbers and strings where PostgreSQL does", function()
    assert.same({ "a", "*", "-", "+", "b", "@-", "c", "<", "d" }, spellings "a*-+b@-c<--x\rd")
    assert.same({ "1", "..", "2", "1.e3", ".5", "a$1$" }, spellings "1..2 1.e3.5 a$1$")
    assert.same({ "'a' --c\n --d\r'b'", "'c'", "'d'" }, spellings "'a' --c\n --d\r'b' 'c' /**/\n'd'")
    assert.same({ "U&'a''b'", 'u&"c""d"', "B'1'", "'0'", "N", "'e'" }, spellings [[U&'a''b' u&"c""d" B'1''0' N'e']])
  end)
end)
