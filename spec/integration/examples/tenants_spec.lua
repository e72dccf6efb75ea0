-- The plain database holds tenant 1 alone, so a statement that reaches another tenant's rows answers differently.
local world = require "spec.support.world"

local READS = {
  "SELECT * FROM task",
  "TABLE task",
  "SELECT count(*) FROM task -- all",
  "SELECT * FROM task WHERE id = 1 OR true;",
  "SELECT * FROM task WHERE tenant_id = 3",
  "SELECT * FROM task WHERE id IN (1, 2, 3) ORDER BY id DESC LIMIT 2",
  "SELECT title IS DISTINCT FROM 'x' AS where, count(*) FILTER (WHERE id > 1) FROM ONLY task GROUP BY 1",
  "(SELECT id FROM task) ORDER BY 1 LIMIT 2",
  "SELECT * FROM task FOR UPDATE",
  "SELECT public.task.title FROM public.task",
  "SELECT p.name, t.title FROM project p JOIN task t ON t.project_id = p.id",
  "SELECT * FROM project, task",
  "SELECT * FROM project p LEFT JOIN task t ON t.project_id = p.id",
  "SELECT * FROM project LEFT JOIN task USING (id)",
  "SELECT * FROM project NATURAL LEFT JOIN task",
  "SELECT public.task.title FROM project LEFT JOIN public.task ON project_id = project.id",
  "SELECT * FROM project p RIGHT JOIN task t ON t.project_id = p.id WHERE p.id IS NULL",
  "SELECT * FROM project p FULL JOIN task t ON t.project_id = p.id",
  "SELECT * FROM priority r LEFT JOIN (task t JOIN project p ON p.id = t.project_id) ON t.priority = r.level",
  "SELECT j.title FROM (task JOIN priority ON level = priority) j",
  "SELECT * FROM task t(id, tenant_id)",
  "SELECT t.*, count(*) FROM project p LEFT JOIN task t ON t.project_id = p.id GROUP BY t.tenant_id, t.id",
  "SELECT upper(title) FROM (task JOIN priority ON level = priority) j (a, b) GROUP BY a, b ORDER BY project_id, 1",
  "SELECT (SELECT max(id) FROM task) FROM project GROUP BY (SELECT max(id) FROM task)",
  "SELECT DISTINCT ON ((SELECT max(id) FROM task)) id FROM project ORDER BY (SELECT max(id) FROM task), id",
  "SELECT array_agg(DISTINCT (SELECT max(id) FROM task) ORDER BY (SELECT max(id) FROM task)) FROM project",
  "SELECT * FROM task TABLESAMPLE BERNOULLI (100)",
  "SELECT t.id FROM project p LEFT JOIN task AS t TABLESAMPLE BERNOULLI (100) ON t.project_id = p.id",
  "SELECT name, (SELECT count(*) FROM task WHERE project_id = project.id) FROM project",
  "SELECT * FROM project WHERE id NOT IN (SELECT id FROM task WHERE priority = 2)",
  "SELECT * FROM priority WHERE EXISTS (SELECT FROM task WHERE priority = level)",
  "SELECT * FROM project p, LATERAL (SELECT max(title) FROM task WHERE project_id = p.id) m",
  "SELECT * FROM (TABLE task) t",
  "SELECT id FROM task UNION ALL SELECT id FROM project EXCEPT ALL SELECT 1",
  "WITH task AS (SELECT id FROM task) SELECT * FROM task",
  "WITH RECURSIVE r AS (SELECT id FROM project UNION SELECT t.id FROM task t JOIN r ON t.project_id = r.id) TABLE r",
}

local WRITES = {
  "UPDATE task SET title = title || '!'",
  "UPDATE task t SET title = 'x' WHERE id = 1 OR id = 2 RETURNING t.*",
  "UPDATE task SET title = p.name FROM project p WHERE p.id = project_id",
  "UPDATE task SET priority = (SELECT count(*) FROM project) RETURNING priority",
  "INSERT INTO task VALUES (1, 7, 1, 'g', 1), (1, 8, 1, 'h', 1)",
  "INSERT INTO project (id, name, tenant_id) SELECT id + 10, name, 1 FROM project",
  "INSERT INTO project VALUES (1, 1, 'new') ON CONFLICT (tenant_id, id) DO UPDATE SET name = excluded.name RETURNING *",
  "INSERT INTO project AS p VALUES (1, 1, 'n') ON CONFLICT (tenant_id, id) WHERE true DO UPDATE SET name = 'm'",
  "INSERT INTO project AS p VALUES (1, 1, 'n') ON CONFLICT (tenant_id, id) DO UPDATE SET name = 'o' WHERE p.id > 1",
  "INSERT INTO project VALUES (1, 1, 'n') ON CONFLICT DO NOTHING",
  "WITH gone AS (DELETE FROM task WHERE id = 3 RETURNING id) SELECT * FROM gone",
  "DELETE FROM task USING project p WHERE p.id = project_id AND p.id = 2",
  "DELETE FROM task RETURNING id",
}

