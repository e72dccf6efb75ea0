-- Who waits for whom, over all data sources. It does no I/O.
--
-- A vertex is a backend (a string) or a session (a number, its tag). A backend that waits for a lock points at the
-- backends in its way. A session points at its waiting backends. A backend that keeps its locks until its session sends
-- more, such as one that is idle in a transaction, stands for that session.
--
-- So a cycle within one server has no session in it, and is left to that server's own detector.
local wait_graph = {}

---@class moonshard.LockWait
---@field id string the same in each reading for as long as the wait lasts
---@field waiter string a backend
---@field holder string a backend, or a prepared transaction
---@field waiter_session? integer
---@field holder_session? integer only if the holder waits for its session
---@field is_long? boolean it has lasted for about a second

---@alias moonshard.WaitVertex string|integer

---@class moonshard.WaitGraph
---@field edges table<moonshard.WaitVertex, moonshard.WaitVertex[]>
---@field is_in_the_way table<moonshard.WaitVertex, boolean> some backend waits for it
local WaitGraph = {}
WaitGraph.__index = WaitGraph

---@param waits moonshard.LockWait[]
---@return moonshard.WaitGraph
function wait_graph.new(waits)
  local edges, is_in_the_way = {}, {}
  local function add(from, to)
    edges[from] = edges[from] or {}
    table.insert(edges[from], to)
  end
  for _, wait in ipairs(waits) do
    local holder = wait.holder_session or wait.holder
    add(wait.waiter, holder)
    is_in_the_way[holder] = true
    if wait.waiter_session then add(wait.waiter_session, wait.waiter) end
  end
  return setmetatable({ edges = edges, is_in_the_way = is_in_the_way }, WaitGraph)
end

---@param start moonshard.WaitVertex
---@param is_goal fun(vertex: moonshard.WaitVertex): boolean
---@param may_pass? fun(vertex: moonshard.WaitVertex): boolean
---@return moonshard.WaitVertex[]? path the shortest from `start` to a goal, without the goal
function WaitGraph:find_path(start, is_goal, may_pass)
  local queue = { start }
  local came_from = { [start] = false } ---@type table<moonshard.WaitVertex, any>
  for _, vertex in ipairs(queue) do
    for _, following in ipairs(self.edges[vertex] or {}) do
      if is_goal(following) then
        local path = { vertex }
        while came_from[path[1]] do table.insert(path, 1, came_from[path[1]]) end
        return path
      end
      if came_from[following] == nil and (not may_pass or may_pass(following)) then
        queue[#queue + 1], came_from[following] = following, vertex
      end
    end
  end
  return nil
end

---Chooses the session with the greatest tag in each cycle, unless another victim already breaks that cycle. Every host
---that sees the same graph chooses the same ones.
---@return table<integer, moonshard.WaitVertex[]> cycle_of by the victim's tag
function WaitGraph:victims()
  local tags, cycle_of = {}, {}
  for vertex in pairs(self.edges) do
    if type(vertex) == "number" then tags[#tags + 1] = vertex end
  end
  table.sort(tags)
  for _, tag in ipairs(tags) do
    cycle_of[tag] = self:find_path(tag, function(vertex) return vertex == tag end,
      function(vertex) return type(vertex) == "string" or vertex < tag and not cycle_of[vertex] end)
  end
  return cycle_of
end

return wait_graph
