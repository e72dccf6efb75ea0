-- The queries that read the code stored in a database. Each gives one row: `rows`, a JSON list of moonshard.Code,
-- `age`, the seconds by which the transaction's snapshot may be behind, and for a table the `stamp` of its code.
local references = require "moonshard.sql.references"
local sorted_keys = require("moonshard.util.collections").sorted_keys
local stamps = require "moonshard.exec.catalog.stamps"
local view_sql = require "moonshard.exec.catalog.view_sql"

local queries = {}

local function as_json(rows)
  return [[
SELECT pg_catalog.to_json(ARRAY(
    SELECT DISTINCT pg_catalog.jsonb_strip_nulls(pg_catalog.to_jsonb(found)) FROM (]] .. rows .. [[) found ORDER BY 1
  ))::pg_catalog.text AS rows,
  CASE WHEN pg_catalog.current_setting('transaction_isolation') LIKE 'read%' THEN 0 ELSE pg_catalog.date_part('epoch',
    pg_catalog.statement_timestamp() - pg_catalog.transaction_timestamp()) END AS age]]
end

-- SQL that calls the function with the given oid. The star stands for whatever arguments it takes.
local function call_of(oid)
  return ([[(SELECT pg_catalog.format('%%s.%%I(*)', f.pronamespace::pg_catalog.regnamespace, f.proname)
    FROM pg_catalog.pg_proc f WHERE f.oid = %s)]]):format(oid)
end

-- The actions of foreign keys that can make two rows equal in a unique index, as moonshard.ReferentialAction.
-- CASCADE cannot if the index has the whole foreign key, nor SET NULL if a NULL keeps the row from conflicting.
local ACTIONS = [[
SELECT 'action', NULL, 'SELECT', event, NULL, NULL, NULL, NULL, pg_catalog.jsonb_build_object(
  'schema', nspname, 'table', relname,
  'key', ARRAY(SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = conrelid AND attnum = ANY (parts)),
  'set_off_by', CASE event WHEN 'update' THEN ARRAY(SELECT attname FROM pg_catalog.pg_attribute
    WHERE attrelid = target.oid AND CASE WHEN cascaded
      THEN EXISTS (SELECT FROM pg_catalog.pg_constraint f WHERE f.confrelid = attrelid AND attnum = ANY (f.confkey))
      ELSE k.conkey[pg_catalog.array_position(k.confkey, attnum)] = ANY (used) OR action <> 'c'
        AND attnum = ANY (k.confkey) END) END)
FROM target, reached JOIN pg_catalog.pg_constraint k ON confrelid = reached.oid
JOIN pg_catalog.pg_index i ON indrelid = conrelid AND indisunique
JOIN pg_catalog.pg_class c ON c.oid = conrelid JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace,
LATERAL (VALUES ('update', confupdtype), ('delete', confdeltype)) actions (event, action),
LATERAL (SELECT (indkey::pg_catalog.int2[])[0:indnkeyatts - 1]) plain (parts),
LATERAL (SELECT parts || ARRAY(SELECT refobjsubid::pg_catalog.int2 FROM pg_catalog.pg_depend
  WHERE classid = c.tableoid AND objid = indexrelid AND refobjid = indrelid)) mentioned (used)
WHERE conkey && used AND CASE action WHEN 'd' THEN true WHEN 'c' THEN event = 'update' AND NOT conkey <@ parts
  WHEN 'n' THEN NOT conkey && parts OR pg_catalog.to_jsonb(i) ->> 'indnullsnotdistinct' = 'true' END]]

-- Names the relation for `queries.table`, which must follow in the same round trip. Planning that query takes several
-- times as long as running it, and with a parameter of its own a server would plan its first five runs afresh.
queries.choose_table = "SELECT pg_catalog.set_config('moonshard.code_of', $1, true)"
local CHOSEN = "pg_catalog.to_regclass(pg_catalog.current_setting('moonshard.code_of'))"
local TABLE_REACHED = [[(SELECT ARRAY[nspname, relname] FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = coalesce(pg_catalog.pg_partition_root(reached.oid), reached.oid) AND reached.oid <> target.oid)]]

