local process = require "spec.support.process"
local terminal = require "moonshard.cli.terminal"

describe("the terminal helpers", function()
  it("measure wide, combining and painted text", function()
    assert.same({ 4, 1, 2, 2 }, {
      terminal.width "订单", terminal.width "e\u{301}", terminal.width "\u{1F600}", terminal.width "\27[1mab\27[0m",
    })
    assert.same({ "订单   1", "a     22" }, terminal.columns({ { "订单", "1" }, { "a", "22" } }, { [2] = true }))
  end)

  it("escape control characters and invalid bytes", function()
    assert.equal([[é\x1B[2J\n\x00\u009B\u202E\xFF\xC0\x80]], terminal.safe "é\27[2J\n\0\u{9B}\u{202E}\255\192\128")
    assert.equal("a\n\tb\\r", terminal.safe_lines "a\r\n\tb\r")
  end)

  it("read a file without its byte order mark", function()
    local path = process.write_file(os.tmpname(), "\u{FEFF}a\r\nb")
    finally(function() os.remove(path) end)
    local next_line = terminal.lines(terminal.read(path))
    assert.same({ "a", "b" }, { next_line(), next_line(), (next_line()) })
    assert.same({ nil, "cannot read /: Is a directory" }, { terminal.read "/" })
  end)

  it("point at a place by its column", function()
    assert.same({ "LINE 8: '订' x y\n             ^", 8 }, { terminal.point_at("a\r\n'订' x y\r\nb", 8, 7) })
    assert.equal("LINE 1: a +\n           ^", (terminal.point_at("a +\n", 5)))
    assert.matches("^LINE 1: %.%.%.a+b+%.%.%.\n +%^$", (terminal.point_at(("a"):rep(500) .. ("b"):rep(500), 501)))
  end)
end)
