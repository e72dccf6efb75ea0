local cjson = require "cjson"
local deployment = require "spec.support.deployment"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"
local socket = require "cqueues.socket"

describe("the example service", function()
  local folder, port, master, wait

  local function request(path, customer, body)
    local connection = assert(socket.connect("127.0.0.1", port))
    assert(connection:xwrite(("%s %s HTTP/1.0\r\nX-Customer: %s\r\nContent-Length: %d\r\n\r\n%s"):format(
      body and "POST" or "GET", path, customer or "", #(body or ""), body or ""), "bn"))
    local text = connection:xread("*a", "b", 60)
    connection:close()
    return tonumber(text:match "^%S+ (%d+)"), text:match "\r\n\r\n(.*)"
  end

  local function orders_of(customer)
    local status, body = request("/orders", customer)
    assert.equal(200, status, body)
    return cjson.decode(body)
  end

  setup(function()
    folder, port = process.make_folder(), nginx.free_port()
    process.run { "chmod", "755", folder }
    wait = process.start {
      "env", "TMPDIR=" .. folder, "timeout", "300", "build/moonshard", "lua", "demo/serve.lua", port,
    }
    master = nginx.eventually("nginx started", function()
      return tonumber(process.run({ "find", folder, "-name", "nginx.pid", "-exec", "cat", "{}", "+" }).stdout)
    end)
  end)

  teardown(function()
    process.run { "kill", master }
    local outcome, left = wait(), process.run({ "ls", "-A", folder }).stdout
    process.remove_folder(folder)
    assert.same({ 0, "", "" }, { outcome.status, outcome.stderr, left })
  end)

  it("places an order, and shows it to its customer alone", function()
    local status, body = request("/orders", 7, '[{"product": 1, "quantity": 2}, {"product": 2, "quantity": 1}]')
    assert.equal(201, status, body)
    assert.same({ { order_id = cjson.decode(body).order_id, status = "new", total = "104.30" } }, orders_of(7))
    assert.same({}, orders_of(9))
  end)

  it("keeps nothing of an order with a bad item", function()
    for _, item in ipairs { '{"product": 3, "quantity": 1}', '{"product": 2, "quantity": 0}', '"teapot"' } do
      assert.equal(400, (request("/orders", 11, '[{"product": 1, "quantity": 1}, ' .. item .. "]")))
    end
    assert.same({}, orders_of(11))
  end)

  it("refuses a header that names no customer", function()
    for _, customer in ipairs { "", "7 OR true", "99999999999999999999" } do
      assert.equal(400, (request("/orders", customer)))
    end
  end)

  it("asks only the database that the header picks", function()
    local function round_trips(source)
      local _, text = request("/metrics")
      return deployment.samples(text)[('round_trip_seconds_count{source="%s"}'):format(source)] or 0
    end
    for _ = 1, 100 do orders_of(7) end
    nginx.eventually("the reads were counted", function() return round_trips "ds_1" >= 100 end)
    assert.is_true(round_trips "ds_0" < 100)
  end)
end)
