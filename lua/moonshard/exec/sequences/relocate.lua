-- Brings a sequence to the data source of the single table that has become its owner. pg_dump writes `id serial` as
--   CREATE SEQUENCE note_id_seq;                                      on the default source
--   ALTER SEQUENCE note_id_seq OWNED BY note.id;                      there too, for the table's shell; and then this
--   ALTER TABLE note ALTER id SET DEFAULT nextval('note_id_seq');     on the table's source
-- The first one stays as the shell's unused twin, which a column that was declared `serial` has too.
local ask = require "moonshard.exec.ask"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local relocate = {}

---@class moonshard.Relocation
---@field sequence string its name, as SQL
---@field item moonshard.DdlItem the table

local DEFINITION = [[
SELECT s.relname, format('%I.%I', nspname, s.relname) AS name,
  format('ALTER SEQUENCE %I.%I OWNED BY %I.%I.%I', nspname, s.relname, nspname, t.relname, attname) AS link,
  format('CREATE SEQUENCE %I.%I AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', nspname, s.relname,
    seqtypid::regtype, seqincrement, seqmin, seqmax, seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' END)
    AS creation,
  CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END AS last,
  s.relowner::regrole AS owner, quote_nullable(obj_description(s.oid, 'pg_class')) AS comment,
  (SELECT min(pg_describe_object(classid, objid, 0)) FROM pg_depend
    WHERE refclassid = s.tableoid AND refobjid = s.oid) AS other_user
FROM pg_sequence JOIN pg_class s ON s.oid = seqrelid JOIN pg_namespace n ON n.oid = s.relnamespace
JOIN pg_depend d ON d.classid = s.tableoid AND d.objid = s.oid AND d.deptype = 'a'
JOIN pg_class t ON t.oid = d.refobjid JOIN pg_attribute ON attrelid = t.oid AND attnum = d.refobjsubid
WHERE s.oid = to_regclass($1) AND t.oid = to_regclass($2)]]
local GRANTS = [[
SELECT format('GRANT %s ON SEQUENCE %s TO %s %s', privilege_type, $1::text,
  CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
  CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
FROM pg_class, aclexplode(relacl) WHERE oid = to_regclass($1) AND grantee <> relowner]]

---@param dispatcher moonshard.Dispatcher in the transaction of OWNED BY, whose lock keeps others from drawing
---@param home string the default source
---@param relocation moonshard.Relocation
function relocate.run(dispatcher, home, relocation)
  local item, source = relocation.item, relocation.item.table.sources[1]
  local function on(where, sql, ...) return dispatcher:run({ { source = where, sql = sql, params = { ... } } })[1] end
  local function change(where, sql) dispatcher:run({ { source = where, sql = sql } }, true) end
  local found = result.keyed(on(home, DEFINITION, relocation.sequence, quote.qualified(item.schema, item.name)))[1]
  if not found then return end
  -- It is there already if the table has owned it before.
  if ask.value(dispatcher, source, "SELECT to_regclass($1) IS NULL", { found.name }) ~= "t" then
    return change(source, found.link)
  end
  if type(found.other_user) == "string" then
    errors.refuse('sequence "%s" cannot go with "%s" to data source "%s", since %s uses it: give that one of its own',
      found.relname, item.name, source, found.other_user)
  end
  local value = ask.rows(dispatcher, home, "SELECT last_value, is_called FROM " .. found.name)[1]
  change(source, found.creation)
  on(source, "SELECT setval($1, $2, $3)", found.name, value[1], value[2])
  change(source, ("ALTER SEQUENCE %s OWNER TO %s"):format(found.name, found.owner))
  change(source, found.link)
  change(source, ("COMMENT ON SEQUENCE %s IS %s"):format(found.name, found.comment))
  for _, grant in ipairs(result.first_column(on(home, GRANTS, found.name))) do change(source, grant) end
  -- Another process may yet send nextval here, and must get an error. After RESTART, a rollback undoes setval too.
  change(home, ("ALTER SEQUENCE %s RESTART"):format(found.name))
  on(home, "SELECT setval($1, $2)", found.name, found.last)
end

return relocate
