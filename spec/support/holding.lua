-- A link to two fresh databases, `a` and `b`, for the specs of held rows.
local dispatchers = require "moonshard.exec.dispatcher"
local host = require "moonshard.standalone.host"
local limits = require "moonshard.config.limits"
local pools = require "moonshard.exec.pools"
local postgres = require "spec.support.postgres"
local result = require "moonshard.pg.result"
local spool = require "moonshard.exec.spool"

local holding = {}

local Bench = {}
Bench.__index = Bench

function holding.open()
  local server = postgres.shared()
  local databases = { a = server:fresh_database(), b = server:fresh_database() }
  local all = pools.new({ sources = { server:source("a", databases.a), server:source("b", databases.b) } }, host)
  return setmetatable({ server = server, databases = databases, pools = all, dispatcher = dispatchers.new(all) }, Bench)
end

-- Each `?` in `sql` stands for the next list of pieces.
function holding.unit(source, sql, queries)
  local params, used = {}, 0
  sql = sql:gsub("%?", function()
    used = used + 1
    local parts = {}
    for i, piece in ipairs(queries[used]) do
      if type(piece) == "table" then params[#params + 1] = piece.value end
      parts[i] = type(piece) == "table" and "$" .. #params or piece
    end
    return table.concat(parts)
  end)
  return { source = source, sql = sql, params = params }
end

function Bench:query(sql)
  return result.raw(self.dispatcher:run({ { source = "a", sql = sql } })[1])
end

function Bench:options(sql, given)
  return setmetatable(given or {}, { __index = {
    dispatcher = self.dispatcher, limits = limits.defaults(), spent = {}, label = "t_test", memo = {},
    origin = { source = "a", sql = sql },
  } })
end

function Bench:hold(sql, given)
  local options = self:options(sql, given)
  return spool.collect(self.dispatcher:run({ options.origin })[1], options)
end

function Bench:close()
  self.pools:close()
end

return holding
