-- DECLARE, FETCH, MOVE and CLOSE. A cursor is a streamed query, whose rows pass through a store on their way out.
-- Without SCROLL, the store forgets the rows that have been fetched.
local cursor = require "moonshard.pg.cursor"
local describe = require "moonshard.session.describe"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local loops = require "moonshard.exec.stream.loop"
local portals = require "moonshard.session.portals"
local row_store = require "moonshard.session.row_store"

local cursors = {}

---@class moonshard.SqlCursor: moonshard.SessionPortal
---@field rest? moonshard.Cursor the rows that are not in the store yet
---@field store moonshard.RowStore
---@field position number of the current row: 0 before the first, and one past the last at the end
---@field scroll? "yes"|"no"
---@field failed? boolean
local SqlCursor = {}
SqlCursor.__index = SqlCursor

---@param number number
---@return boolean exists the result has that row
function SqlCursor:reach(number)
  while self.rest and self.store.count < number do
    self.failed = true
    local batch = self.rest:next()
    if batch then self.store:add(batch) else self.rest = nil end
    self.failed = nil
  end
  return number <= self.store.count
end

function SqlCursor:read_all()
  self:reach(math.huge)
end

function SqlCursor:close()
  self.store:close()
  if self.rest then self.rest:close() end
end

---@param count number
---@param take fun(first: number, last: number) is told which rows were passed
function SqlCursor:forward(count, take)
  local last = self.position + count
  while self.position < last do
    if not self:reach(self.position + 1) then
      self.position = self.store.count + 1
      return
    end
    local stop = math.min(last, self.store.count)
    take(self.position + 1, stop)
    self.position = stop
    if self.scroll ~= "yes" then self.store:forget(stop - 1) end
  end
end

function SqlCursor:check_scrolls()
  if self.scroll == "no" then errors.raise("wrong_state", "cursor can only scan forward") end
  if not self.scroll then errors.refuse("the cursor can only scan forward: declare it with SCROLL") end
end

---@param count number
---@param take fun(first: number, last: number)
function SqlCursor:backward(count, take)
  self:check_scrolls()
  local stop = math.max(self.position - count, 0)
  for number = self.position - 1, math.max(stop, 1), -1 do take(number, number) end
  self.position = stop
end

local function ignore() end

-- Goes to one row, and takes it if it exists.
local function seek(self, number, take)
  if number > self.position then
    self:forward(number - self.position - 1, ignore)
    return self:forward(1, take)
  end
  if self.position > 0 then self:check_scrolls() end
  self.position = math.max(number, 0)
  if number > 0 and number <= self.store.count then take(number, number) end
end

local function move(self, plan, take)
  local count = plan.count
  if plan.direction == "absolute" then
    if count >= 0 then return seek(self, count, take) end
    self:check_scrolls()
    self:read_all()
    return seek(self, self.store.count + 1 + count, take)
  elseif count == 0 then
    local is_on_row = self.position > 0 and self.position <= self.store.count
    if is_on_row and not plan.moves and self.scroll == "no" then self:check_scrolls() end
    return is_on_row and take(self.position, self.position)
  elseif plan.direction == "relative" then
    return seek(self, self.position + count, take)
  end
  if count > 0 then self:forward(count, take) else self:backward(-count, take) end
end

local function find(session, name)
  return session.portals[name] or errors.raise("no_cursor", 'cursor "%s" does not exist', name)
end

-- The answer to a FETCH has a store of its own, so that a large one needs no memory and later moves cannot change it.
local function answer_from(fetched, like)
  local answer = { columns = like, count = fetched.count, tag = ("FETCH %d"):format(fetched.count), exact_text = true }
  local given = 0
  function answer.close()
    given = fetched.count
    fetched:close()
  end
  function answer.next()
    if given == fetched.count then return answer.close() end
    local batch = fetched:read(given + 1, fetched.count)
    given = given + batch.count
    return batch
  end
  return answer
end

---@param session moonshard.Session
---@param plan moonshard.SessionPlan
---@return moonshard.Cursor
function cursors.fetch(session, plan)
  local self = find(session, plan.name) --[[@as moonshard.SqlCursor]]
  if getmetatable(self) ~= SqlCursor then
    errors.refuse('portal "%s" was made by a Bind message: use Execute messages, or MOVE it forward', plan.name)
  end
  if self.failed then errors.raise("wrong_state", 'portal "%s" cannot be run', plan.name) end
  local fetched, passed = row_store.new(#self.columns), 0
  move(self, plan, function(first, last)
    passed = passed + last - first + 1
    while not plan.moves and first <= last do
      local batch = self.store:read(first, last)
      fetched:add(batch)
      first = first + batch.count
    end
  end)
  return plan.moves and cursor.empty(("MOVE %d"):format(passed)) or answer_from(fetched, self.columns)
end

local function check_query(session, plan, call)
  local query = describe.statement(session, plan.text, call.types).plan
  if not query or query.kind ~= "read" then
    errors.refuse("DECLARE CURSOR must not contain data-modifying statements in WITH, or set_config")
  elseif query.locks and (plan.holds or plan.scroll == "yes") then
    errors.refuse("a cursor with FOR UPDATE or FOR SHARE cannot be SCROLL or WITH HOLD")
  elseif query.may_write and not plan.holds then
    errors.refuse("the query calls a function that may write, and would run it for rows that are never fetched: "
      .. "declare the function STABLE or the cursor WITH HOLD, or run the query without a cursor")
  end
end

---@param session moonshard.Session
---@param plan moonshard.SessionPlan
---@param call moonshard.Execution
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor
---@return string tag
function cursors.declare(session, plan, call, run_statement)
  local open, name = session.block, assert(plan.name)
  check_query(session, plan, call)
  if not (open or plan.holds) then
    errors.raise("no_transaction", "DECLARE CURSOR can only be used in transaction blocks")
  end
  if session.portals[name] then errors.raise("duplicate_cursor", 'cursor "%s" already exists', name) end
  local rest = run_statement(executions.new({ text = assert(plan.text), params = call.request.params,
    types = call.types, vars = call.vars, hint = call.hint, streams = true, keeps_clock = true }, session))
  -- Otherwise the session's next `for` loop would take these streams for its own, and end them.
  session.dispatcher:tie_streams(loops.new())
  local self = setmetatable({ columns = rest.columns, rest = rest, store = row_store.new(#rest.columns), position = 0,
    scroll = plan.scroll, holds = plan.holds, block = open, savepoints = {}, source_text = call.request.text,
    made_at = session.generation.pools.host.now() }, SqlCursor)
  for _, savepoint in ipairs(open and open.savepoints or {}) do self.savepoints[savepoint] = true end
  if not open then
    local ok, failure = pcall(self.read_all, self)
    if not ok then
      pcall(self.close, self)
      error(failure, 0)
    end
  end
  session.portals[name] = self
  return "DECLARE CURSOR"
end

---@param session moonshard.Session
---@param plan moonshard.SessionPlan
---@return string tag
function cursors.close(session, plan)
  if not plan.name then
    portals.close_all(session)
    return "CLOSE CURSOR ALL"
  end
  local portal = find(session, plan.name) --[[@as moonshard.SessionPortal]]
  session.portals[plan.name] = nil
  portal:close()
  return "CLOSE CURSOR"
end

return cursors
