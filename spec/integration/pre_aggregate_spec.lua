local fill = require "spec.fixtures.wholesale.fill"
local send_small_side = require "moonshard.plan.distributed.rules.send_small_side"
local world = require "spec.support.world"

describe("grouping on the shards below a join or a set operation", function()
  local w
  local apply = send_small_side.apply

  setup(function()
    -- These tables are so small that one side would be sent to the shards instead. small_side_spec has that.
    send_small_side.apply = function() end
    w = world.new { rules = "spec/fixtures/wholesale/rules.yaml" }
    fill(w, 200)
    w:same "ALTER TABLE line ADD weight numeric, ADD extra json"
    w:same "UPDATE line SET weight = CASE position % 2 WHEN 0 THEN 1.0 ELSE 1.00 END, extra = '{}'"
    w:same "UPDATE line SET quantity = NULL, carrier = NULL WHERE sale_id % 7 = 0"
    w:same "INSERT INTO line (sale_id, position, article_id, vendor_id, quantity) VALUES (1, 99, 1, -1, 0)"
  end)
  teardown(function()
    send_small_side.apply = apply
    w:close()
  end)

  local function groups_lines(sql)
    local is_grouped
    for _, row in ipairs(assert(w.session:raw("EXPLAIN " .. sql)).rows) do
      local line = row[1]
      if line:find "Unit %d" then is_grouped = false end
      is_grouped = is_grouped or line:find "Aggregate" or line:find "Group" or line:find "Limit"
      if is_grouped and line:find " on line_%d" or line:find "FROM line_%d.*GROUP BY" then return true end
    end
    return false
  end

  local function check(is_grouped, list)
    for _, sql in ipairs(list) do
      assert.is_table(w:same(sql), sql)
      assert.equal(is_grouped, groups_lines(sql), sql)
    end
  end

  local JOIN = " FROM vendor v JOIN line l ON l.vendor_id = v.vendor_id "
  local LEFT = " FROM vendor v LEFT JOIN line l ON l.vendor_id = v.vendor_id + 3 "

  it("keeps the aggregates' names, types and scale", function()
    check(true, {
      "SELECT count(*), count(quantity), sum(position), sum(sale_id), avg(position), avg(price), max(carrier)" .. JOIN,
      "SELECT v.name, sum(price * (1 - rebate))::text, count(*) FILTER (WHERE tax > 0.03)" .. JOIN .. "GROUP BY 1",
      "SELECT DISTINCT sum(price)" .. JOIN .. "GROUP BY v.country_id HAVING count(*) > 1 ORDER BY sum(price)",
      "SELECT carrier, count(DISTINCT v.name), min(v.name), sum(tax)" .. JOIN .. "GROUP BY ROLLUP (carrier)",
      "SELECT count(*), sum(price)" .. JOIN .. "WHERE l.tax > 5",
      "SELECT v.vendor_id, count(*) FROM vendor v, line l WHERE l.tax > 5 GROUP BY 1",
    })
  end)

  it("counts the rows that an outer join adds", function()
    check(true, {
      "SELECT v.vendor_id, count(*), count(l.price), sum(l.price), avg(l.tax)" .. LEFT .. "AND tax > 0.02 GROUP BY 1",
      "SELECT count(*)" .. LEFT .. "WHERE l.carrier IS NULL",
      "SELECT v.name, count(*), sum(price) FROM vendor v FULL JOIN line l USING (vendor_id) GROUP BY 1",
    })
    check(false, {
      "SELECT sum(coalesce(l.quantity, 1))" .. LEFT,
      "SELECT count(*) FILTER (WHERE l.carrier IS NULL)" .. LEFT,
    })
  end)

  it("gives a correlated aggregate its partial aggregates", function()
    check(true, {
      "SELECT name, (SELECT count(*) FROM line WHERE vendor_id = v.vendor_id + 3 AND tax > 0.02) FROM vendor v",
      "SELECT name FROM vendor v WHERE 20 < (SELECT avg(quantity) FROM line WHERE vendor_id < v.vendor_id)",
    })
  end)

  it("drops repeated rows where they cannot matter", function()
    check(true, {
      "SELECT name FROM vendor v WHERE NOT EXISTS (SELECT * FROM line WHERE position = v.vendor_id AND tax > 0)",
      "SELECT name FROM vendor WHERE name NOT IN (SELECT carrier FROM line)",
      "SELECT lower(carrier) FROM line UNION SELECT urgency FROM sale",
      "SELECT buyer_id FROM sale EXCEPT SELECT position FROM line",
      "SELECT DISTINCT v.name, carrier" .. JOIN,
    })
  end)

  it("keeps the rows where they do", function()
    check(false, {
      "SELECT buyer_id FROM sale EXCEPT ALL SELECT position FROM line",
      "SELECT sum(v.balance), sum(price)" .. JOIN,
      "SELECT DISTINCT v.name, count(*) OVER ()" .. JOIN,
      "SELECT name FROM vendor v WHERE EXISTS (SELECT FROM line WHERE vendor_id = v.vendor_id OFFSET 9)",
      "SELECT weight::text, count(*)" .. JOIN .. "GROUP BY 1",
      "SELECT DISTINCT extra::text" .. JOIN,
    })
  end)

  it("does not fail on a row that the join drops", function()
    local sql = "SELECT sum(100 / quantity)" .. JOIN
    assert.is_table(w:same(sql))
    w:same "BEGIN"
    assert.is_table(w:same(sql))
    w:same "COMMIT"
  end)
end)