-- A write also fires the triggers of the table's partitions and children, and those of the tables whose foreign keys
-- cascade from it.
queries.table = as_json([[
WITH RECURSIVE target AS (SELECT ]] .. CHOSEN .. [[::pg_catalog.oid AS oid),
reached (oid, cascaded) AS (
  SELECT oid, false FROM target
  UNION
  SELECT e.child, r.cascaded OR e.cascaded FROM reached r, LATERAL (
    SELECT inhrelid, false FROM pg_catalog.pg_inherits WHERE inhparent = r.oid
    UNION ALL
    SELECT k.conrelid, true FROM pg_catalog.pg_trigger g JOIN pg_catalog.pg_constraint k ON k.oid = g.tgconstraint
    WHERE g.tgrelid = r.oid AND k.confrelid = r.oid
      AND (k.confupdtype IN ('c', 'n', 'd') OR k.confdeltype IN ('c', 'n', 'd'))
  ) e (child, cascaded)
)
SELECT 'trigger' AS kind, tgname::pg_catalog.text AS name,
  pg_catalog.concat_ws(', ', 'SELECT ' || ]] .. call_of "tgfoid" .. [[,
    pg_catalog.substring(pg_catalog.pg_get_triggerdef(g.oid), ' WHEN (\(.*\)) EXECUTE FUNCTION ')) AS body,
  CASE WHEN NOT cascaded THEN pg_catalog.concat_ws(' ', CASE WHEN tgtype & 4 > 0 THEN 'insert' END,
      CASE WHEN tgtype & 8 > 0 THEN 'delete' END, CASE WHEN tgtype & 16 > 0 THEN 'update' END,
      CASE WHEN tgtype & 32 > 0 THEN 'truncate' END)
    ELSE pg_catalog.concat_ws(' ', CASE WHEN tgtype & 24 > 0 THEN 'delete' END,
      CASE WHEN tgtype & 16 > 0 THEN 'update' END, CASE WHEN tgtype & 32 > 0 THEN 'truncate' END) END AS events,
  tgtype & 3 = 3 AND NOT cascaded AS before_row, tgtype & 64 > 0 AS instead,
  pg_catalog.array_remove(ARRAY[tgoldtable, tgnewtable], NULL) AS transition_tables,
  ]] .. TABLE_REACHED .. [[ AS other_table, NULL::pg_catalog.jsonb AS action
FROM target, reached JOIN pg_catalog.pg_trigger g ON tgrelid = reached.oid
WHERE ]] .. stamps.is_users_trigger .. [[ AND tgenabled <> 'D'
UNION ALL
SELECT 'cascade', NULL, 'SELECT', 'update delete', NULL, NULL, NULL, ]] .. TABLE_REACHED .. [[, NULL
FROM target, reached WHERE cascaded
UNION ALL
SELECT *, NULL, NULL FROM (
SELECT CASE ev_type WHEN '1' THEN 'view' ELSE 'rule' END, rulename,
  CASE ev_type WHEN '1' THEN pg_catalog.pg_get_viewdef(ev_class) ELSE pg_catalog.pg_get_ruledef(w.oid) END,
  (ARRAY['select', 'update', 'insert', 'delete'])[ev_type::pg_catalog.text::pg_catalog.int4], NULL::boolean,
  is_instead AND ev_type <> '1', NULL::pg_catalog.name[]
FROM target JOIN pg_catalog.pg_rewrite w ON ev_class = target.oid WHERE ev_enabled <> 'D'
  AND NOT ]] .. view_sql.keeps_query:format("ev_class") .. [[

UNION ALL
SELECT 'policy', polname, 'SELECT ' || pg_catalog.concat_ws(', ', pg_catalog.pg_get_expr(polqual, polrelid),
    pg_catalog.pg_get_expr(polwithcheck, polrelid)),
  CASE polcmd WHEN 'a' THEN 'insert' WHEN 'w' THEN 'update' WHEN 'd' THEN 'delete' ELSE 'select' END, NULL, NULL, NULL
FROM target JOIN pg_catalog.pg_class c ON c.oid = target.oid AND relrowsecurity
JOIN pg_catalog.pg_policy ON polrelid = c.oid
UNION ALL
SELECT 'default', attname, 'SELECT ' || pg_catalog.pg_get_expr(adbin, adrelid),
  CASE attgenerated WHEN '' THEN 'default' ELSE 'insert update' END, NULL, NULL, NULL
FROM target JOIN pg_catalog.pg_attrdef ON adrelid = target.oid
JOIN pg_catalog.pg_attribute ON attrelid = adrelid AND attnum = adnum
WHERE pg_catalog.strpos(pg_catalog.pg_get_expr(adbin, adrelid), 'nextval(') <> 1
UNION ALL
SELECT 'constraint', NULL, 'SELECT ' || pg_catalog.pg_get_expr(conbin, conrelid), 'insert update', NULL, NULL, NULL
FROM target JOIN pg_catalog.pg_constraint ON conrelid = target.oid AND contype = 'c'
UNION ALL
SELECT 'index', NULL, 'SELECT ' || pg_catalog.concat_ws(', ', pg_catalog.pg_get_expr(indexprs, indrelid),
    pg_catalog.pg_get_expr(indpred, indrelid)), 'insert update', NULL, NULL, NULL
FROM target JOIN pg_catalog.pg_index ON indrelid = target.oid
WHERE EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = 'pg_catalog.pg_class'::pg_catalog.regclass
  AND objid = indexrelid AND refclassid IN ('pg_catalog.pg_proc'::pg_catalog.regclass,
    'pg_catalog.pg_operator'::pg_catalog.regclass))
UNION ALL
SELECT 'domain', attname, 'SELECT NULL::' || atttypid::pg_catalog.regtype, 'insert update', NULL, NULL, NULL
FROM target JOIN pg_catalog.pg_attribute ON attrelid = target.oid AND attnum > 0
JOIN pg_catalog.pg_type t ON t.oid = atttypid AND typtype = 'd'
) code UNION ALL ]] .. ACTIONS) .. ", " .. stamps.attached_code:format(CHOSEN) .. " AS stamp"

