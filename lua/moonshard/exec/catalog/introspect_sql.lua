-- The queries that read pg_catalog. Every name that they look for is a parameter.
local stamps = require "moonshard.exec.catalog.stamps"
local stored_code = require "moonshard.exec.catalog.stored_code_sql"
local view_sql = require "moonshard.exec.catalog.view_sql"
local unique_indexes = require "moonshard.exec.catalog.unique_indexes_sql"

local queries = {}

-- An expression that differs when a table's columns do. It takes the table's oid.
queries.stamp = [[
ARRAY(SELECT ROW(attname, pg_catalog.format_type(atttypid, atttypmod), attcollation::pg_catalog.regcollation)
  FROM pg_catalog.pg_attribute WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped
  ORDER BY attnum)::pg_catalog.text]]

-- $1 is a relation's quoted name. The one row, if it exists, is a Relation as JSON.
queries.relation = [[
WITH RECURSIVE target AS (
  SELECT c.oid, c.relkind, c.relrowsecurity, n.nspname
  FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
  WHERE c.oid = pg_catalog.to_regclass($1)
), base (attnum, type, typmod, not_null) AS (
  SELECT attnum, atttypid, atttypmod, attnotnull FROM pg_catalog.pg_attribute
  WHERE attrelid = pg_catalog.to_regclass($1) AND attnum > 0 AND NOT attisdropped
  UNION ALL
  SELECT b.attnum, t.typbasetype, t.typtypmod, b.not_null OR t.typnotnull
  FROM base b JOIN pg_catalog.pg_type t ON t.oid = b.type AND t.typtype = 'd'
), columns AS (
  SELECT a.attnum, a.attname, a.atttypid::pg_catalog.regtype::pg_catalog.text AS declared_type,
  pg_catalog.json_build_object(
    'name', a.attname,
    'type', CASE WHEN t.oid <> pg_catalog.to_regtype('pg_catalog.' || pg_catalog.quote_ident(t.typname))
      THEN t.typnamespace::pg_catalog.regnamespace || '.' || t.typname ELSE t.typname::pg_catalog.text END,
    'type_oid', t.oid::pg_catalog.int8,
    'type_sql', pg_catalog.format_type(a.atttypid, a.atttypmod),
    'typmod', b.typmod,
    'element_base', (SELECT base.typname FROM pg_catalog.pg_type element
      JOIN pg_catalog.pg_type base ON base.oid = element.typbasetype WHERE element.oid = t.typelem),
    'collation', CASE WHEN o.collprovider <> 'd' THEN o.oid::pg_catalog.regcollation END,
    'enum', CASE WHEN t.typtype = 'e' THEN true END,
    'domain', CASE WHEN declared.typtype = 'd' THEN true END,
    'deterministic', coalesce(o.collisdeterministic, true),
    'not_null', b.not_null,
    'default', CASE WHEN a.attgenerated = ''
      THEN coalesce(pg_catalog.pg_get_expr(d.adbin, d.adrelid), declared.typdefault) END,
    'identity', a.attidentity <> '',
    'sequences', (SELECT pg_catalog.json_agg(s.relname) FROM pg_catalog.pg_depend
      JOIN pg_catalog.pg_class s ON classid = s.tableoid AND objid = s.oid AND s.relkind = 'S'
      WHERE refclassid = 'pg_catalog.pg_class'::pg_catalog.regclass AND refobjid = a.attrelid
        AND refobjsubid = a.attnum),
    'always', CASE WHEN a.attidentity = 'a' THEN true END,
    'generated', a.attgenerated <> '') AS entry
  FROM target CROSS JOIN base b
  JOIN pg_catalog.pg_type t ON t.oid = b.type AND t.typtype <> 'd'
  JOIN pg_catalog.pg_attribute a ON a.attrelid = target.oid AND a.attnum = b.attnum
  JOIN pg_catalog.pg_type declared ON declared.oid = a.atttypid
  LEFT JOIN pg_catalog.pg_collation o ON o.oid = a.attcollation
  LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
), indexes AS (
  SELECT i.indexrelid, c.relname, i.indisprimary, i.indexprs IS NULL AS is_plain,
    i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL AS is_unique,
    ARRAY(SELECT a.attname FROM pg_catalog.generate_series(0, i.indnkeyatts - 1) k
      JOIN pg_catalog.pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[k] ORDER BY k) AS columns
  FROM target JOIN pg_catalog.pg_index i ON i.indrelid = target.oid
  JOIN pg_catalog.pg_class c ON c.oid = i.indexrelid
)
SELECT pg_catalog.json_strip_nulls(pg_catalog.json_build_object(
  'schema', nspname,
  'kind', relkind,
  'row_security', NULLIF(relrowsecurity, false),
  'stamp', ]] .. queries.stamp:format("target.oid") .. [[,
  'stamps', pg_catalog.json_build_object(
    'defaults', ]] .. stamps.defaults:format("target.oid") .. [[,
    'unique_indexes', ]] .. stamps.unique_indexes:format("target.oid") .. [[,
    'trigger_events', ]] .. stamps.trigger_events:format("target.oid") .. [[,
    'trigger_functions', ]] .. stamps.trigger_functions:format("target.oid") .. [[,
    'view', CASE WHEN relkind = 'v' THEN ]] .. stamps.view:format("target.oid") .. [[ END),
  'view', CASE WHEN relkind = 'v' THEN ]] .. view_sql.definition:format("target.oid") .. [[ END,
  'columns', ARRAY(SELECT entry FROM columns ORDER BY attnum),
  'declared_types', (SELECT pg_catalog.json_object_agg(attname, declared_type ORDER BY attnum) FROM columns),
  'null_row', '{' || pg_catalog.array_to_string(
    ARRAY(SELECT pg_catalog.to_json(attname)::pg_catalog.text || ':null' FROM columns ORDER BY attnum), ',') || '}',
  'relatives', (WITH RECURSIVE
    above (id) AS (SELECT inhparent FROM pg_catalog.pg_inherits WHERE inhrelid = target.oid
      UNION SELECT inhparent FROM above JOIN pg_catalog.pg_inherits ON inhrelid = id),
    below (id) AS (SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent = target.oid
      UNION SELECT inhrelid FROM below JOIN pg_catalog.pg_inherits ON inhparent = id)
    SELECT pg_catalog.json_agg(pg_catalog.json_build_object('schema', s.nspname, 'name', r.relname) ORDER BY r.oid)
    FROM pg_catalog.pg_class r JOIN pg_catalog.pg_namespace s ON s.oid = r.relnamespace
    WHERE r.oid = ANY (ARRAY(TABLE above UNION TABLE below))),
  'primary_key', (SELECT columns FROM indexes WHERE indisprimary),
  'indexes', ARRAY(SELECT pg_catalog.json_build_object('columns', columns, 'unique', is_unique)
    FROM indexes WHERE is_plain ORDER BY indexrelid),
  'unique_indexes', ]] .. unique_indexes .. [[,
  'exclusions', (SELECT pg_catalog.json_agg(pg_catalog.json_build_object('name', conname, 'equal', ARRAY(
      SELECT attname FROM pg_catalog.generate_subscripts(conexclop, 1) k
      JOIN pg_catalog.pg_attribute ON attrelid = conrelid AND attnum = conkey[k] AND attcollation = indcollation[k - 1]
      JOIN pg_catalog.pg_opclass class ON class.oid = indclass[k - 1] AND opcdefault
      JOIN pg_catalog.pg_operator o ON o.oid = conexclop[k] AND oprname = '=' ORDER BY k)) ORDER BY conname)
    FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_index ON indexrelid = conindid
    WHERE conrelid = target.oid AND conexclop IS NOT NULL),
  'has_unnamed_code', NULLIF(EXISTS (]] .. stored_code.unnamed_functions .. [[), false),
  'object_names', ARRAY(SELECT relname FROM indexes
    UNION SELECT conname FROM pg_catalog.pg_constraint WHERE conrelid = target.oid AND contype NOT IN ('t', 'n')
    ORDER BY 1)
)) AS relation
FROM target]]

-- $1 is a function's bare name, or NULL for all.
queries.routines = [[
SELECT proname AS name,
  ]] .. stamps.overloads .. [[ AS stamp,
  pg_catalog.bool_or(prokind = 'a') AS aggregate,
  pg_catalog.bool_or(proretset) AS returns_set,
  pg_catalog.bool_or(provolatile = 'v') AS volatile,
  pg_catalog.bool_or(provolatile = 's') AS stable,
  pg_catalog.bool_and(pronamespace = 'pg_catalog'::pg_catalog.regnamespace) AS builtin
FROM pg_catalog.pg_proc
WHERE $1::pg_catalog.name IS NULL OR proname = $1
GROUP BY proname]]

-- $1 lists index names. $2 is their schema, or NULL for the search path.
queries.indexes = [[
SELECT c.relname AS name, t.relname AS table_name
FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_index i ON i.indexrelid = c.oid
JOIN pg_catalog.pg_class t ON t.oid = i.indrelid
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relname = ANY ($1::pg_catalog.name[])
  AND coalesce(n.nspname = $2::pg_catalog.name, pg_catalog.pg_table_is_visible(c.oid))
ORDER BY c.oid]]

return queries
