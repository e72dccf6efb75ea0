-- The stored state of reshardings on one database. docs/metadata.md gives the format.
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"

local reshard_store = {}

---@type moonshard.MetadataTable
reshard_store.TABLE = {
  name = "reshard_v1", privileges = "SELECT, INSERT, UPDATE, DELETE", needed_by = "resharding", public_read = true,
  columns = "id uuid PRIMARY KEY, state text NOT NULL, tables jsonb NOT NULL, announced_at timestamptz NOT NULL, "
    .. "switched_at timestamptz, EXCLUDE (state WITH =) WHERE (state = 'announced')",
}

-- A table with no rows, which exists while a resharding is announced. Only its lock and its existence are used.
reshard_store.FENCE = "reshard_fence_v1"

-- LOCK is allowed outside a transaction block only in a function.
---@type moonshard.MetadataTable
reshard_store.ENTER = {
  name = "reshard_enter_v1", needed_by = "resharding",
  functions = { "%s.reshard_enter_v1() RETURNS void LANGUAGE plpgsql AS "
    .. "'BEGIN LOCK %s." .. reshard_store.FENCE .. " IN ACCESS SHARE MODE NOWAIT; END'" },
}

---@class moonshard.ReshardedTable: moonshard.TableName
---@field from string the fingerprint of its previous rule
---@field to string that of its new rule

---@class moonshard.Resharding
---@field id string
---@field state "announced"|"switched"
---@field tables moonshard.ReshardedTable[]
---@field age number seconds since it was announced here
---@field is_switching boolean someone holds or awaits the fence's exclusive lock
---@field schema string where the engine's objects are in this database

local READ = [[
SELECT id, state, tables, extract('epoch', clock_timestamp() - announced_at),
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
---@return string? id
function reshard_store.last_switch(list)
  local last = list[reshard_store.announced(list) and 2 or 1]
  return last and last.id
end

---Finds the switch, if any, that last moved a table away from where some rules place it.
---@param list moonshard.Resharding[]
---@param fingerprint_of fun(name: moonshard.TableName): string under those rules
---@return string? id
function reshard_store.switch_from(list, fingerprint_of)
  local seen = {}
  for _, resharding in ipairs(list) do
    for _, each in ipairs(resharding.state == "switched" and resharding.tables or {}) do
      local key = (each.schema or "") .. "\0" .. each.name
      if each.from ~= each.to then
        if not seen[key] and each.from == fingerprint_of(each) then return resharding.id end
        seen[key] = true
      end
    end
  end
end

return reshard_store
