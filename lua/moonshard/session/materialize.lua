-- Runs DDL whose query only the engine can run (plan/ddl/from_query.lua), and fills what it makes, in one transaction.
--
-- Nothing but its own query can fill a materialized view. So the stored one reads its rows from a setting, and keeps
-- the user's query in a WITH query that never runs, where it still holds the dependencies:
--   WITH moonshard_query_v1 AS (SELECT sum(n) FROM t)
--   SELECT (moonshard_row ->> 0)::bigint AS sum
--   FROM json_array_elements(current_setting('moonshard.rows_to_refresh')::json) moonshard_row
local Statement = require "moonshard.sql.statement"
local block = require "moonshard.session.block"
local clauses = require "moonshard.sql.clauses"
local cursor = require "moonshard.pg.cursor"
local ddl = require "moonshard.exec.ddl"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local json = require "cjson"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local shells = require "moonshard.exec.catalog.shells"
local view_sql = require "moonshard.exec.catalog.view_sql"

local materialize = {}

local EXISTS = [[
SELECT 1 FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relname = $1 AND nspname = coalesce($2, pg_catalog.current_schema())]]

local KEPT_DEFINITION = [[
SELECT pg_catalog.pg_get_viewdef(c.oid) AS query, pg_catalog.pg_get_userbyid(relowner) = CURRENT_USER AS is_own
FROM pg_catalog.pg_class c WHERE c.oid = pg_catalog.to_regclass($1) AND ]] .. view_sql.keeps_query:format("c.oid")

local NEW_DEFINITION = [[
SELECT pg_catalog.rtrim(pg_catalog.pg_get_viewdef($1::pg_catalog.regclass), ';') AS query,
  coalesce(pg_catalog.string_agg(pg_catalog.format('(moonshard_row ->> %s)::%s%s AS %I', attnum - 1,
    pg_catalog.format_type(atttypid, atttypmod), ' COLLATE ' || NULLIF(attcollation, 0)::pg_catalog.regcollation,
    attname), ', ' ORDER BY attnum), '') AS outputs
FROM pg_catalog.pg_attribute WHERE attrelid = $1::pg_catalog.regclass AND attnum > 0]]

-- If the user's query had the same alias, PostgreSQL would print that one under another name, in a dump too.
local STORED_QUERY = "%s WITH " .. view_sql.KEPT_QUERY .. " AS (%s) SELECT %s FROM pg_catalog.json_array_elements("
  .. "pg_catalog.current_setting('moonshard.rows_to_refresh')::pg_catalog.json) moonshard_row WITH NO DATA"
local SET_ROWS = "SELECT pg_catalog.set_config('moonshard.rows_to_refresh', $1, true) IS NULL"

---@class moonshard.Materializing
---@field route moonshard.Route
---@field job moonshard.FromQuery
---@field name string the relation's, quoted
---@field run_statement fun(call: moonshard.Execution): moonshard.Cursor, moonshard.Execution

local function ask(work, sql, params)
  local unit = { source = work.job.source, sql = sql, params = params }
  return result.keyed(work.route.call.session.dispatcher:run({ unit })[1])[1]
end

local function write(work, sql)
  work.route.call.session.dispatcher:run({ { source = work.job.source, sql = sql } }, true)
end

local function run_logical(work, sql)
  local call = work.route.call
  local request = { text = sql, params = call.request.params, types = call.types, vars = call.vars, hint = call.hint }
  return work.run_statement(executions.new(request, call.session))
end

local function answer_with(tag)
  local answer = cursor.empty(tag)
  answer.defines = true
  return answer
end

-- Runs the query, and has the materialized view's stored query give those rows while `refresh` runs.
local function with_rows(work, query, refresh)
  if work.route.call.session.dispatcher.settings.inexact then
    errors.refuse('"%s" cannot be filled while a setting such as DateStyle makes values print inexactly: reset it',
      work.job.name)
  end
  local rows, routed = run_logical(work, query)
  if routed.transforms then
    errors.refuse('materialized view "%s" cannot hold a masked or encrypted column: leave it out', work.job.name)
  end
  local texts = {}
  for i, row in ipairs(result.raw(rows).rows) do texts[i] = json.encode(row) end
  ask(work, SET_ROWS, { "[" .. table.concat(texts, ",") .. "]" })
  local answer = refresh()
  ask(work, SET_ROWS, { "" })
  return answer, #texts
end

local ACTIONS = {}

function ACTIONS.table(work)
  local job, answer = work.job, ddl.run(work.route)
  if job.no_data then return answer end
  if job.hides_own_table then
    errors.refuse('the new table "%s" would hide the one that its query reads: name that with its schema', job.name)
  end
  local inserted = run_logical(work, ("INSERT INTO %s %s"):format(work.name, job.query))
  return answer_with(("SELECT %d"):format(inserted.count))
end

-- It is first made as it was typed, which gives PostgreSQL's own errors and the types of its columns.
function ACTIONS.materialized_view(work)
  local job, answer = work.job, ddl.run(work.route)
  local made = ask(work, NEW_DEFINITION, { work.name })
  write(work, "DROP MATERIALIZED VIEW " .. work.name)
  write(work, STORED_QUERY:format(job.head, made.query, made.outputs))
  if job.no_data then return answer end
  local _, count = with_rows(work, made.query, function() write(work, "REFRESH MATERIALIZED VIEW " .. work.name) end)
  return answer_with(("SELECT %d"):format(count))
end

function ACTIONS.refresh(work)
  if work.job.no_data or not ask(work, KEPT_DEFINITION, { work.name }) then return ddl.run(work.route) end
  -- This changes nothing. Its lock makes refreshes take turns, so that older rows never replace newer ones.
  write(work, ("ALTER MATERIALIZED VIEW %s RESET (moonshard)"):format(work.name))
  local kept = ask(work, KEPT_DEFINITION, { work.name })
  if not kept then return ddl.run(work.route) end
  if not kept.is_own then
    errors.refuse('materialized view "%s" must be refreshed as its owner: use SET ROLE', work.job.name)
  end
  local stored = assert(Statement.parse(kept.query))
  local query = stored:text_of(clauses.cte_body(stored, stored.root.withClause.ctes[1]))
  return (with_rows(work, query, function() return ddl.run(work.route) end))
end

local function run(work)
  local job, session = work.job, work.route.call.session
  if job.if_not_exists and ask(work, EXISTS, { n = 2, job.name, job.schema }) then
    return answer_with(job.action == "table" and "CREATE TABLE AS" or "CREATE MATERIALIZED VIEW")
  end
  for _, named in ipairs(job.tables) do
    shells.ensure(session.dispatcher, session.generation.rules, named.schemaname, named.relname)
  end
  return job.action == "view" and ddl.run(work.route) or ACTIONS[job.action](work)
end

---@param route moonshard.Route of DDL that has `from_query`
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor, moonshard.Execution
---@return moonshard.Cursor
function materialize.run(route, run_statement)
  local session, job = route.call.session, assert(route.plan.from_query)
  ---@type moonshard.Materializing
  local work = { route = route, job = job, name = quote.qualified(job.schema, job.name), run_statement = run_statement }
  if job.action == "view" then return run(work) end
  return block.atomically(session, run, work)
end

return materialize
