-- Decides which units may run as prepared statements, and what must be equal for two to share one.
-- Only units outside a transaction may: there, a statement that has gone stale can be run again unseen.
local quote = require "moonshard.sql.quote"

local reuse = {}

-- Names resolve and literals are read when a statement is parsed, so settings count, except those known not to.
local PARSE_ALIKE = { application_name = true, lock_timeout = true, statement_timeout = true }

local prefix_for = setmetatable({}, { __mode = "k" })

local function prefix_of(settings)
  if not prefix_for[settings] then
    local parts = {}
    for _, entry in ipairs(settings) do
      local name = entry.name
      if not (name:find "%." or PARSE_ALIKE[name]) then parts[#parts + 1] = name .. "=" .. entry.value .. "\0" end
    end
    prefix_for[settings] = table.concat(parts)
  end
  return prefix_for[settings]
end

local function key_of(unit, settings)
  local key, types = unit.sql, unit.types
  if settings[1] then key = prefix_of(settings) .. key end
  for i = 1, types and table.maxn(types) or 0 do key = key .. "\0" .. (types[i] or 0) end
  return key
end

-- PostgreSQL keeps a statement's parameter types when a column's type changes, and would go on reading '007' as an
-- integer. This query's result changes instead, which the server does refuse. It is described, and never run.
local function guard_sql(unit, uses)
  local tables, seen = {}, {}
  for i = 1, table.maxn(unit.nodes) do
    local node = unit.nodes[i]
    for _, use in ipairs(node and uses or {}) do
      local name = quote.name(use.relation.schema) .. "." .. quote.name(node.table)
      if use.table.nodes[node.index] == node and not seen[name] then
        tables[#tables + 1], seen[name] = ("%s t%d"):format(name, #tables), true
      end
    end
  end
  return tables[1] and "SELECT * FROM " .. table.concat(tables, ", ")
end

---Queues one of the engine's own statements, whose parameter types rest on no table.
---@param link moonshard.Link
---@param connection moonshard.Connection
---@param sql string
---@param params? table
function reuse.queue_own(link, connection, sql, params)
  local cache, epoch = connection.prepared, link.epoch
  if not (cache and epoch) or link.transaction then return connection:queue(sql, params) end
  local entry = cache:find(sql, epoch) or cache:admit(sql, epoch, sql)
  if entry then return connection:queue_prepared(entry, sql, params) end
  connection:queue(sql, params)
end

---@param link moonshard.Link
---@param connection moonshard.Connection
---@param unit moonshard.Request
function reuse.queue_unit(link, connection, unit)
  local cache, epoch, sql, params = connection.prepared, link.epoch, unit.sql, unit.params
  if cache and epoch and unit.nodes and not unit.has_rows and not link.transaction then
    local key = key_of(unit, link.settings)
    local entry = cache:find(key, epoch)
    if entry then return connection:queue_prepared(entry, sql, params) end
    entry = table.maxn(unit.nodes) > 0 and cache:admit(key, epoch, sql) or nil
    if entry then
      local guard = params and (params.n or #params) > 0 and guard_sql(unit, link.uses) or nil
      return connection:queue_prepared(entry, sql, params, unit.types, guard)
    end
  end
  connection:queue(sql, params, unit.types)
end

return reuse
