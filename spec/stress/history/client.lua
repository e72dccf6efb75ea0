-- What a workload's operation runs on: a session whose failures raise, and a seeded generator.
local Client = {}
Client.__index = Client

function Client.new(engine, random)
  return setmetatable({ session = engine:session(), random = random }, Client)
end

function Client:query(sql, ...)
  local rows, message, sqlstate = self.session:query(sql, ...)
  if not rows then error({ sqlstate = sqlstate, message = message, sql = sql }, 0) end
  return rows
end

-- With no isolation level, the statements of `body` commit one by one.
function Client:transaction(isolation, body)
  if not isolation then return body() end
  self:query("BEGIN ISOLATION LEVEL " .. isolation)
  self.is_in_transaction = true
  body()
  self:query("COMMIT")
  self.is_in_transaction = nil
end

return Client
