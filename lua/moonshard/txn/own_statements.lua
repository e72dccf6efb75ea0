-- Keeps the statements that the engine adds to every transaction prepared, such as those of a two-phase commit.
-- One that the server had lost would fail the transaction, with no way to send it again. So they are prepared only on
-- a connection that is known to reach one server process, with no pooler in between.
local own_statements = {}

-- Their types depend on no table of the user's, so they outlast every version of the schema cache.
local ANY_EPOCH = -1

---@type table<moonshard.Connection, boolean>
local is_direct = setmetatable({}, { __mode = "k" })

---A pooler makes up the process id that it gives its clients.
---@param connection moonshard.Connection
---@param pid string what `pg_backend_pid()` gave on it
function own_statements.note_backend(connection, pid)
  is_direct[connection] = tonumber(pid) == connection:pid()
end

---Like `connection:queue`, for a text that recurs.
---@param connection moonshard.Connection
---@param sql string with no literal such as 'now', whose value parsing would fix
---@param params? table
function own_statements.queue(connection, sql, params)
  -- Code that ran on the connection may have deallocated it.
  local cache = is_direct[connection] and not connection.needs_reset and connection.prepared
  local entry = cache and (cache:find(sql, ANY_EPOCH) or cache:admit(sql, ANY_EPOCH, ""))
  if entry then return connection:queue_prepared(entry, sql, params) end
  connection:queue(sql, params)
end

return own_statements
