-- Writes the DDL that makes a new node, or a shell, like an old node.
local definition = require "moonshard.admin.reshard.definition"
local object_names = require "moonshard.catalog.object_names"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"

local ddl = {}

local LONGEST_NAME = 63
local TRIGGER_STATES = { O = "ENABLE", D = "DISABLE", R = "ENABLE REPLICA", A = "ENABLE ALWAYS" }

-- ALTER DEFAULT PRIVILEGES may have given a new table grants that the old one lacks.
local REVOKE_ALL = [[
DECLARE name pg_catalog.text; target pg_catalog.regclass := %s;
BEGIN
  FOR name IN SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::pg_catalog.regrole::pg_catalog.text END
    FROM pg_catalog.pg_class, pg_catalog.aclexplode(relacl) WHERE oid = target AND grantee <> relowner
  LOOP EXECUTE 'REVOKE ALL ON ' || target || ' FROM ' || name; END LOOP;
END]]

---@param relation string a new table, view or sequence, as SQL
---@return string sql takes away all but its owner's privileges
function ddl.revoke_all(relation)
  return "DO " .. quote.string(REVOKE_ALL:format(quote.string(relation)))
end

---The name that an index or a constraint gets on another physical table: see docs/ddl.md.
---@param stored string its name on `from`
---@param logical string the table's name
---@param from string a physical table
---@param to string another
---@return string
function ddl.rename(stored, logical, from, to)
  local name, form = stored, stored:sub(1, #logical + 1) == logical .. "_" and "made" or "given"
  for only, its_form in pairs(from ~= logical and object_names.forms({ stored }, logical, from) or {}) do
    name, form = only, its_form
  end
  if to == logical then return name end
  local renamed = object_names.on_node(name, form --[[@as moonshard.NameForm]], logical, to)
  return #renamed <= LONGEST_NAME and renamed or object_names.on_node(name, "given", logical, to)
end

-- PostgreSQL would cut a long name short, and keep it apart only from those in the staging schema.
local function node_sequence_name(place, column)
  local is_long = #("%s_%s_seq"):format(place.name, column.name) > LONGEST_NAME
  return is_long and ("node_%s_seq"):format(plan.digest(place.name, column.name)) or nil
end

---A table that the sequence's source may not have must not depend on it. Given as text, its name is not looked up until
---it is used.
---@param default string an expression
---@return string
function ddl.bind_late(default)
  return (default:gsub("(nextval%('.-')::regclass%)", "%1::text::regclass)"))
end

local function default_sql(move, place, column)
  local held = definition.column(move.holder_definition, column.name) or column
  local is_holder = place == move.new_holder
  if column.generated then return ("GENERATED ALWAYS AS (%s) %s"):format(column.default, column.generated) end
  if column.identity then
    local sequence = assert(held.sequence or column.sequence)
    local chosen = is_holder and sequence.name or node_sequence_name(place, column)
    local name = chosen and "SEQUENCE NAME " .. quote.qualified(place.staging, chosen) or ""
    return ("GENERATED %s AS IDENTITY (%s %s)"):format(column.identity, name, sequence.options)
  end
  local default = held.default or column.default
  if not default then return "" end
  return "DEFAULT " .. (is_holder and place.source == move.old_holder.source and default or ddl.bind_late(default))
end

---@param move moonshard.ReshardMove
---@param place moonshard.ReshardPlace
---@return string sql makes the staged table, with its columns alone
function ddl.table(move, place)
  local found, columns = move.definition, {}
  for i, column in ipairs(found.columns) do
    columns[i] = ("%s %s%s%s %s"):format(quote.name(column.name), column.type,
      column.collation and " COLLATE " .. column.collation or "", column.not_null and " NOT NULL" or "",
      default_sql(move, place, column))
  end
  local key = place.node and move.new.kind ~= "sharded" and found.partition_key
  return ("CREATE %sTABLE %s (%s)%s%s"):format(found.unlogged and "UNLOGGED " or "", place.staged_sql,
    table.concat(columns, ", "), key and " PARTITION BY " .. key or "",
    found.options and (" WITH (%s)"):format(found.options) or "")
end

---@param move moonshard.ReshardMove
---@param place moonshard.ReshardPlace
---@return { name: string, statements: string[] }[] parts the staged table's indexes and constraints
function ddl.parts(move, place)
  local parts, on = {}, place.staged_sql
  for i, part in ipairs(move.definition.parts) do
    local name = ddl.rename(part.name, move.name, move.model.name, place.name)
    local quoted, is_index = quote.name(name), part.kind == "index"
    local list = {
      is_index and ("CREATE %sINDEX %s ON %s %s"):format(part.unique and "UNIQUE " or "", quoted, on, part.sql)
      or ("ALTER TABLE %s ADD CONSTRAINT %s %s"):format(on, quoted, part.sql),
    }
    local index = "INDEX " .. quote.qualified(place.staging, name)
    local subject = is_index and index or ("CONSTRAINT %s ON %s"):format(quoted, on)
    list[#list + 1] = part.comment and ("COMMENT ON %s IS %s"):format(subject, quote.string(part.comment))
    list[#list + 1] = part.index_comment and ("COMMENT ON %s IS %s"):format(index, quote.string(part.index_comment))
    list[#list + 1] = part.statistics and ("ALTER %s %s"):format(index, part.statistics)
    list[#list + 1] = part.identifies and ("ALTER TABLE %s REPLICA IDENTITY USING INDEX %s"):format(on, quoted) or nil
    list[#list + 1] = part.clusters and ("ALTER TABLE %s CLUSTER ON %s"):format(on, quoted) or nil
    parts[i] = { name = name, statements = list }
  end
  return parts
end

---What must not act on the rows while they are copied: triggers, policies and grants.
---@param move moonshard.ReshardMove
---@param place moonshard.ReshardPlace
---@param on string the table's name by then
---@return string[] statements
function ddl.finishing(move, place, on)
  local found, list = move.definition, { ddl.revoke_all(on) }
  for _, around in ipairs(found.settings) do list[#list + 1] = ("%s %s %s"):format(around[1], on, around[2]) end
  if not place.node then return list end
  for _, around in ipairs(found.policies) do list[#list + 1] = ("%s %s %s"):format(around[1], on, around[2]) end
  for _, trigger in ipairs(found.triggers) do
    local first, last = trigger.sql:find((" ON %s "):format(found.table_sql), 1, true)
    -- A partition gets its table's triggers along with that table.
    list[#list + 1] = not trigger.inherited
      and ("%s ON %s%s"):format(trigger.sql:sub(1, first - 1), on, trigger.sql:sub(assert(last))) or nil
    local state = (trigger.inherited or trigger.enabled ~= "O") and TRIGGER_STATES[trigger.enabled] or nil
    list[#list + 1] = state and ("ALTER TABLE %s %s TRIGGER %s"):format(on, state, quote.name(trigger.name))
    list[#list + 1] = trigger.comment
      and ("COMMENT ON TRIGGER %s ON %s IS %s"):format(quote.name(trigger.name), on, quote.string(trigger.comment))
  end
  return list
end

return ddl
