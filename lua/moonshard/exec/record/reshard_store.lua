-- The stored state of reshardings on one database. docs/metadata.md gives the format.
local any = require("moonshard.util.collections").any
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"
local names = require "moonshard.topology.names"

local reshard_store = {}

---@type moonshard.MetadataTable
reshard_store.TABLE = {
  name = "reshard_v1", privileges = "SELECT, INSERT, UPDATE, DELETE", needed_by = "resharding", public_read = true,
  columns = "id uuid PRIMARY KEY, state text NOT NULL, tables jsonb NOT NULL, announced_at timestamptz NOT NULL, "
    .. "switched_at timestamptz, EXCLUDE (state WITH =) WHERE (state = 'announced')",
}

-- A table with no rows, which exists while a resharding is announced. Only its lock and its existence are used.
reshard_store.FENCE = "reshard_fence_v1"

reshard_store.CLOSED = "moonshard: the fence of a resharding is closed"

-- LOCK is allowed outside a transaction block only in a function. It raises an error that is not a lock timeout's.
---@type moonshard.MetadataTable
reshard_store.ENTER = {
  name = "reshard_enter_v1", needed_by = "resharding",
  functions = { "%s.reshard_enter_v1() RETURNS void LANGUAGE plpgsql AS $$BEGIN "
    .. "LOCK %s." .. reshard_store.FENCE .. " IN ACCESS SHARE MODE NOWAIT; "
    .. "EXCEPTION WHEN lock_not_available OR undefined_table THEN "
    .. "RAISE object_in_use USING MESSAGE = '" .. reshard_store.CLOSED .. "'; END$$" },
}

---@class moonshard.ReshardedTable: moonshard.TableName
---@field from string the fingerprint of its previous rule
---@field to string that of its new rule
---@field came_here? true with the name "": the switch made this database the default source

---@class moonshard.Resharding
---@field id string
---@field state "announced"|"switched"
---@field tables moonshard.ReshardedTable[]
---@field age number seconds since it was announced here
---@field is_switching boolean someone holds or awaits the fence's exclusive lock
---@field is_unreached? boolean its source has not answered since
---@field schema string where the engine's objects are in this database

-- Any role may run it, in the course of another query.
reshard_store.EXISTS = "EXISTS (SELECT FROM pg_catalog.pg_class WHERE relname = 'reshard_v1')"

-- A statement that fails as a closed fence does if a condition holds. It needs no object of ours.
local STOP_IF = "SELECT (CASE WHEN %s THEN '" .. reshard_store.CLOSED .. "' END)::pg_catalog.int4"
local CLOCK = "pg_catalog.date_part('epoch', pg_catalog.clock_timestamp())"

-- Unlike a query of pg_class, to_regclass sees the present under any snapshot.
local EVER_ANNOUNCED = "coalesce(pg_catalog.to_regclass('moonshard.reshard_v1'), "
  .. "pg_catalog.to_regclass('moonshard_commit.reshard_v1')) IS NOT NULL"

reshard_store.STOP_IF_EVER_ANNOUNCED = STOP_IF:format(EVER_ANNOUNCED)
reshard_store.STOP_AFTER = STOP_IF:format(CLOCK .. " > $1::pg_catalog.float8 AND " .. EVER_ANNOUNCED)

-- Seconds on the server's clock, no later than the snapshot of the query that it is in.
reshard_store.SERVER_TIME = "pg_catalog.extract('epoch', pg_catalog.statement_timestamp())"

local READ = [[
SELECT id, state, tables, extract(epoch FROM clock_timestamp() - announced_at),
  state = 'announced' AND EXISTS (SELECT FROM pg_locks WHERE relation = to_regclass($1) AND mode = 'AccessExclusiveLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
FROM %s ORDER BY state = 'switched', switched_at DESC]]

---@param control moonshard.ControlConnection
---@param location? moonshard.MetadataLocation
---@return moonshard.Resharding[] list the announced one first, and then from the last switch back
function reshard_store.read(control, location)
  location = location or metadata.find(control, reshard_store.TABLE)
  local list, fence = {}, location.schema .. "." .. reshard_store.FENCE
  for i, row in ipairs(metadata.read(control, reshard_store.TABLE, location, READ, { fence })) do
    list[i] = {
      id = row[1], state = row[2], tables = json.decode(row[3]), age = tonumber(row[4]), is_switching = row[5] == "t",
      schema = location.schema,
    }
  end
  return list
end

---@param list moonshard.Resharding[]
---@return moonshard.Resharding?
function reshard_store.announced(list)
  return list[1] and list[1].state == "announced" and list[1] or nil
end

---@param list moonshard.Resharding[]
---@return moonshard.Resharding?
function reshard_store.last_switch(list)
  return list[reshard_store.announced(list) and 2 or 1]
end

---Whether a resharding gives the tables in no rule another data source, as another default source does. That also moves
---every table's shell and sequences.
---@param resharding moonshard.Resharding
---@return boolean
function reshard_store.moves_all(resharding)
  return any(resharding.tables, function(each) return each.name == "" end)
end

---Whether a resharding moves a table. The schema is ignored, since a rule for `t` covers `t` in every schema.
---@param resharding moonshard.Resharding
---@param logical moonshard.Table
---@return boolean
function reshard_store.lists(resharding, logical)
  local name = logical.name:lower()
  for _, each in ipairs(resharding.tables) do
    if each.name:lower() == name or each.name == "" then return true end
  end
  return false
end

---Finds the switch, if any, that last moved a table away from where some rules place it.
---@param list moonshard.Resharding[]
---@param fingerprint_of fun(name: moonshard.TableName): string under those rules
---@return moonshard.Resharding?
function reshard_store.switch_from(list, fingerprint_of)
  local seen = {}
  for _, resharding in ipairs(list) do
    for _, each in ipairs(resharding.state == "switched" and resharding.tables or {}) do
      local key = names.key(each.schema, each.name)
      if each.from ~= each.to then
        if not seen[key] and each.from == fingerprint_of(each) then return resharding end
        seen[key] = true
      end
    end
  end
end

---Whether a switch has taken the tables in no rule from where some rules place them, and none has brought them back.
---@param list moonshard.Resharding[]
---@param fingerprint_of fun(name: moonshard.TableName): string under those rules
---@return boolean
function reshard_store.has_left_default(list, fingerprint_of)
  for _, resharding in ipairs(list) do
    for _, each in ipairs(resharding.state == "switched" and resharding.tables or {}) do
      local own = each.name == "" and not each.schema and fingerprint_of(each)
      if own == each.from or own == each.to then return own == each.from end
    end
  end
  return false
end

---Whether the last switch that changed the tables in no rule made this database the default source.
---@param list moonshard.Resharding[]
---@return boolean
function reshard_store.became_default(list)
  for _, resharding in ipairs(list) do
    for _, each in ipairs(resharding.state == "switched" and resharding.tables or {}) do
      if each.name == "" and not each.schema then return each.came_here == true end
    end
  end
  return false
end

return reshard_store
