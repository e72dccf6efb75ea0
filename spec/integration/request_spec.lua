-- A Request is read-only, so that a retry can start from it again.
local executions = require "moonshard.route.execution"
local world = require "spec.support.world"

local RETRIED = "SELECT id, CASE WHEN id < 0 THEN (SELECT sum(10 / units) FROM sale) END FROM customer"
local STATEMENTS = {
  { "SELECT * FROM customer WHERE id = $1", { 1 } },
  { "SELECT units, count(*) FROM sale WHERE units >= $1 GROUP BY units ORDER BY units LIMIT $2", { 0, 3 } },
  { "/* SHARDINGSPHERE_HINT: WRITE_ROUTE_ONLY=true */ SELECT count(*) FROM sale" },
  { "SELECT 1; SELECT count(*) FROM sale" },
  { "UPDATE sale SET total = total + 1" },
  { "WITH changed AS (UPDATE sale SET total = total + 1 RETURNING units) SELECT sum(units) FROM changed" },
  { RETRIED },
}

describe("a request", function()
  local w, new = nil, executions.new
  local requests

  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
    function executions.new(request, session)
      table.insert(requests, request)
      return new(setmetatable({}, {
        __index = request, __newindex = function(_, field) error("wrote to the request's " .. field) end,
      }), session)
    end
  end)
  lazy_teardown(function()
    executions.new = new
    w:close()
  end)
  before_each(function() requests = {} end)

  for _, statement in ipairs(STATEMENTS) do
    it("is not written to by " .. statement[1], function()
      assert(w.session:raw(statement[1], statement[2]))
      assert.same(statement[1], requests[1].text)
    end)
  end

  it("counts as one statement, though it is tried twice", function()
    local routed = spy.on(w.session.generation.meter, "routed")
    finally(function() routed:revert() end)
    assert(w.session:raw(RETRIED))
    assert.same({ RETRIED, RETRIED }, { requests[1].text, requests[2].text })
    assert.spy(routed).was.called(1)
  end)
end)