-- $1 is a bare name, here and below. An aggregate's body is a call of each function that it is made of.
queries["function"] = as_json([[
SELECT 'function' AS kind, proname AS name, nspname AS schema, pg_catalog.pg_function_is_visible(p.oid) AS visible,
  CASE prokind WHEN 'a' THEN 'sql' ELSE lanname END AS language,
  CASE WHEN prokind = 'a' THEN (SELECT 'SELECT ' || pg_catalog.string_agg(]] .. call_of "part" .. [[, ', ')
      FROM pg_catalog.pg_aggregate, pg_catalog.unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn,
        aggminvtransfn, aggmfinalfn]::pg_catalog.oid[]) part WHERE aggfnoid = p.oid)
    ELSE coalesce('CREATE FUNCTION f() ' || pg_catalog.pg_get_function_sqlbody(p.oid), prosrc) END AS body,
  'SELECT ' || pg_catalog.pg_get_expr(proargdefaults, 0) AS argument_defaults,
  CASE prokind WHEN 'f' THEN pronargs - pronargdefaults END AS min_arguments,
  CASE WHEN prokind = 'f' AND provariadic = 0 THEN pronargs END AS max_arguments,
  provolatile = 'v' AS volatile,
  (SELECT pg_catalog.substr(setting, 13) FROM pg_catalog.unnest(proconfig) setting
    WHERE pg_catalog.starts_with(setting, 'search_path=')) AS search_path,
  EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e') AS extension
FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
JOIN pg_catalog.pg_language l ON l.oid = prolang
WHERE proname = $1]])

queries.operator = as_json([[
SELECT 'operator' AS kind, 'SELECT ' || ]] .. call_of "oprcode" .. [[ AS body
FROM pg_catalog.pg_operator WHERE oprname = $1 AND oid >= 16384 AND oprcode <> 0]])

-- What a cast to the type may run: its cast functions, and a domain's checks, default and base type.
queries.type = as_json([[
SELECT 'type' AS kind, 'SELECT ' || part AS body FROM pg_catalog.pg_type t, LATERAL (
  SELECT ]] .. call_of "castfunc" .. [[ FROM pg_catalog.pg_cast WHERE casttarget = t.oid AND castfunc >= 16384
  UNION ALL SELECT pg_catalog.pg_get_expr(conbin, conrelid) FROM pg_catalog.pg_constraint WHERE contypid = t.oid
  UNION ALL SELECT pg_catalog.pg_get_expr(typdefaultbin, 0)
  UNION ALL SELECT 'NULL::' || typbasetype::pg_catalog.regtype WHERE typtype = 'd') parts (part)
WHERE typname = $1 AND part IS NOT NULL]])

-- The functions that a statement may run without naming them: those behind casts, and behind operators such as `+`.
queries.unnamed_functions = [[
SELECT label, p.oid FROM (
  SELECT 'operator ' || oid::pg_catalog.regoperator, oprcode::pg_catalog.oid FROM pg_catalog.pg_operator
  WHERE oid >= 16384 AND oprname IN (']] .. table.concat(sorted_keys(references.STANDARD_OPERATORS), "', '") .. [[')
  UNION ALL
  SELECT pg_catalog.format('the cast from %s to %s', castsource::pg_catalog.regtype, casttarget::pg_catalog.regtype),
    castfunc FROM pg_catalog.pg_cast WHERE oid >= 16384 AND (castcontext <> 'e' OR casttarget < 16384)
) used (label, id) JOIN pg_catalog.pg_proc p ON p.oid = id
JOIN pg_catalog.pg_language l ON l.oid = prolang AND lanname NOT IN ('c', 'internal')
WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')]]

-- $1 is always ''.
queries.unnamed = as_json("SELECT 'unnamed' AS kind, label AS name, 'SELECT ' || " .. call_of "u.oid" .. " AS body "
  .. "FROM (" .. queries.unnamed_functions .. ") u WHERE $1 = ''")

return queries
