local world = require "spec.support.world"

describe("the soft delete example", function()
  local w
  before_each(function()
    w = world.new {
      rules = "rules/soft_delete/rules.yaml",
      setup = { "INSERT INTO note (id, body) VALUES (1, 'a'), (2, 'b'), (3, 'c'), (4, 'd'), (5, 'e'), (6, 'f')" },
    }
  end)
  after_each(function() w:close() end)

  it("answers as if the rows were gone, and keeps them", function()
    for _, sql in ipairs {
      "DELETE FROM note WHERE id = 1",
      "DELETE FROM note WHERE id = 1",
      "DELETE FROM ONLY note AS n WHERE n.id = 2 OR body = 'a' RETURNING id, body",
      "DELETE FROM note n USING (VALUES (3)) v(id) WHERE n.id = v.id",
      "WITH gone AS (DELETE FROM note WHERE id = 4 RETURNING id) SELECT * FROM gone",
      "UPDATE note SET body = upper(body)",
      "SELECT g, n.body FROM generate_series(1, 6) g LEFT JOIN note n ON n.id = g",
      "SELECT count(*) FROM note",
      "DELETE FROM note",
      "TABLE note",
    } do
      assert(w:same(sql))
    end
    assert.same({ { "b" }, { "d" }, { "F" } },
      w:on("ds_0", "SELECT body FROM note WHERE deleted_at IS NOT NULL ORDER BY id").rows)
  end)

  it("stores the new row when an upsert meets a deleted one", function()
    for _, ending in ipairs {
      "(id) DO UPDATE SET body = excluded.body",
      "(id) DO UPDATE SET body = n.body || excluded.body WHERE n.body <> 'c' OR n.id = 0 RETURNING id, body",
      "(id) DO UPDATE SET deleted_at = (NULL), body = (upper(n.body)) WHERE (n.id) = (3)",
      "ON CONSTRAINT note_pkey DO UPDATE SET body = 'z'",
      "(id) DO NOTHING RETURNING id",
      "DO NOTHING",
    } do
      assert(w:same "DELETE FROM note WHERE id IN (1, 2, 7)")
      assert(w:same("INSERT INTO note AS n (id, body) VALUES (1, 'p'), (2, 'q'), (3, 'r'), (4, 's'), (7, 't') "
        .. "ON CONFLICT " .. ending))
      assert.equal(7, #w:same("TABLE note").rows)
    end
    local sql = "INSERT INTO note VALUES (1, 'p') ON CONFLICT (id) DO UPDATE SET body = DEFAULT"
    assert.equal("0A000", select(3, w.session:query(sql)))
  end)

  it("shows and restores deleted rows on request", function()
    assert(w.session:query "DELETE FROM note WHERE id < 3")
    w.session.vars.with_deleted = true
    assert.equal(6, w.session:query("SELECT count(*) FROM note")[1].count)
    assert.equal(1, w.session:query("UPDATE note SET deleted_at = NULL WHERE id = 1").affected_rows)
    w.session.vars.with_deleted = nil
    assert.equal(5, w.session:query("SELECT count(*) FROM note")[1].count)
  end)
end)
