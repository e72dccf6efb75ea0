-- When a session's portals end. `session.portals` holds its SQL cursors and the wire protocol's portals, by name.
local portals = {}

---@class moonshard.SessionPortal
---@field close fun(self)
---@field columns? moonshard.ResultColumn[]
---@field source_text? string the DECLARE that made it
---@field made_at? number by the host's clock, if it has a name
---@field holds? boolean it was declared WITH HOLD
---@field block? moonshard.Block of a cursor: the one that declared it, until that commits
---@field savepoints? table<moonshard.Savepoint, true> those that were open when it was declared
---@field read_all? fun(self) of a cursor: fetches the rest of its rows from the servers

local function close_if(session, is_over)
  local ended = {}
  for name, portal in pairs(session.portals) do
    if is_over(portal, name) then ended[#ended + 1], session.portals[name] = portal, nil end
  end
  -- A failure to stop a stream is reported by the transaction's next step, and must not keep the others open.
  for _, portal in ipairs(ended) do pcall(portal.close, portal) end
end

---@param session moonshard.Session
function portals.close_all(session)
  close_if(session, function(_, name) return name ~= "" end)
end

---A cursor WITH HOLD outlives the transaction's connections, so its rows are read now. A failure stops the commit.
---@param session moonshard.Session
function portals.before_commit(session)
  for _, portal in pairs(session.portals) do
    if portal.holds and portal.read_all then portal:read_all() end
  end
end

---@param session moonshard.Session
---@param committed boolean
function portals.after_block(session, committed)
  close_if(session, function(portal) return not portal.holds or portal.block and not committed end)
  for _, portal in pairs(session.portals) do portal.block, portal.savepoints = nil, nil end
end

---Closes the cursors that were declared since a savepoint.
---@param session moonshard.Session
---@param savepoint moonshard.Savepoint
function portals.roll_back(session, savepoint)
  close_if(session, function(portal) return portal.savepoints and portal.savepoints[savepoint] end)
end

return portals
