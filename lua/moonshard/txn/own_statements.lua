-- Keeps the statements that the engine adds to every transaction prepared, such as those of a two-phase commit.
-- One that the server had lost would fail the transaction, with no way to send it again. So they are prepared only on
-- a connection that is known to reach one server process, with no pooler in between.
local own_statements = {}

-- Their types depend on no table of the user's, so they outlast every version of the schema cache.
local ANY_EPOCH = -1

-- Code that ran on the connection may have deallocated them.
local function cache_of(connection)
  return connection.is_direct and not connection.needs_reset and connection.prepared
end

---@param connection moonshard.Connection
---@param sql string
---@return boolean is_prepared so it has been sent on this connection before
function own_statements.is_prepared(connection, sql)
  local cache = cache_of(connection)
  return cache and cache:find(sql, ANY_EPOCH) ~= nil or false
end

---Like `connection:queue`, for a text that recurs.
---@param connection moonshard.Connection
---@param sql string with no literal such as 'now', whose value parsing would fix
---@param params? table
function own_statements.queue(connection, sql, params)
  local cache = cache_of(connection)
  local entry = cache and (cache:find(sql, ANY_EPOCH) or cache:admit(sql, ANY_EPOCH, ""))
  if entry then return connection:queue_prepared(entry, sql, params) end
  connection:queue(sql, params)
end

return own_statements
