local wait_graph = require "moonshard.txn.wait_graph"

-- Each wait is { waiting backend, its session, holding backend, the session that this one is idle for }.
local function victims(...)
  local waits, tags = {}, {}
  for i, wait in ipairs { ... } do
    waits[i] = { waiter = wait[1], waiter_session = wait[2], holder = wait[3], holder_session = wait[4] }
  end
  for tag in pairs(wait_graph.new(waits):victims()) do tags[#tags + 1] = tag end
  table.sort(tags)
  return tags
end

describe("the wait graph", function()
  it("has no victim in a chain, nor in a cycle that one server sees", function()
    assert.same({}, victims({ "a", 2, "b", 4 }, { "c", 4, "d", 6 }))
    assert.same({}, victims({ "a", 2, "b" }, { "b", 4, "a" }))
  end)

  it("has one victim in each cycle, and spares a session that only queues in one", function()
    assert.same({ 6, 10 }, victims({ "a", 2, "b", 4 }, { "c", 4, "d", 6 }, { "e", 6, "f", 2 }, { "g", 10, "h", 10 }))
    assert.same({ 4 }, victims({ "a", 2, "queued" }, { "queued", 8, "b", 4 }, { "c", 4, "d", 2 }))
  end)

  it("takes no second victim where the first breaks both cycles", function()
    assert.same({ 4 }, victims({ "a", 2, "b", 4 }, { "c", 4, "d", 2 }, { "e", 4, "f", 6 }, { "g", 6, "h", 4 }))
  end)
end)
