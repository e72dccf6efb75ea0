local parse = require "moonshard.ffi.parse"
local shape = require "moonshard.ffi.shape"
local splice = require "moonshard.ffi.splice"

local function join(pieces)
  splice.begin(false)
  for _, piece in ipairs(pieces) do splice.text(piece) end
  return (splice.finish())
end

describe("splicing", function()
  it("replaces one span", function()
    shape.scan 'SELECT*FROM"t"WHERE a=$2'
    assert.equal("SELECT*FROM t_0 WHERE a=$2", splice.replace(11, 14, "t_0"))
    assert.equal('SELECT*FROM"T_0"WHERE a=$2', splice.replace(11, 14, '"T_0"'))
    assert.equal("SELECT*FROM WHERE a=$2", splice.replace(11, 14, ""))
    assert.equal("", splice.replace(0, 24, ""))
  end)

  it("picks items and renumbers parameters by first use", function()
    local text = "INSERT INTO t VALUES ($1, 'a'), ($2, '$1'),($3, $4) RETURNING $5"
    shape.scan(text)
    local list = shape.state.slots[1]
    local function build(renumber, chosen)
      splice.begin(renumber)
      splice.copy(0, list.start)
      splice.items(1, chosen)
      splice.copy(list.stop, #text)
      for _ = 1, 2 do
        splice.text "+"
        splice.param(70000)
      end
      return { splice.finish() }
    end
    assert.same({ "INSERT INTO t VALUES ($1, $2), ($3, '$1') RETURNING $4+$5+$5", { 3, 4, 2, 5, 70000 } },
      build(true, { 2, 1 }))
    assert.same({ "INSERT INTO t VALUES ($1, 'a') RETURNING $2+$3+$3", { 1, 5, 70000 } }, build(true, { 0 }))
    assert.same({ "INSERT INTO t VALUES ($3, $4) RETURNING $5+$70000+$70000" }, build(false, { 2 }))
  end)

  it("forgets the last build's numbers", function()
    for _, text in ipairs { "SELECT $2, $3, $2", "SELECT $3, $2, $3" } do
      shape.scan(text)
      splice.begin(true)
      splice.copy(0, #text)
      assert.equal("SELECT $1, $2, $1", (splice.finish()))
    end
  end)

  it("never fuses two tokens", function()
    local tokens = {
      "a", "t_0", "e", "N", "x", "u", "é", "1", "1.", ".5", "1e3", "$1", "'a'", "E'a'", "$$a$$", '"a"', "-", "+",
      "*", "/", "&", "=", "!=", ".", ":", "::", "(", ",",
    }
    for _, a in ipairs(tokens) do
      for _, b in ipairs(tokens) do
        for _, c in ipairs(tokens) do
          local text = join { a, b, c }
          local found, spelled = parse.tokens(text), {}
          for i = 1, found.n do spelled[i] = text:sub(found.start[i] + 1, found.stop[i]) end
          if table.concat(spelled, " ") ~= a .. " " .. b .. " " .. c then assert.same({ a, b, c }, spelled, text) end
        end
      end
    end
  end)

  it("keeps a number with underscores apart from a dot", function()
    assert.equal("1_000 .a", join { "1_000", ".", "a" })
    assert.equal("1_000. e1", join { "1_000.", "e1" })
    assert.equal("_1.a", join { "_1", ".", "a" })
  end)

  it("adds no space where none is needed", function()
    assert.equal("t_0.id=date'x'::t", join { "t_0", ".", "id", "=", "date", "'x'", "::", "t" })
    shape.scan "SELECT a=-1"
    splice.begin(false)
    splice.copy(0, 9)
    splice.copy(9, 11)
    assert.equal("SELECT a=-1", (splice.finish()))
  end)

  it("ends a copied line comment before going on", function()
    shape.scan "SELECT 1 --c"
    assert.equal("SELECT 1 --c\n LIMIT 1", splice.replace(12, 12, " LIMIT 1"))
    shape.scan "SELECT 1 --c\n"
    assert.equal("SELECT 1 --c\nLIMIT 1", splice.replace(13, 13, "LIMIT 1"))
  end)

  it("raises on a span or item that the text lacks", function()
    shape.scan "SELECT a IN (1)"
    assert.has_error(function() splice.replace(3, 99, "") end)
    for _, misuse in ipairs { { splice.copy, 5, 4 }, { splice.items, 1, { 1 } }, { splice.items, 2, { 0 } } } do
      splice.begin(false)
      misuse[1](misuse[2], misuse[3])
      assert.has_error(splice.finish)
    end
  end)
end)
