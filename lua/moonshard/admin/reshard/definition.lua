-- Reads one physical table's definition, as the parts from which a table like it is made under another name.
local definition = {}

---@class moonshard.ReshardColumn
---@field name string
---@field type string as SQL
---@field key_type string the name of its base type, as a sharding key is read
---@field collation? string
---@field inexact? true that collation is nondeterministic
---@field not_null boolean
---@field default? string also the expression of a generated column
---@field generated? "STORED"|"VIRTUAL"
---@field identity? "ALWAYS"|"BY DEFAULT"
---@field sequence? { sql: string, name: string, type: string, options: string, grants: string[], comment: string? }
---one that it owns

---An index, or a constraint other than a foreign key.
---@class moonshard.ReshardPart
---@field name string
---@field kind string "index", or as in `pg_constraint.contype`
---@field sql string
---@field unique? boolean
---@field comment? string
---@field index_comment? string on a constraint's index
---@field statistics? string what follows ALTER INDEX, to set its statistics targets
---@field identifies? boolean it is the replica identity
---@field clusters? boolean CLUSTER orders the table by it

---@class moonshard.ReshardTrigger
---@field name string
---@field sql string
---@field enabled string as in `pg_trigger.tgenabled`
---@field per_row boolean
---@field comment? string
---@field inherited? true a partition has it from its table

---@class moonshard.ReshardDefinition
---@field schema string
---@field is_plain boolean it is an ordinary or a partitioned table, and INHERITS joins it to no other
---@field partition_key? string what follows PARTITION BY
---@field partition_of? { schema: string, name: string, bound: string }
---@field partitions { schema: string, name: string }[]
---@field is_shell boolean
---@field unlogged boolean
---@field options? string its storage parameters
---@field owner string
---@field columns moonshard.ReshardColumn[]
---@field key string[] the primary key's columns, or those of a unique key that has no NULLs; may be empty
---@field parts moonshard.ReshardPart[]
---@field triggers moonshard.ReshardTrigger[]
---@field settings string[][] grants, comments and the like: the SQL before and after the table's name
---@field policies string[][] in the same form
---@field table_sql string its name, as `triggers` have it

local ROLE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"
  .. " || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END"

