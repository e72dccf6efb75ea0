-- What is known about tables and functions, as plain data under the names that statements use.
local catalog = {}

-- Types from here on are a database's own, and have another oid on each data source.
catalog.FIRST_USER_OID = 16384

---@class moonshard.StoredColumn
---@field name string
---@field type string `pg_type.typname`; of a domain, its base type's
---@field type_oid? integer of that type, on the data source that was asked
---@field type_sql string the declared type as SQL, with its modifier
---@field typmod integer -1 if it has none
---@field collation? string its SQL name; nil for the default
---@field enum? boolean known only from a server, like `domain`
---@field domain? boolean
---@field element_base? string of an array of a domain: that domain's base type
---@field deterministic boolean
---@field not_null boolean
---@field default? string SQL
---@field identity boolean
---@field sequences? string[] the names of those that it owns
---@field always? boolean it is GENERATED ALWAYS AS IDENTITY
---@field generated boolean

---One column or expression of a unique index.
---@class moonshard.IndexPart
---@field sql string
---@field column? string
---@field collation? string
---@field loose? boolean the index's collation makes values equal that the column tells apart
---@field equals string the operator, as SQL
---@field hashable boolean its type has a hash function that agrees with that operator

---@class moonshard.UniqueIndex
---@field name string on the node that was asked
---@field table string that node
---@field parts moonshard.IndexPart[]
---@field predicate? string SQL
---@field columns string[] all that its parts and its predicate read
---@field nulls_equal? boolean NULLS NOT DISTINCT
---@field deferrable? boolean
---@field deferred? boolean INITIALLY DEFERRED

---@class moonshard.Relation
---@field schema string
---@field name string
---@field kind string `pg_class.relkind`
---@field columns moonshard.StoredColumn[]
---@field column_named table<string, moonshard.StoredColumn>
---@field row_security? boolean from a server
---@field view? moonshard.ViewDefinition from a server
---@field primary_key? string[]
---@field relatives? { schema: string, name: string }[] from a server: its parents and children, at any depth
---@field stored_key? string[] the primary key by its stored names, where a decorator shows others
---@field indexes { columns: string[], unique: boolean }[] those on plain columns; unique only if it always holds
---@field unique_indexes? moonshard.UniqueIndex[] from a server
---@field exclusions? { name: string, equal: string[] }[] from a server: each with the columns that it has `WITH =`
---@field has_unnamed_code? boolean its database has a user's function behind a cast or a standard operator
---@field unnamed_code_on? string[] the sources that have such a function, if only some of the table's do
---@field unique_keys? moonshard.UniqueKey[] kept by `unique_keys.of`
---@field name_forms? table<string, moonshard.NameForm> from a server: how index and constraint names are stored
---@field text? string from a server: all that it said
---@field declared_types? table<string, string> from a server: by column, as `pg_typeof` prints them
---@field null_row? string from a server: a row of NULLs as `row_to_json` prints it
---@field stamp? string from a server: the columns' names, types and collations
---@field record_key? string names the comparison of its rule with the databases' records
---@field needs_hint? string why it is refused without a source hint: it is in no rule, and on several sources
---@field checked_at? number when that was last known to hold
---@field replica_checked_at? number the same on a replica
---@field stamps? table<string, string> from a server: the values of the expressions in exec/catalog/stamps.lua
---@field checks? table<integer, table<moonshard.DataNode, moonshard.Check>> by the parts that they cover
---@field nodes_differ? boolean some node has defaults or trigger functions of its own
---@field has_plain_keys? boolean its sharding columns are of built-in types
---@field key_assertions? table<moonshard.DataNode, string|false>
---@field given_names? table<string, true> from a schema file: the index and constraint names that it chose

---Flags over all overloads of a name. `builtin` holds of all of them, the others of at least one.
---@class moonshard.Routine
---@field aggregate boolean
---@field returns_set boolean
---@field volatile boolean
---@field stable boolean
---@field builtin boolean
---@field stamp? string from a server: changes with the definition of any overload that is not built in

