-- SQL that describes a view to the planner.
local view_sql = {}

local function has_option(name)
  return ([[coalesce((SELECT option_value::pg_catalog.bool FROM pg_catalog.pg_options_to_table(v.reloptions)
    WHERE option_name = '%s'), false)]]):format(name)
end

-- A moonshard.ViewDefinition as JSON, or NULL for anything but a view. It takes SQL for the view's oid.
view_sql.definition = [[
(SELECT pg_catalog.json_build_object(
  'query', pg_catalog.pg_get_viewdef(v.oid),
  'barrier', ]] .. has_option "security_barrier" .. [[,
  'access', CASE
    WHEN NOT pg_catalog.has_any_column_privilege(v.oid, 'SELECT') THEN 'denied'
    WHEN NOT pg_catalog.has_table_privilege(v.oid, 'SELECT') THEN 'partial'
    WHEN pg_catalog.pg_get_userbyid(v.relowner) = CURRENT_USER OR ]] .. has_option "security_invoker" .. [[ THEN 'own'
    WHEN EXISTS (SELECT FROM pg_catalog.pg_rewrite r
      JOIN pg_catalog.pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = v.tableoid
      JOIN pg_catalog.pg_class t ON t.oid = d.refobjid AND t.oid <> v.oid AND t.relkind IN ('r', 'p', 'v', 'm', 'f')
      WHERE r.ev_class = v.oid AND (t.relrowsecurity OR NOT pg_catalog.has_table_privilege(t.oid, 'SELECT')
        OR NOT pg_catalog.has_table_privilege(v.relowner, t.oid, 'SELECT'))) THEN 'partial'
    ELSE 'shared' END,
  'writes', (SELECT coalesce(pg_catalog.string_agg(command, ' '), '')
    FROM pg_catalog.unnest('{insert,update,delete}'::pg_catalog.text[]) AS command
    WHERE pg_catalog.has_table_privilege(v.oid, command)
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_options_to_table(v.reloptions) WHERE option_name = 'check_option')
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = v.oid)
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_attrdef WHERE adrelid = v.oid)
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_rewrite WHERE ev_class = v.oid AND ev_type <> '1')
      AND (]] .. has_option "security_invoker" .. [[ OR NOT EXISTS (SELECT FROM pg_catalog.pg_rewrite r
        JOIN pg_catalog.pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = v.tableoid
        WHERE r.ev_class = v.oid AND d.refobjid <> v.oid
          AND NOT pg_catalog.has_table_privilege(v.relowner, d.refobjid, command)))))
FROM pg_catalog.pg_class v WHERE v.oid = %s AND v.relkind = 'v')]]

-- The name of the WITH query in which a materialized view keeps a query that only the engine can run.
view_sql.KEPT_QUERY = "moonshard_query_v1"

-- Whether a relation is such a materialized view. It takes SQL for the relation's oid.
view_sql.keeps_query = [[
EXISTS (SELECT FROM pg_catalog.pg_class m WHERE m.oid = %s AND m.relkind = 'm'
  AND pg_catalog.pg_get_viewdef(m.oid) ~ '^ *WITH ]] .. view_sql.KEPT_QUERY .. [[ AS ')]]

return view_sql
