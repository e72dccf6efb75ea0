-- Runs SET CONSTRAINTS with names. Each node of a sharded table has its own name for a constraint.
--   SET CONSTRAINTS fk IMMEDIATE  ->  SET CONSTRAINTS public.fk_t_doc_0, public.fk_t_doc_2 IMMEDIATE, on each source
local array = require "moonshard.sql.array"
local errors = require "moonshard.util.errors"
local object_names = require "moonshard.catalog.object_names"
local physical = require "moonshard.topology.physical"
local quote = require "moonshard.sql.quote"
local replay_log = require "moonshard.txn.replay_log"
local result = require "moonshard.pg.result"

local constraints = {}

-- The constraints with one of the names $1, in the schema $2 or else on the search path, with the schema's rank.
local FIND = [[
SELECT n.nspname, c.conname, coalesce(t.relname, ''), path.rank
FROM pg_catalog.unnest(CASE WHEN $2 = '' THEN pg_catalog.current_schemas(true) ELSE ARRAY[$2::pg_catalog.name] END)
  WITH ORDINALITY AS path (name, rank)
JOIN pg_catalog.pg_namespace n ON n.nspname = path.name JOIN pg_catalog.pg_constraint c ON c.connamespace = n.oid
LEFT JOIN pg_catalog.pg_class t ON t.oid = c.conrelid WHERE c.conname = ANY ($1::pg_catalog.name[])]]

local function stored_names(name, logical, table_name)
  local names = { name, object_names.on_node(name, "given", logical.name, table_name) }
  if name:sub(1, #logical.name + 1) == logical.name .. "_" then
    names[3] = object_names.on_node(name, "made", logical.name, table_name)
  end
  return names
end

local function question(rules, source, wanted)
  local names = { wanted.name }
  for _, logical in ipairs(rules.tables) do
    for _, node in ipairs(logical.kind == "sharded" and logical.nodes_on[source] or {}) do
      for _, name in ipairs(stored_names(wanted.name, logical, node.table)) do names[#names + 1] = name end
    end
  end
  return { source = source, sql = FIND, params = { (array.format(names)), wanted.schema or "" } }
end

local function is_meant(rules, wanted, source, row)
  -- The last finds a node that has its table's own name, as those of a child table do.
  local owner = physical.owner(rules, row[1], row[3]) or physical.owner(rules, nil, row[3])
    or physical.owners_on(rules, source, row[3])[1]
  if not owner then return row[2] == wanted.name end
  return object_names.forms({ row[2] }, owner.name, row[3])[wanted.name] ~= nil
    or row[2] == object_names.on_node(wanted.name, "given", owner.name, row[3])
end

-- As in PostgreSQL, the first schema that has the name decides, and all its constraints of that name are meant.
local function find(dispatcher, rules, wanted)
  local units, found, best = {}, {}, math.huge
  for i, source in ipairs(rules.source_names) do units[i] = question(rules, source, wanted) end
  for i, answer in ipairs(dispatcher:run(units)) do
    for _, row in ipairs(result.raw(answer).rows) do
      local rank = is_meant(rules, wanted, units[i].source, row) and tonumber(row[4])
      if rank and rank < best then found, best = {}, rank end
      if rank == best then table.insert(found, { source = units[i].source, schema = row[1], name = row[2] }) end
    end
  end
  if not found[1] then errors.raise("undefined_object", 'constraint "%s" does not exist', wanted.name) end
  return found
end

---Call in a transaction. Every data source joins it, so there is nothing to replay on one that would join later.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param plan moonshard.SessionPlan
function constraints.set(dispatcher, rules, plan)
  local units, transaction = {}, assert(dispatcher.transaction)
  for _, wanted in ipairs(assert(plan.constraints)) do
    for _, found in ipairs(find(dispatcher, rules, wanted)) do
      local sql = ("SET CONSTRAINTS %s %s"):format(quote.qualified(found.schema, found.name), plan.value)
      table.insert(units, { source = found.source, sql = sql, constraint = found })
    end
  end
  dispatcher:run(units)
  for _, unit in ipairs(units) do
    transaction:record(replay_log.constraint_note(unit.constraint.name, assert(plan.value)))
  end
end

return constraints
