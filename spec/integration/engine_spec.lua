local cqueues = require "cqueues"
local moonshard = require "moonshard"
local world = require "spec.support.world"

describe("the public API", function()
  local w, engine

  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
    engine = w.engine
  end)

  lazy_teardown(function()
    w:close()
  end)

  local function failure_of(answer, message, sqlstate)
    assert.is_nil(answer)
    return sqlstate, message
  end

  it("holds the same rows as one database", function()
    for _, name in ipairs({ "customer", "sale", "line", "visit", "word", "state", "town" }) do
      assert.is_true(#w:same("SELECT * FROM " .. name).rows > 0)
    end
  end)

  it("keys rows by column name and loses no digit", function()
    local sql = "SELECT sale_id, total, units, made, units > 0 AS some FROM sale WHERE customer_id = $1"
    local row = { sale_id = "9007199254740995", total = "1.50", units = 1, made = moonshard.null, some = true }
    assert.same({ row }, engine:query(sql, 9007199254740993LL))
    assert.same({ row }, w.session:query(sql, "9007199254740993"))
    assert.same({ { id = 7 } }, engine:query("SELECT id FROM customer WHERE id = 7"))
  end)

  it("counts affected rows for a new table, but not for a SELECT of no columns", function()
    assert.same({ {} }, engine:query("SELECT FROM customer WHERE id = 7"))
    assert.same({ {}, {} }, engine:query("SELECT FROM customer LIMIT 2"))
    assert.same({}, engine:query("SELECT FROM customer WHERE id < 0 AND id > 0"))
    assert.same({ affected_rows = 2 }, engine:query("CREATE TABLE pair AS VALUES (1), (2)"))
  end)

  it("sends nil, null, false and arrays as parameters", function()
    local sql = [[SELECT $1::int AS a, $2::int AS b, $3::bool AS c, id FROM customer
      WHERE id = ANY ($4) AND $5::int IS NULL]]
    local null = moonshard.null
    assert.same(
      { { a = null, b = null, c = false, id = 4 }, { a = null, b = null, c = false, id = 3 } },
      engine:query(sql, nil, null, false, { 3, 4 }, nil)
    )
  end)

  it("counts the rows that a write changes, a broadcast table's once", function()
    assert.same(3, engine:query("UPDATE customer SET name = name WHERE id IN (1, 2, 3, 999)").affected_rows)
    assert.same(1, engine:query("UPDATE state SET label = label WHERE state = $1", "paid").affected_rows)
    assert.same(0, engine:query("DELETE FROM customer WHERE id = -1").affected_rows)
  end)

  it("reports generated keys in the order of the rows, and stores each row where its key leads", function()
    local sql = "INSERT INTO sale (customer_id, units) VALUES (101, 1), (102, 2), (101, 3), (102, 4)"
    local keys = assert(engine:query(sql)).generated_keys
    assert.same(4, #keys)
    for i, key in ipairs(keys) do
      local physical = "sale_" .. tonumber(key:sub(-1)) % 2
      local stored = w:on("ds_" .. i % 2, "DELETE FROM " .. physical .. " WHERE sale_id = $1 RETURNING units", { key })
      assert.same({ { tostring(i) } }, stored.rows)
    end
  end)

  it("makes keys ahead of an INSERT", function()
    local first, second = engine:next_key("sale"), engine:next_key("sale")
    assert.matches("^%d+$", first)
    assert.is_true(#first == #second and first < second)
    assert.has_error(function()
      engine:next_key("customer")
    end, "the table customer has no key generator")
  end)

  it("gives a failing shard's SQLSTATE, and leaves the other shards unchanged", function()
    local sqlstate, message = failure_of(engine:query("INSERT INTO customer (id) VALUES (200), (3)"))
    assert.same("23505", sqlstate)
    assert.matches("duplicate key", message)
    assert.same({}, engine:query("SELECT 1 FROM customer WHERE id = 200"))
    assert.same("22012", (failure_of(engine:query("SELECT 1 / (id - 3) FROM customer"))))
    w:same("SELECT * FROM customer")
  end)

  it("names the table, column and value of a row that no node takes", function()
    local sqlstate, message = failure_of(engine:query("INSERT INTO visit (at) VALUES ('2024-01-05'), ('2031-01-05')"))
    assert.same("23514", sqlstate)
    assert.matches("visit .* at = 2031%-01%-05", message)
    w:same("SELECT * FROM visit")
  end)

  it("returns failures and raises on misuse", function()
    assert.same("42601", (failure_of(engine:query("SELEC 1"))))
    assert.same("42P01", (failure_of(engine:query("SELECT * FROM absent"))))
    assert.same("08P01", (failure_of(engine:query("SELECT $1::int, $2::int", 1))))
    assert.same("F0000", (failure_of(moonshard.load("spec/fixtures/absent.yaml"))))
    assert.has_error(function()
      engine:query(nil)
    end)
    assert.has_error(function()
      engine:query("SELECT * FROM customer WHERE id = $1", print)
    end)
    assert.same({ { id = 1 } }, engine:query("SELECT id FROM customer WHERE id = $1", 1))
  end)

  it("gives each of many coroutines its own answers, from a cold cache", function()
    local loop, answered = cqueues.new(), 0
    engine.schema_cache:forget()
    for id = 1, 19 do
      loop:wrap(function()
        for round = 1, 5 do
          local padding = ("x"):rep(id * round)
          local sql = ("SELECT id, '%s' AS pad FROM customer WHERE id IN (%d, $1, 0)"):format(padding, id)
          local rows = assert(engine:query(sql, id + 1))
          table.sort(rows, function(a, b)
            return a.id < b.id
          end)
          assert.same({ { id = id, pad = padding }, { id = id + 1, pad = padding } }, rows)
          answered = answered + 1
        end
      end)
    end
    assert(loop:loop())
    assert.same(95, answered)
  end)

  it("replaces connections that died after the loop which used them had ended", function()
    local loop, pids = cqueues.new(), {}
    for i = 1, 4 do
      loop:wrap(function()
        for _ = 1, 3 do
          local rows = assert(engine:query "SELECT pg_backend_pid(), pg_sleep(0.02) FROM customer WHERE id = 1")
          pids[i] = rows[1].pg_backend_pid
        end
      end)
    end
    assert(loop:loop())
    for _, pid in ipairs(pids) do w:reference("SELECT pg_terminate_backend($1, 10000)", { pid }) end
    assert.same({ affected_rows = 1 }, assert(engine:query "UPDATE customer SET name = name WHERE id = 1"))
  end)
end)
