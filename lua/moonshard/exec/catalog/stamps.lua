-- SQL expressions whose value changes when a part of a definition does. The catalog keeps the values that it saw,
-- and a check compares them with the server's. Each takes SQL for the table's oid, unless it says otherwise.
local stamps = {}

-- The defaults that are computed, such as now(). Every node fills in a constant alike, so no plan depends on one.
-- Each node's serial column names a sequence of its own, so those all count as equal.
stamps.defaults = [[
ARRAY(SELECT attname || '='
    || CASE WHEN pg_catalog.strpos(expression, 'nextval(') > 0 THEN 'nextval' ELSE expression END
  FROM (SELECT attname, CASE WHEN atthasdef THEN (SELECT pg_catalog.pg_get_expr(adbin, adrelid)
        FROM pg_catalog.pg_attrdef WHERE adrelid = attrelid AND adnum = attnum
          AND NOT pg_catalog.starts_with(adbin::pg_catalog.text, '{CONST'))
      ELSE (SELECT typdefault FROM pg_catalog.pg_type WHERE oid = atttypid) END AS expression
    FROM pg_catalog.pg_attribute WHERE attrelid = %s AND attnum > 0 AND attgenerated = ''
      AND (atthasdef OR atttypid >= 16384) ORDER BY attnum OFFSET 0) AS defaults
  WHERE expression IS NOT NULL)::pg_catalog.text]]

-- One column's default as the catalog has it, or ''. It also takes the column's name, as a literal.
stamps.default_of = [[
coalesce((SELECT coalesce(
    (SELECT pg_catalog.pg_get_expr(adbin, adrelid) FROM pg_catalog.pg_attrdef
      WHERE adrelid = attrelid AND adnum = attnum),
    (SELECT typdefault FROM pg_catalog.pg_type WHERE oid = atttypid))
  FROM pg_catalog.pg_attribute WHERE attrelid = %s AND attname = %s AND attgenerated = ''), '')]]

-- Whether the defaults that the snapshot shows are still there. Under REPEATABLE READ, pg_attrdef may show one that
-- has been replaced. pg_describe_object looks at the newest catalog, as the server's own INSERT does.
stamps.defaults_are_current = [[
NOT EXISTS (SELECT FROM pg_catalog.pg_attrdef WHERE adrelid = %s
  AND CASE WHEN xmax <> 0 THEN pg_catalog.pg_describe_object(tableoid, oid, 0) IS NULL END)]]

-- The triggers of lookup indexes and of a resharding change no row, so no plan depends on them.
stamps.is_users_trigger = "NOT tgisinternal AND NOT pg_catalog.starts_with(tgname, 'moonshard_lookup_') "
  .. "AND NOT pg_catalog.starts_with(tgname, 'moonshard_reshard_')"

local function of_triggers(value)
  return "ARRAY(SELECT DISTINCT " .. value .. " FROM pg_catalog.pg_trigger "
    .. "WHERE tgrelid = %s AND " .. stamps.is_users_trigger .. " AND tgenabled <> 'D' ORDER BY 1)::pg_catalog.text"
end

-- When the triggers fire (BEFORE or AFTER, and on which commands), and whether row security is on.
stamps.trigger_events = "(SELECT relrowsecurity::pg_catalog.text || " .. of_triggers("tgtype"):format("pg_class.oid")
  .. " FROM pg_catalog.pg_class WHERE oid = %s)"

-- The value of that for most tables, and a condition that says as much for the current role with one scan, not three.
-- It takes the oid twice.
stamps.NO_TRIGGER_EVENTS = "false{}"
stamps.has_no_trigger_events = "NOT pg_catalog.row_security_active(%s) AND NOT EXISTS (SELECT FROM "
  .. "pg_catalog.pg_trigger WHERE tgrelid = %s AND " .. stamps.is_users_trigger .. " AND tgenabled <> 'D')"

stamps.trigger_functions = of_triggers "pg_catalog.hashtext(pg_catalog.pg_get_functiondef(tgfoid))"

-- The unique indexes and exclusion constraints. One on plain columns is told by their numbers, which is quicker than
-- by its definition. One that CREATE INDEX CONCURRENTLY has yet to build shows as UNBUILT.
-- Collations go by name, since one that the user has created has another oid in each database.
stamps.UNBUILT = "moonshard_unbuilt"
stamps.unique_indexes = "ARRAY(SELECT CASE WHEN NOT indisready THEN '" .. stamps.UNBUILT .. [['
    WHEN indexprs IS NULL AND indpred IS NULL THEN pg_catalog.concat(indkey, indimmediate,
      indcollation::pg_catalog.oid[]::pg_catalog.regcollation[])
    ELSE pg_catalog.split_part(pg_catalog.pg_get_indexdef(indexrelid), ' USING ', 2) END
  FROM pg_catalog.pg_index WHERE indrelid = %s AND (indisunique OR indisexclusion) ORDER BY 1)::pg_catalog.text]]

-- All that a table or a view runs by itself, but for the bodies of functions. It is '' if there is no such relation.
stamps.attached_code = [[
coalesce((SELECT pg_catalog.hashtext(pg_catalog.concat(relrowsecurity,
    ARRAY(SELECT ROW(tgfoid::pg_catalog.regproc, tgtype, tgenabled, tgqual IS NULL) FROM pg_catalog.pg_trigger
      WHERE tgrelid = c.oid AND ]] .. stamps.is_users_trigger .. [[ ORDER BY tgname),
    ARRAY(SELECT pg_catalog.concat(ev_enabled, pg_catalog.pg_get_ruledef(oid)) FROM pg_catalog.pg_rewrite
      WHERE ev_class = c.oid ORDER BY rulename),
    ARRAY(SELECT ROW(polcmd, pg_catalog.pg_get_expr(polqual, polrelid), pg_catalog.pg_get_expr(polwithcheck, polrelid))
      FROM pg_catalog.pg_policy WHERE polrelid = c.oid ORDER BY polname)))::pg_catalog.text
  FROM pg_catalog.pg_class c WHERE c.oid = %s), '')]]

-- A view's query.
stamps.view = "coalesce(pg_catalog.hashtext(pg_catalog.pg_get_viewdef(%s)), 0)::pg_catalog.text"

-- An aggregate over the rows of pg_proc that have one name. It takes nothing.
stamps.overloads = [[
coalesce(pg_catalog.sum(CASE WHEN prokind <> 'a' AND pronamespace <> 'pg_catalog'::pg_catalog.regnamespace
  THEN pg_catalog.hashtext(pg_catalog.pg_get_functiondef(pg_proc.oid)) END), 0)::pg_catalog.text]]

-- The same for the name that it takes, as a literal.
stamps.routine = "(SELECT " .. stamps.overloads .. " FROM pg_catalog.pg_proc WHERE proname = %s)"

return stamps
