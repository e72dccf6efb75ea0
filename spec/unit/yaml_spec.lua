local yaml = require "moonshard.ffi.yaml"

local function plain(node)
  if node.text then return node.text end
  local value = {}
  for i, item in ipairs(node.items or {}) do value[i] = plain(item) end
  for _, entry in ipairs(node.entries or {}) do value[entry.key] = plain(entry.value) end
  return value
end

local function read(text)
  local root, problems = yaml.parse(text)
  assert.same({}, problems)
  return root
end

local function assert_problem(text, line, part)
  local _, problems = yaml.parse(text)
  assert.equal(1, #problems)
  assert.matches(part, problems[1].message, 1, true)
  assert.equal(line, problems[1].line)
end

describe("yaml", function()
  it("leaves scalars as text", function()
    assert.same({ "0123", "no", "1e3", "x\0y" }, plain(read '[0123, no, 1e3, "x\\0y"]'))
  end)

  it("tells an unquoted null from text", function()
    local nulls = {}
    local root = read "- ~\n- null\n-\n- ''\n- 'null'\n- !!str null"
    for i, item in ipairs(root.items) do nulls[i] = item.null == true end
    assert.same({ true, true, true, false, false, false }, nulls)
    assert.is_true(read("# nothing\n").null)
  end)

  it("keeps tags, lines and key order, with a BOM and CRLF", function()
    local root = read "\239\187\191z: 1\r\n\r\na:\r\n- !SHARDING\r\n  b: c\r\n- !SINGLE\r\n"
    local first, second = unpack(root.entries)
    assert.same({ "z", 1, "a", 3 }, { first.key, first.line, second.key, second.line })
    local items = root.entries[2].value.items
    assert.same({ "!SHARDING", 4, "!SINGLE", 6 }, { items[1].tag, items[1].line, items[2].tag, items[2].line })
    assert.same({ b = "c" }, plain(items[1]))
  end)

  it("merges with own keys first, then earlier maps", function()
    local root = read "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}\nd: {<<: *b}"
    assert.same({ x = "3", y = "1", z = "2" }, plain(root).c)
    assert.same({ y = "2", z = "2" }, plain(root).d)
  end)

  it("reports faults with their lines", function()
    assert_problem("a: 1\nb: 2\na: 3", 3, 'duplicate key "a" (first on line 1)')
    assert_problem("a: 1\n<<: 2", 2, "<< takes a map")
    assert_problem("a: 1\n[b]: 2", 2, "a key must be text")
    assert_problem("a: 1\nb: *c", 2, "no earlier anchor")
    assert_problem("a: &a [*a]", 1, "no earlier anchor")
    assert_problem("a: 1\nb: c: d", 2, "invalid YAML")
    assert_problem("a: 1\nb: 2\nc: \255", 3, "invalid YAML")
    assert_problem("a: 1\n---\nb: 2", 3, "second YAML document")
    assert.same({ a = "1" }, plain(read "---\na: 1\n---\n"))
  end)

  it("bounds depth, also through aliases", function()
    assert.equal(yaml.MAX_DEPTH, read(("["):rep(yaml.MAX_DEPTH) .. ("]"):rep(yaml.MAX_DEPTH)).height)
    assert_problem(("["):rep(100000), 1, "nested deeper")
    local open, close = ("["):rep(40), ("]"):rep(40)
    assert_problem("a: &a " .. open .. close .. "\nb: " .. open .. "*a" .. close, 2, "nested deeper")
  end)

  it("bounds size, also through aliases", function()
    local lines = { "a0: &a0 x" }
    for i = 1, 10 do lines[i + 1] = ("a%d: &a%d [%s]"):format(i, i, ("*a" .. i - 1):rep(10, ",")) end
    assert_problem(table.concat(lines, "\n"), 7, "with aliases expanded")
    assert_problem((" "):rep(yaml.MAX_BYTES + 1), 1, "larger than")
  end)
end)