local function rows_of(tenant)
  return {
    ("INSERT INTO project VALUES (#, 1, 'a#'), (#, 2, 'b#'), (#, 2 + #, 'c#')"):gsub("#", tenant) .. "",
    ("INSERT INTO task VALUES (#, 1, 1, 'd#', 1), (#, 2, 2, 'e#', #), (#, 3, 5, 'f#', NULL)"):gsub("#", tenant) .. "",
  }
end

describe("the tenants example", function()
  local w, session

  local function others()
    local sql = "SELECT t::text FROM task t WHERE tenant_id <> 1 UNION SELECT p::text FROM project p "
      .. "WHERE tenant_id <> 1 ORDER BY 1"
    return { w:on("ds_0", sql).rows, w:on("ds_1", sql).rows }
  end

  local function refused(part, sql, ...)
    local _, message, sqlstate = session:query(sql, ...)
    assert.equal("0A000", sqlstate, sql)
    assert.matches(part, message, 1, true)
  end

  setup(function()
    w = world.new { rules = "rules/tenants/rules.yaml" }
    assert(w:same "INSERT INTO priority VALUES (1, 'low'), (3, 'top')")
    session = w.session
    for tenant = 1, 3 do
      session.vars.tenant = tenant
      for _, sql in ipairs(rows_of(tenant)) do
        assert(session:query(sql))
        if tenant == 1 then assert(w:reference(sql)) end
      end
    end
  end)
  before_each(function() session.vars.tenant = 1 end)
  teardown(function() w:close() end)

  for _, sql in ipairs(READS) do
    it("confines " .. sql, function()
      assert(w:same(sql))
      for _, unit in ipairs(assert(session:plan(sql)).units) do
        if unit.sql:find "task" and not sql:find "tenant_id = 3" then assert.equal("ds_1", unit.source, unit.sql) end
      end
    end)
  end

  it("follows the session's tenant through one cached plan", function()
    for tenant = 1, 3 do
      session.vars.tenant = tenant
      assert.equal("a" .. tenant, session:query("SELECT name FROM project WHERE id = $1", 1)[1].name)
      local units = session:plan("SELECT name FROM project WHERE id = $1", 1).units
      assert.same({ 1, "ds_" .. tenant % 2 }, { #units, units[1].source })
      assert.matches("WHERE (id = $1) AND (project.tenant_id = $2)", units[1].sql, 1, true)
    end
  end)

  it("refuses to write for another tenant", function()
    local before = others()
    refused("session's tenant", "INSERT INTO project VALUES (3, 9, 'x')")
    refused("session's tenant", "INSERT INTO project VALUES (1, 9, 'x'), (1, 10, 'x'), (3, 9, 'x')")
    refused("session's tenant", "INSERT INTO project (id, tenant_id, name) VALUES (1, $1, lower('x'))", 2)
    refused("session's tenant", "INSERT INTO project VALUES (DEFAULT, 9, 'x')")
    refused("session's tenant", "INSERT INTO project SELECT 3, id + 20, name FROM project")
    refused("session's tenant", "WITH i AS (INSERT INTO project VALUES (3, 9, 'x')) SELECT 1")
    refused("session's tenant", "UPDATE project SET tenant_id = 3")
    refused("session's tenant",
      "INSERT INTO project VALUES (1, 1, 'x') ON CONFLICT (tenant_id, id) DO UPDATE SET tenant_id = 3")
    refused("literal or a parameter", "INSERT INTO project VALUES (1 + 2, 9, 'x')")
    refused("literal or a parameter", "INSERT INTO project (id, name) VALUES (9, 'x')")
    refused("literal or a parameter", "UPDATE project SET (tenant_id, name) = (3, 'x')")
    refused("MERGE", "MERGE INTO project USING priority ON true WHEN MATCHED THEN DELETE")
    refused("only its own rows", "TRUNCATE task")
    refused("only its own rows", "DELETE FROM priority")
    assert.same(before, others())
  end)

  it("refuses what a subquery in a table's place would change", function()
    refused("system column ctid", "SELECT t.ctid FROM project p LEFT JOIN task t ON t.project_id = p.id")
    refused("column aliases", "SELECT to_json(t) FROM task t (a, b)")
  end)

  it("refuses a session with no tenant, but for shared tables", function()
    session.vars.tenant = nil
    for _, sql in ipairs { "TABLE task", "DELETE FROM task", "INSERT INTO project VALUES (1, 9, 'x')" } do
      refused("no tenant", sql)
      assert.equal("0A000", select(3, w.engine:plan(sql)))
    end
    w:same "TABLE priority"
  end)

  it("confines writes", function()
    local before = others()
    for _, sql in ipairs(WRITES) do
      assert(w:same(sql))
      w:same "TABLE task"
      w:same "TABLE project"
    end
    assert.same(before, others())
  end)
end)
