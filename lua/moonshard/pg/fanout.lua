-- Sends each connection its queued pipeline, then reads them all to their end, whatever fails.
local fanout = {}

-- A pipeline above this size may block its sender until the server has worked through it.
local UNBLOCKED_SIZE = 16 * 1024

---One data source's part of a round trip.
---@class moonshard.Leg
---@field source string
---@field branch? string names the transaction's connection, if that is not its first to the source
---@field pool? moonshard.Pool that of the member which serves it
---@field connection moonshard.Connection
---@field places integer[] where each queued request's reply goes; 0 drops it
---@field has_company? boolean its round trip has other legs
---@field opening? integer how many requests were queued to begin its own transaction and snapshot
---@field shielded? boolean it ends a transaction, so a timeout neither holds it back nor cancels it
---@field trusted_at? number it goes without the fence of a resharding, on the word of a look at this time
---@field failure? any
---@field failed_at? integer the place of the request that failed

local function note_failure(leg, failure)
  if leg.failure == nil then leg.failure = failure end
end

local function send(leg)
  leg.failure, leg.failed_at = nil, 0
  local ok, failure = pcall(leg.connection.flush, leg.connection, leg.shielded)
  if not ok then note_failure(leg, failure) end
end

local function read_replies(leg, replies)
  local connection, places = leg.connection, leg.places
  local i = 1
  while places[i] do
    local place, unwanted = places[i], 0
    leg.failed_at = place
    while places[i + unwanted] == 0 do unwanted = unwanted + 1 end
    if unwanted > 0 and connection:skip(unwanted) then
      i = i + unwanted
    else
      local reply, failure = connection:read()
      if not reply then
        leg.failure = failure
        break
      end
      if place > 0 then replies[place] = reply end
      i = i + 1
    end
  end
  note_failure(leg, connection:finish())
end

local function receive(leg, replies, host, meter, started)
  if leg.failure ~= nil then return end
  local ok, failure = pcall(read_replies, leg, replies)
  if meter then meter:round_trip(leg.source, host.now() - started) end
  if not ok then
    leg.connection:close()
    note_failure(leg, failure)
  end
end

local function round_trip(leg, ...)
  send(leg)
  receive(leg, ...)
end

local function may_block(legs)
  for i = 1, #legs - 1 do
    if legs[i].connection:queued_size() > UNBLOCKED_SIZE then return true end
  end
  return false
end

---Afterwards every connection is closed or ready for more.
---@param host moonshard.Host
---@param legs moonshard.Leg[]
---@param replies moonshard.Reply[] filled by place
---@param meter? moonshard.Meter
---@return any failure that of the first place that failed, or nil
function fanout.exchange(host, legs, replies, meter)
  local started = meter and host.now()
  if may_block(legs) then
    local tasks = {}
    for i = 1, #legs do tasks[i] = host.spawn(round_trip, legs[i], replies, host, meter, started) end
    for i = 1, #legs do assert(host.wait(tasks[i])) end
  else
    for i = 1, #legs do send(legs[i]) end
    for i = 1, #legs do receive(legs[i], replies, host, meter, started) end
  end
  local first
  for i = 1, #legs do
    local leg = legs[i]
    if leg.failure ~= nil and (not first or leg.failed_at < first.failed_at) then first = leg end
  end
  return first and first.failure
end

local function read_last(connection, unwanted)
  local reply, failure
  if unwanted > 0 and connection:skip(unwanted) then unwanted = 0 end
  while unwanted > 0 and not failure do unwanted, failure = unwanted - 1, select(2, connection:read()) end
  if not failure then reply, failure = connection:read() end
  local late_failure = connection:finish()
  return reply, failure or late_failure
end

---Like `exchange`, for one connection of whose replies only the last is wanted. It allocates nothing else.
---@param connection moonshard.Connection
---@param unwanted integer how many requests come before that one
---@return moonshard.Reply? reply
---@return any failure
function fanout.exchange_one(connection, unwanted)
  local is_sent, why = pcall(connection.flush, connection)
  if not is_sent then return nil, why end
  local is_read, reply, failure = pcall(read_last, connection, unwanted)
  if is_read then return not failure and reply or nil, failure end
  connection:close()
  return nil, reply
end

---Runs one statement on each branch, after whatever is queued there.
---@param host moonshard.Host
---@param branches { source: string, connection: moonshard.Connection }[]
---@param sql string
---@param cancellable? boolean
---@return any failure
---@return moonshard.Leg[] legs
function fanout.run_on(host, branches, sql, cancellable)
  local legs = {}
  for i, branch in ipairs(branches) do
    branch.connection:queue(sql)
    legs[i] = { source = branch.source, connection = branch.connection, places = { 0 }, shielded = not cancellable }
  end
  return fanout.exchange(host, legs, {}), legs
end

return fanout
