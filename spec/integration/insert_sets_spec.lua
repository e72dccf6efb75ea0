-- A lone row of VALUES that calls a set-returning function stands for many rows.
local world = require "spec.support.world"

describe("INSERT of a row that expands", function()
  local w
  lazy_setup(function() w = world.new() end)
  lazy_teardown(function() w:close() end)

  it("sends each row to its node", function()
    assert(w:same "INSERT INTO customer VALUES (generate_series(1, 5), 'many', NULL, '2024-02-03') RETURNING *")
    assert(w:same("INSERT INTO customer (id, name, since) VALUES (unnest($1::int[]), unnest($2::text[]), $3)",
      { "{6,7,8}", "{a,b}", "2024-05-06" }))
    for id = 1, 8 do assert.same(1, w:same("SELECT * FROM customer WHERE id = $1", { id }).count) end
  end)

  it("generates a key for each row", function()
    assert(w.session:raw "INSERT INTO sale (customer_id, units) VALUES (1, generate_series(1, 3))")
    assert.same("3", w.session:raw("SELECT count(DISTINCT sale_id) FROM sale").rows[1][1])
  end)

  it("is refused when DEFAULT asks for that key", function()
    local sql = "INSERT INTO sale (sale_id, customer_id, units) VALUES (DEFAULT, 1, generate_series(1, 3))"
    assert.same("0A000", select(3, w.session:raw(sql)))
  end)

  it("gives every copy the same rows", function()
    assert(w.session:raw "INSERT INTO state VALUES (generate_series(1, 3), gen_random_uuid())")
    local all = "SELECT * FROM state ORDER BY state"
    assert.same(w:on("ds_0", all).rows, w:on("ds_1", all).rows)
    assert.same("3", w.session:raw("SELECT count(DISTINCT label) FROM state").rows[1][1])
  end)
end)
