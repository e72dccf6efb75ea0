local Progress = require "moonshard.cli.progress"

describe("the progress bar", function()
  local written, time

  local function start(options)
    written, time = {}, 100
    options.output = { write = function(_, text) written[#written + 1] = text end }
    options.now = function() return time end
    return Progress.new(options)
  end

  it("shows the share, the rate of this run and the time left, at most ten times a second", function()
    local bar = start { label = "t_order", total = 1e6, done = 230000, is_terminal = true }
    time = 102
    bar:advance(20000)
    bar:advance(1)
    bar:clear()
    bar:clear()
    assert.same({ "\r\27[K[#####               ] 25% 250.0k rows, 10.0k rows/s, 1:15 left  t_order", "\r\27[K" },
      written)
  end)

  it("stays on one line, and short of its end when the estimate was low", function()
    local bar = start { label = ("订单\n"):rep(30), total = 0, unit = "bytes", is_terminal = true }
    bar:advance(2500000)
    assert.matches("99% 2.5 MB  订单\\n", written[1], 1, true)
    assert.is_true(require("moonshard.cli.terminal").width(written[1]:sub(5)) < 80)
  end)

  it("prints a plain line every half minute without a terminal", function()
    local bar = start { label = "t_order", is_terminal = false }
    bar:advance(100)
    time = 130
    bar:advance(200)
    bar:advance(200)
    bar:clear()
    assert.same({ "t_order: 300 rows, 10 rows/s\n" }, written)
  end)
end)