local READ = ([[
SELECT n.nspname AS schema, c.oid::regclass::text AS table_sql, c.relowner::regrole::text AS owner,
  c.relkind = 'p' OR c.relkind = 'r'
    AND (c.relispartition OR NOT EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhrelid, inhparent))) AS is_plain,
  pg_get_partkeydef(c.oid) AS partition_key,
  (SELECT json_build_object('schema', s.nspname, 'name', p.relname, 'bound', pg_get_expr(c.relpartbound, c.oid))
    FROM pg_inherits JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace s ON s.oid = p.relnamespace
    WHERE inhrelid = c.oid AND c.relispartition) AS partition_of,
  ARRAY(SELECT json_build_object('schema', s.nspname, 'name', p.relname)
    FROM pg_inherits JOIN pg_class p ON p.oid = inhrelid JOIN pg_namespace s ON s.oid = p.relnamespace
    WHERE inhparent = c.oid AND p.relispartition ORDER BY s.nspname, p.relname) AS partitions,
  EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'moonshard_shell') AS is_shell,
  c.relpersistence = 'u' AS unlogged, nullif(array_to_string(c.reloptions || ARRAY(
    SELECT 'toast.' || unnest(reloptions) FROM pg_class WHERE oid = c.reltoastrelid), ', '), '') AS options,
  ARRAY(SELECT json_build_object('name', attname, 'type', format_type(atttypid, atttypmod), 'not_null', attnotnull,
      'key_type', (WITH RECURSIVE base AS (SELECT t.typname, t.typtype, t.typbasetype UNION ALL
          SELECT b.typname, b.typtype, b.typbasetype FROM pg_type b JOIN base ON b.oid = base.typbasetype)
        SELECT CASE typtype WHEN 'e' THEN 'text' ELSE typname END FROM base WHERE typtype <> 'd'),
      'collation', nullif(attcollation, t.typcollation)::regcollation::text, 'default', pg_get_expr(adbin, adrelid),
      'inexact', (SELECT true FROM pg_collation l WHERE l.oid = attcollation AND NOT collisdeterministic),
      'generated', CASE attgenerated WHEN 's' THEN 'STORED' WHEN 'v' THEN 'VIRTUAL' END,
      'identity', CASE WHEN NOT c.relispartition
        THEN CASE attidentity WHEN 'a' THEN 'ALWAYS' WHEN 'd' THEN 'BY DEFAULT' END END,
      'sequence', (SELECT json_build_object('sql', s.oid::regclass::text, 'name', s.relname, 'type', seqtypid::regtype,
          'options', format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', seqincrement, seqmin, seqmax,
            seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' END),
          'comment', obj_description(s.oid, 'pg_class'),
          'grants', ARRAY(SELECT privilege_type || ' TO ' || <role> FROM aclexplode(s.relacl)
            WHERE grantee <> s.relowner))
        FROM pg_sequence JOIN pg_class s ON s.oid = seqrelid
        WHERE s.oid = pg_get_serial_sequence(c.oid::regclass::text, attname)::regclass
          AND NOT (c.relispartition AND attidentity <> '')))
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns,
  coalesce((SELECT array_agg(attname ORDER BY position)
    FROM pg_constraint k, unnest(conkey) WITH ORDINALITY u (number, position), pg_attribute
    WHERE conrelid = c.oid AND contype IN ('p', 'u') AND attrelid = c.oid AND attnum = number
    GROUP BY contype, conname HAVING bool_and(attnotnull) ORDER BY contype, conname LIMIT 1), '{}') AS key,
  ARRAY(SELECT part FROM (
    SELECT contype <> 'p', conname, json_build_object('name', conname, 'kind', contype,
      'sql', pg_get_constraintdef(k.oid), 'comment', obj_description(k.oid, 'pg_constraint'),
      'index_comment', obj_description(conindid, 'pg_class'),
      'clusters', (SELECT indisclustered FROM pg_index WHERE indexrelid = conindid),
      'identifies', (SELECT indisreplident FROM pg_index WHERE indexrelid = conindid))
    FROM pg_constraint k WHERE conrelid = c.oid AND contype IN ('p', 'u', 'c', 'x')
    UNION ALL
    SELECT true, x.relname, json_build_object('name', x.relname, 'kind', 'index', 'unique', indisunique,
      'statistics', (SELECT string_agg(format('ALTER %s SET STATISTICS %s', attnum, attstattarget), ', '
        ORDER BY attnum) FROM pg_attribute WHERE attrelid = x.oid AND attstattarget >= 0),
      'sql', substring(pg_get_indexdef(x.oid), '^(?:[^"]|"[^"]*")*? (USING .*)$'),
      'comment', obj_description(x.oid, 'pg_class'), 'identifies', indisreplident, 'clusters', indisclustered)
    FROM pg_index JOIN pg_class x ON x.oid = indexrelid WHERE indrelid = c.oid AND indisvalid
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND conindid = x.oid AND contype <> 'f')
  ) parts (later, name, part) ORDER BY later, name) AS parts,
  ARRAY(SELECT json_build_object('name', tgname, 'sql', pg_get_triggerdef(g.oid), 'enabled', tgenabled,
      'per_row', tgtype & 1 = 1, 'comment', obj_description(g.oid, 'pg_trigger'),
      'inherited', nullif(tgparentid <> 0, false))
    FROM pg_trigger g WHERE tgrelid = c.oid AND NOT tgisinternal AND tgname !~ '^moonshard_(shell$|lookup_|reshard_)'
    ORDER BY tgname) AS triggers,
  ARRAY(SELECT json_build_array(before, after) FROM (
    SELECT 'GRANT ' || privilege_type || ' ON', 'TO ' || <role> FROM aclexplode(c.relacl) WHERE grantee <> c.relowner
    UNION ALL SELECT format('GRANT %s (%I) ON', privilege_type, attname), 'TO ' || <role>
      FROM pg_attribute, aclexplode(attacl) WHERE attrelid = c.oid AND NOT attisdropped
    UNION ALL SELECT 'REVOKE ' || privilege || ' ON', 'FROM ' || c.relowner::regrole
      FROM unnest('{INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) privilege WHERE c.relacl IS NOT NULL
        AND NOT EXISTS (SELECT FROM aclexplode(c.relacl) WHERE grantee = c.relowner AND privilege_type = privilege)
    UNION ALL SELECT 'COMMENT ON TABLE', 'IS ' || quote_literal(obj_description(c.oid, 'pg_class'))
    UNION ALL SELECT before, after FROM pg_attribute JOIN pg_type t ON t.oid = atttypid, LATERAL (VALUES
        ('COMMENT ON COLUMN', format('.%I IS ', attname) || quote_literal(col_description(c.oid, attnum))),
        ('ALTER TABLE', format('ALTER %I SET STATISTICS ', attname) || nullif(attstattarget, -1)),
        ('ALTER TABLE', format('ALTER %I SET (', attname) || array_to_string(attoptions, ', ') || ')'),
        ('ALTER TABLE', format('ALTER %I SET COMPRESSION ', attname)
          || CASE to_jsonb(pg_attribute) ->> 'attcompression' WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END),
        ('ALTER TABLE', format('ALTER %I SET STORAGE ', attname) || CASE nullif(attstorage, typstorage)
          WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END)
      ) v (before, after) WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT 'ALTER TABLE', 'OF ' || nullif(c.reloftype, 0)::regtype
    UNION ALL SELECT 'ALTER TABLE', 'REPLICA IDENTITY ' || CASE c.relreplident WHEN 'f' THEN 'FULL'
      WHEN 'n' THEN 'NOTHING' END
  ) s (before, after) WHERE after IS NOT NULL ORDER BY before, after) AS settings,
  ARRAY(SELECT json_build_array(before, after) FROM (
    SELECT format('CREATE POLICY %I ON', policyname), concat('AS ', permissive, ' FOR ', cmd, ' TO ',
        (SELECT string_agg(quote_ident(name), ', ') FROM unnest(roles) name),
        ' USING (' || qual || ')', ' WITH CHECK (' || with_check || ')')
      FROM pg_policies WHERE schemaname = n.nspname AND tablename = c.relname
    UNION ALL SELECT 'ALTER TABLE', 'ENABLE ROW LEVEL SECURITY' WHERE c.relrowsecurity
    UNION ALL SELECT 'ALTER TABLE', 'FORCE ROW LEVEL SECURITY' WHERE c.relforcerowsecurity
    UNION ALL SELECT format('COMMENT ON POLICY %I ON', polname), 'IS ' || quote_literal(comment)
      FROM pg_policy p, obj_description(p.oid, 'pg_policy') comment WHERE polrelid = c.oid AND comment IS NOT NULL
  ) s (before, after) ORDER BY starts_with(before, 'COMMENT'), before, after) AS policies
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = to_regclass($1) AND c.relkind NOT IN ('i', 'I', 'c')]]):gsub("<role>", ROLE)

---@param on moonshard.ReshardConnection
---@param table_sql string with its schema
---@return moonshard.ReshardDefinition?
function definition.read(on, table_sql)
  return on:catalog(READ, table_sql)[1]
end

---@param found moonshard.ReshardDefinition
---@param name string
---@return moonshard.ReshardColumn?
function definition.column(found, name)
  for _, column in ipairs(found.columns) do
    if column.name == name then return column end
  end
end

local function flatten(value, parts)
  if type(value) ~= "table" then return table.insert(parts, tostring(value)) end
  local keys = {}
  for key in pairs(value) do keys[#keys + 1] = key end
  table.sort(keys)
  for _, key in ipairs(keys) do
    parts[#parts + 1] = key
    flatten(value[key], parts)
  end
end

---@param value table a definition, or some parts of one
---@return string text the same for equal values
function definition.text(value)
  local parts = {}
  flatten(value, parts)
  return table.concat(parts, "\0")
end

return definition
