-- Writes the first inputs of one fuzz target into a folder. Usage: seeds.lua TARGET FOLDER
local STATEMENTS = {
  "SELECT a, -1, 2.5e3, 'x''y', E'\\n\\u00e9\\x41\\101', $q$ $ $q$ FROM t WHERE b IN (1, -2, $1, NULL) ORDER BY 1",
  "INSERT INTO \"t\"\"x\" (a, b) VALUES (1, 'a'), ($2, DEFAULT), (true, $2) RETURNING t.*; ;",
  "SELECT U&'\\0041' UESCAPE '!', U&\"a\", B'01', X'1f', N'n', 'a' -- c\n 'b' /* x /* y */ */ , a[1:2]::int[]",
  "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN 1 <=- 2 THEN .5 END; END; SELECT f(a := 1.)",
  "UPDATE t SET at = '2024-02-29 12:00:00.5+05:30' WHERE u = '{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}' AND n = ' 12 '",
  "SELECT e, u, b, & 1 . $1 'é' \"q\" $$a$$ : = --\n / * - @ e5",
}

local function int32(n)
  return string.char(0, 0, math.floor(n / 256), n % 256)
end

local function message(kind, body)
  return kind .. int32(#body + 4) .. body
end

local seeds = {}

function seeds.shape()
  return STATEMENTS
end

function seeds.splice()
  local list = {}
  for i, sql in ipairs(STATEMENTS) do list[i] = sql .. "\0\1\9\3\4\1\2\8\7\6\5\20\11\13" end
  return list
end

function seeds.wire()
  local column = "a\0" .. ("\0"):rep(6) .. int32(23) .. "\0\4" .. int32(0) .. "\0\0"
  local row = message("D", "\0\2" .. int32(2) .. '"1' .. "\255\255\255\255")
  return {
    "\2" .. message("t", "\0\1" .. int32(23)) .. message("T", "\0\2" .. column .. column) .. message("2", "")
      .. row .. row .. message("C", "SELECT 2\0") .. message("Z", "I"),
    "\5-9223372036854775808\n\n0\n9223372036854775807",
    "\9-Infinity\n-1.50\n0.000\n1e-05\n1.5e+300\nInfinity\nNaN",
    "\13-infinity\n0044-03-15 BC\n2024-02-29 12:00:00.5+05:30:15\n294276-12-31 23:59:59\ninfinity",
  }
end

function seeds.binary()
  local binary, list = require "moonshard.ffi.binary", {}
  for oid, text in pairs {
    [1000] = "{t,NULL}", [1001] = [[{"\\x00ff"}]], [1009] = [[[0:1][1:1]={{"a\"b"},{c}}]], [1016] = "{-7}",
    [1022] = "{1e-05}", [1182] = '{"0044-03-15 BC"}', [1184] = "2024-02-29 12:00:00.5+05:30:15", [3802] = "[1]",
    [1186] = "1 year -2 days +03:04:05.6", [1266] = "24:00:00-01", [1700] = "-12345.00670", [2950] = ("0f"):rep(16),
  } do
    for _, form in ipairs { text, assert(binary.from_text(oid, text)), message("D", "\0\1" .. int32(#text) .. text) } do
      list[#list + 1] = string.char(math.floor(oid / 256), oid % 256) .. form
    end
  end
  return list
end

function seeds.frontend()
  local values = "\0\1\0\1\0\2" .. int32(2) .. "ab\255\255\255\255"
  return {
    message("P", "s\0SELECT $1\0\0\1" .. int32(23)) .. message("B", "p\0s\0" .. values .. "\0\1\0\0")
      .. message("D", "Pp\0") .. message("E", "p\0" .. int32(5)) .. message("C", "Ss\0") .. message("S", ""),
    message("Q", "COPY t FROM STDIN\0") .. message("d", "1\n") .. message("c", "") .. message("f", "no\0"),
    message("F", int32(1) .. values .. "\0\0") .. message("H", "") .. message("p", "x") .. message("X", ""),
    message("", "\0\3\0\0user\0app\0options\0\0\0"),
    message("", "\4\210\22\47"),
  }
end

function seeds.split()
  return {
    "\0\2" .. "1\ta\\tb\\101\\x42\t\\N\n2\t-7\t\\\n\n\\.\n",
    "\1\0" .. 'id,note\r\n"a\n""b""",12\r\n,""\r\n',
    "\2\4" .. "'a\\'b';-\r3;4\r",
    "\3\1" .. "PGCOPY\n\255\r\n\0" .. ("\0"):rep(8) .. "\0\2\255\255\255\255\0\0\0\2\0\7\255\255",
  }
end

function seeds.values()
  return {
    [[ {"a": [1, -0.5e+3, 0.30000000000000004, 12345678901234567890, true, false, null], "\u00e9\ud83d\ude00\n": {} }]],
    [[[0:1][1:2]={{1,NULL},{"a\"b",-7}}]], "{}",
  }
end

function seeds.yaml()
  local file = assert(io.open "rules/orders/rules.yaml")
  local rules = file:read "*a"
  file:close()
  return { rules, '%YAML 1.1\n--- !A\na: &x [1, {b: "\\0\\u00e9"}]\n<<: *x\n? c\n: |+\n  d\n...\n--- >\n e' }
end

local target, folder = ...
for i, seed in ipairs(seeds[target]()) do
  local file = assert(io.open(("%s/seed-%d"):format(folder, i), "wb"))
  assert(file:write(seed))
  file:close()
end