---@class moonshard.Catalog
---@field relations table<string, moonshard.Relation|false>
---@field index_tables table<string, string>
---@field routines table<string, moonshard.Routine>
---@field on_put? fun() called when a relation is stored
---@field code? moonshard.CodeReader of a live catalog: reads triggers, views and function bodies
---@field has_routines boolean a server's functions are loaded, and replace the short list below
local Catalog = {}
Catalog.__index = Catalog

local WELL_KNOWN = {
  { "aggregate", [[array_agg avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp cume_dist
    dense_rank every json_agg json_object_agg jsonb_agg jsonb_object_agg max min mode percent_rank percentile_cont
    percentile_disc range_agg range_intersect_agg rank regr_avgx regr_avgy regr_count regr_intercept regr_r2
    regr_slope regr_sxx regr_sxy regr_syy stddev stddev_pop stddev_samp string_agg sum var_pop var_samp variance
    xmlagg any_value json_agg_strict jsonb_agg_strict]] },
  { "returns_set", [[generate_series generate_subscripts json_array_elements json_array_elements_text json_each
    json_each_text json_object_keys json_populate_recordset json_to_recordset jsonb_array_elements
    jsonb_array_elements_text jsonb_each jsonb_each_text jsonb_object_keys jsonb_path_query
    jsonb_populate_recordset jsonb_to_recordset regexp_matches regexp_split_to_table string_to_table unnest]] },
  { "volatile", [[clock_timestamp currval gen_random_uuid lastval nextval pg_advisory_lock pg_advisory_unlock
    pg_advisory_xact_lock pg_notify pg_sleep pg_try_advisory_lock pg_try_advisory_xact_lock random set_config
    setseed setval timeofday random_normal uuidv4 uuidv7]] },
  { "stable", [[current_database current_schema current_setting now pg_backend_pid pg_current_xact_id
    statement_timestamp transaction_timestamp txid_current]] },
}

local well_known = {}
for _, group in ipairs(WELL_KNOWN) do
  local routine = { aggregate = false, returns_set = false, volatile = false, stable = false, builtin = true }
  routine[group[1]] = true
  for name in group[2]:gmatch "%S+" do well_known[name] = routine end
end

-- The SQL/JSON calls of PostgreSQL 16 and 17 are part of the grammar, so pg_proc does not list them.
local in_grammar = {}
for name in ([[json json_array json_arrayagg json_exists json_objectagg json_query json_scalar json_serialize
  json_value]]):gmatch "%S+" do
  local aggregate = name:sub(-3) == "agg"
  in_grammar[name] = { aggregate = aggregate, returns_set = false, volatile = false, stable = true, builtin = true }
end

local function key_of(schema, name)
  return schema and schema .. "\0" .. name or name
end

---@return moonshard.Catalog
function catalog.new()
  return setmetatable({ relations = {}, index_tables = {}, routines = {}, has_routines = false }, Catalog)
end

---@param schema string|nil
---@param name string
---@return moonshard.Relation|false|nil relation false if it is known not to exist, nil if it is not loaded
function Catalog:get(schema, name)
  return self.relations[key_of(schema, name)]
end

---Stores a relation, and fills its `column_named`.
---@param schema string|nil
---@param name string
---@param relation moonshard.Relation|false
function Catalog:put(schema, name, relation)
  if relation then
    relation.column_named = {}
    for _, column in ipairs(relation.columns) do relation.column_named[column.name] = column end
  end
  self.relations[key_of(schema, name)] = relation
  if self.on_put then self.on_put() end
end

---@param name string without its schema
---@return moonshard.Routine?
function Catalog:routine(name)
  return self.routines[name] or (not self.has_routines and well_known[name]) or in_grammar[name]
end

---@param name string
---@param routine moonshard.Routine
function Catalog:put_routine(name, routine)
  self.routines[name] = routine
end

---@param schema string|nil
---@param name string
---@return string? table the logical table that has this index, in the same schema
function Catalog:index(schema, name)
  return self.index_tables[key_of(schema, name)]
end

---@param schema string|nil
---@param name string
---@param table_name string
function Catalog:put_index(schema, name, table_name)
  self.index_tables[key_of(schema, name)] = table_name
end

return catalog
