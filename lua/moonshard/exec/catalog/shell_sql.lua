-- The SQL that recognises, describes and guards shell tables. docs/metadata.md describes what it stores.
local quote = require "moonshard.sql.quote"

local shell_sql = {}

-- An expression that takes a table's oid.
shell_sql.is_shell = "EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = %s AND tgname = 'moonshard_shell')"

local RAISE = [[
RAISE undefined_table USING MESSAGE = 'table ' || shell || ' is an empty shell: its rows are in other tables',
    HINT = 'Use it through moonshard.';]]

-- No trigger fires on SELECT, and a policy does not bind a superuser. But to plan any query on a table, PostgreSQL
-- evaluates the constant expressions of its extended statistics, so we put a call that fails there.
-- ANALYZE, CREATE INDEX and the like evaluate it too, and hold a stronger lock than a query does. So does the query
-- with which a foreign key looks for referring rows, which is known by its text. A query in a function fails under
-- any lock, except the one that validates a new foreign key.
---@type moonshard.MetadataTable
shell_sql.GUARDS = {
  name = "shell_v1",
  needed_by = "showing logical tables in the catalog",
  functions = {
    [[%s.shell_v1(shell pg_catalog.regclass) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog AS $$
DECLARE context text;
BEGIN
  GET DIAGNOSTICS context = PG_CONTEXT;
  IF context ~ '(?n) ONLY ".*" (x WHERE|WHERE|SET) .*[$][0-9]+(::.*)? OPERATOR[(]'
    OR split_part(context, chr(10), 2) !~* '^SQL (function|expression|statement " *(SELECT(?! fk[.]")|WITH|TABLE))' AND
    EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND relation = shell AND mode !~ '^(AccessShare|Row)')
  THEN RETURN true; END IF;
  ]] .. RAISE .. [[

END $$]],
    [[%s.shell_insert_v1() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog AS $$
DECLARE shell regclass := TG_RELID;
BEGIN
  ]] .. RAISE .. [[

END $$]],
  },
}

