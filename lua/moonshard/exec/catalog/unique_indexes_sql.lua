-- The part of a table's description that lists its unique indexes, as JSON. It takes the oid from `target`.
-- An index that is still being built counts once writes maintain it, as on one server.
return [[
ARRAY(SELECT pg_catalog.json_build_object(
    'name', c.relname,
    'table', (SELECT relname FROM pg_catalog.pg_class WHERE oid = i.indrelid),
    'predicate', pg_catalog.pg_get_expr(i.indpred, i.indrelid),
    'nulls_equal', NULLIF((pg_catalog.to_jsonb(i) ->> 'indnullsnotdistinct')::pg_catalog.bool, false),
    'deferrable', NULLIF(NOT i.indimmediate, false),
    'deferred', (SELECT true FROM pg_catalog.pg_constraint
      WHERE conrelid = i.indrelid AND conindid = i.indexrelid AND contype IN ('p', 'u') AND condeferred),
    'columns', ARRAY(SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = i.indrelid AND attnum > 0
      AND (attnum = ANY ((i.indkey::pg_catalog.int2[])[0:i.indnkeyatts - 1])
        OR attnum IN (SELECT refobjsubid FROM pg_catalog.pg_depend WHERE (i.indexprs IS NOT NULL
          OR i.indpred IS NOT NULL) AND classid = c.tableoid AND objid = c.oid AND refobjid = i.indrelid))
      ORDER BY attnum),
    'parts', ARRAY(SELECT pg_catalog.json_build_object(
        'sql', pg_catalog.pg_get_indexdef(i.indexrelid, k + 1, false),
        'column', a.attname,
        'collation', NULLIF(i.indcollation[k], 0)::pg_catalog.regcollation,
        'loose', CASE WHEN i.indcollation[k] <> a.attcollation AND NOT (SELECT collisdeterministic
          FROM pg_catalog.pg_collation WHERE oid = i.indcollation[k]) THEN true END,
        'equals', pg_catalog.format('OPERATOR(%s.%s)', o.oprnamespace::pg_catalog.regnamespace, o.oprname),
        'hashable', EXISTS (SELECT FROM pg_catalog.pg_amop h
          JOIN pg_catalog.pg_opclass hc ON hc.opcfamily = h.amopfamily AND hc.opcdefault
          JOIN pg_catalog.pg_am am ON am.oid = h.amopmethod AND am.amname = 'hash'
          JOIN pg_catalog.pg_amproc p ON p.amprocfamily = h.amopfamily AND p.amproclefttype = o.oprleft
            AND p.amprocnum = 2
          JOIN pg_catalog.pg_type t ON t.oid = o.oprleft AND (t.typtype <> 'p' OR t.typname = 'anyenum')
          WHERE h.amopopr = o.oid))
      FROM pg_catalog.generate_series(0, i.indnkeyatts - 1) k
      JOIN pg_catalog.pg_opclass class ON class.oid = i.indclass[k]
      JOIN pg_catalog.pg_amop m ON m.amopfamily = class.opcfamily AND m.amopstrategy = 3
        AND m.amoplefttype = class.opcintype AND m.amoprighttype = class.opcintype
      JOIN pg_catalog.pg_operator o ON o.oid = m.amopopr
      LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[k]
      ORDER BY k))
  FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class c ON c.oid = i.indexrelid
  WHERE i.indrelid = target.oid AND i.indisunique AND i.indisready AND NOT i.indisexclusion ORDER BY c.relname)]]
