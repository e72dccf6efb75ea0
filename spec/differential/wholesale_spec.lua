local fill = require "spec.fixtures.wholesale.fill"
local queries = require "spec.fixtures.wholesale.queries"
local world = require "spec.support.world"

describe("analytic queries over eight tables", function()
  local w

  setup(function()
    w = world.new { rules = "spec/fixtures/wholesale/rules.yaml" }
    fill(w, 1200)
  end)
  teardown(function() w:close() end)

  for _, query in ipairs(queries) do
    it(query[1], function()
      local answer = w:same(query[2])
      assert.is_string(answer.rows[1][1])
      w:read_only(w.same, w, query[2])
    end)
  end

  it("finds the rows of a correlated subquery by their keys", function()
    for _, subquery in ipairs {
      "SELECT count(*) FROM line WHERE sale_id = v.vendor_id",
      "SELECT count(*) FROM line l WHERE country_id = l.position AND l.vendor_id = v.vendor_id",
      "SELECT count(*) FROM line l (s, p) WHERE p = v.country_id OR s = v.vendor_id",
      "SELECT count(*) FROM line l (s, p) WHERE s = v.vendor_id",
      "SELECT count(*) FROM line WHERE quantity = v.vendor_id",
      "SELECT count(*) FROM (SELECT 1, buyer_id AS b FROM sale) s WHERE b = vendor_id",
      "SELECT count(*) FROM sale s WHERE s.note = v.note",
      "SELECT count(total) FROM buyer b LEFT JOIN sale s ON s.buyer_id = vendor_id AND s.sale_id > b.buyer_id",
      "SELECT count(*) FROM sale s LEFT JOIN buyer b ON s.buyer_id = vendor_id AND s.sale_id = b.buyer_id",
      "SELECT count(*) FROM buyer b FULL JOIN sale s USING (buyer_id) WHERE buyer_id = v.vendor_id * 5",
      "SELECT count(*) FROM sale s FULL JOIN buyer b USING (buyer_id) WHERE buyer_id = v.vendor_id",
      "SELECT count(*) FROM buyer b FULL JOIN sale s USING (buyer_id) WHERE s.sale_id = v.vendor_id",
    } do
      local sql = ("SELECT vendor_id, (%s) FROM vendor v"):format(subquery)
      w:same(sql)
      w:read_only(w.same, w, sql)
    end
    w:read_only(w.same, w, [[SELECT name, last.* FROM buyer b LEFT JOIN LATERAL
      (SELECT placed FROM sale WHERE buyer_id = b.buyer_id ORDER BY placed DESC LIMIT 1) AS last ON true]])
  end)
end)