-- CREATE TABLE ... (LIKE other INCLUDING ALL) has copied the other shell's statistics, which go first.
local GUARD = [[
DECLARE shell pg_catalog.regclass := %s; home pg_catalog.text := %s; name pg_catalog.text; owner pg_catalog.regrole;
BEGIN
  FOR name IN SELECT stxnamespace::pg_catalog.regnamespace || '.' || pg_catalog.quote_ident(stxname)
    FROM pg_catalog.pg_statistic_ext WHERE stxrelid = shell
  LOOP EXECUTE 'DROP STATISTICS ' || name; END LOOP;
  SELECT relnamespace::pg_catalog.regnamespace || '.moonshard_shell_'
    || pg_catalog.replace(pg_catalog.gen_random_uuid()::pg_catalog.text, '-', ''), relowner
  INTO name, owner FROM pg_catalog.pg_class WHERE oid = shell;
  EXECUTE pg_catalog.format('CREATE STATISTICS %%s ON (%%I.shell_v1(%%L)) FROM %%s', name, home, shell, shell);
  EXECUTE pg_catalog.format('ALTER STATISTICS %%s OWNER TO %%s', name, owner);
  EXECUTE pg_catalog.format('CREATE TRIGGER moonshard_shell BEFORE INSERT ON %%s FOR EACH ROW
    EXECUTE FUNCTION %%I.shell_insert_v1()', shell, home);
  EXECUTE pg_catalog.format('ALTER TABLE %%s ENABLE ALWAYS TRIGGER moonshard_shell', shell);
END;]]

---@param name string of a new, empty table, as SQL
---@param home string the schema of the `GUARDS`
---@return string plpgsql makes that table a shell
function shell_sql.guard(name, home)
  return GUARD:format(quote.string(name), quote.string(home))
end

---@param sql string
---@return string plpgsql
function shell_sql.execute(sql)
  return ("EXECUTE %s;"):format(quote.string(sql))
end

---@param name string a table's, as SQL
---@param sql string
---@return string plpgsql runs the SQL, unless a table that is no shell has taken the name
function shell_sql.on_shell(name, sql)
  local oid = ("pg_catalog.to_regclass(%s)"):format(quote.string(name))
  return ("IF %s THEN %s END IF;"):format(shell_sql.is_shell:format(oid), shell_sql.execute(sql))
end

-- A mistake in the user's DDL is left for the nodes to report. If they accept it, the default source lacks something,
-- such as a type that only one source has, and that must not stop the DDL.
local MIRRORING = [[duplicate_table THEN RAISE;
  WHEN syntax_error_or_access_rule_violation OR data_exception OR invalid_schema_name]]
-- The user did not ask for a repair, so it must not fail on a dependent view, a missing privilege or a racing host.
local REPAIRING = [[syntax_error_or_access_rule_violation OR data_exception OR invalid_schema_name OR unique_violation
  OR dependent_objects_still_exist OR feature_not_supported OR read_only_sql_transaction]]

local function block(steps, tolerated)
  local parts = {}
  for i, step in ipairs(steps) do parts[i] = ("BEGIN %s EXCEPTION WHEN %s THEN NULL; END;"):format(step, tolerated) end
  return "DO " .. quote.string("BEGIN " .. table.concat(parts, "\n") .. " END")
end

---@param step string PL/pgSQL that runs a user's DDL on shells
---@return string sql
function shell_sql.mirror(step)
  return block({ step }, MIRRORING)
end

---@param steps string[] PL/pgSQL; each is done or skipped by itself
---@return string sql
function shell_sql.repair(steps)
  return block(steps, REPAIRING)
end

---A column, a constraint, or an index that is no constraint's.
---@class moonshard.TablePart
---@field kind "column"|"constraint"|"index"
---@field name string
---@field type? string of a column
---@field sql? string what follows its name in a definition
---@field unique? boolean of an index
---@field refers_to? { schema: string, name: string, sql: string } of a foreign key

---@class moonshard.TableDescription
---@field can_prepare boolean the server allows two-phase commit
---@field current_schema? string
---@field schema? string nil if there is no such relation, like the rest
---@field is_table? boolean
---@field is_shell? boolean
---@field owner? string as SQL
---@field grants? { privilege: string, role: string }[]
---@field parts? moonshard.TablePart[]

-- $1 is a quoted name. $2 asks for the parts' `sql`, which takes a lock on the table. The one value is JSON.
-- A node's own sequences mean nothing on the default source, so the defaults that use them are left out.
shell_sql.describe = [[
SELECT pg_catalog.json_strip_nulls(pg_catalog.json_build_object(
  'can_prepare', pg_catalog.current_setting('max_prepared_transactions') <> '0',
  'current_schema', pg_catalog.current_schema(),
  'schema', n.nspname, 'is_table', c.relkind IN ('r', 'p'), 'is_shell', ]] .. shell_sql.is_shell:format "c.oid" .. [[,
  'owner', c.relowner::pg_catalog.regrole,
  'grants', ARRAY(SELECT pg_catalog.json_build_object('privilege', privilege_type,
      'role', CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::pg_catalog.regrole::pg_catalog.text END)
    FROM pg_catalog.aclexplode(c.relacl) WHERE grantee <> c.relowner),
  'parts', ARRAY(SELECT part FROM (
    SELECT 1, attnum::pg_catalog.int8, pg_catalog.json_build_object('kind', 'column', 'name', attname,
      'type', pg_catalog.format_type(atttypid, atttypmod),
      'sql', CASE WHEN $2 THEN pg_catalog.concat_ws(' ', pg_catalog.format_type(atttypid, atttypmod),
        'COLLATE ' || NULLIF(attcollation, t.typcollation)::pg_catalog.regcollation,
        CASE WHEN attnotnull THEN 'NOT NULL' END,
        (SELECT CASE WHEN attgenerated <> '' THEN 'GENERATED ALWAYS AS (' || expression || ') STORED'
          WHEN expression !~ 'nextval[(]' THEN 'DEFAULT ' || expression END
        FROM pg_catalog.pg_get_expr(adbin, adrelid) expression)) END)
    FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
    LEFT JOIN pg_catalog.pg_attrdef ON adrelid = attrelid AND adnum = attnum
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT 2, k.oid::pg_catalog.int8, pg_catalog.json_build_object('kind', 'constraint', 'name', conname,
      'sql', CASE WHEN $2 THEN pg_catalog.pg_get_constraintdef(k.oid) END,
      'refers_to', (SELECT pg_catalog.json_build_object('schema', s.nspname, 'name', r.relname,
          'sql', r.oid::pg_catalog.regclass)
        FROM pg_catalog.pg_class r JOIN pg_catalog.pg_namespace s ON s.oid = r.relnamespace WHERE r.oid = confrelid))
    FROM pg_catalog.pg_constraint k WHERE conrelid = c.oid AND contype NOT IN ('t', 'n') AND conparentid = 0
    UNION ALL
    SELECT 3, x.oid::pg_catalog.int8, pg_catalog.json_build_object('kind', 'index', 'name', x.relname,
      'unique', indisunique,
      'sql', CASE WHEN $2
        THEN pg_catalog.substring(pg_catalog.pg_get_indexdef(x.oid), '^(?:[^"]|"[^"]*")*? (USING .*)$') END)
    FROM pg_catalog.pg_index JOIN pg_catalog.pg_class x ON x.oid = indexrelid
    WHERE indrelid = c.oid
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_constraint
        WHERE conrelid = c.oid AND conindid = x.oid AND contype <> 'f')
  ) parts (kind, number, part) ORDER BY kind, number)))
FROM (SELECT) one LEFT JOIN pg_catalog.pg_class c ON c.oid = pg_catalog.to_regclass($1)
LEFT JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace]]

-- Every table's schema and name, whether it is a shell, and a summary that a shell and its node share.
shell_sql.list = [[
SELECT nspname, relname, ]] .. shell_sql.is_shell:format "c.oid" .. [[, concat_ws(' ',
  (SELECT md5(string_agg(attname || ' ' || format_type(atttypid, atttypmod), ',' ORDER BY attname))
    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  (SELECT count(*) FROM pg_index WHERE indrelid = c.oid),
  (SELECT count(*) FROM pg_constraint WHERE conrelid = c.oid AND contype NOT IN ('t', 'n') AND conparentid = 0))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_|information_schema$|moonshard($|_commit$|_(new|old|log)_))'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')]]

return shell_sql
