-- Throwaway shards for any rules file: one server, with a database for each data source.
local config = require "moonshard.config"
local errors = require "moonshard.util.errors"
local moonshard = require "moonshard"
local postgres = require "moonshard.sandbox.postgres"
local quote = require "moonshard.sql.quote"
local schema = require "moonshard.sandbox.schema"
local snowflake = require "moonshard.plugins.keys.snowflake"

local shards = {}

local SETTINGS = { max_connections = 500, max_prepared_transactions = 500, max_locks_per_transaction = 256 }
local STATE_DIRECTORY = snowflake.props["state-directory"]
local USUAL_STATE_DIRECTORY = STATE_DIRECTORY.default

---@class moonshard.Shards
---@field server moonshard.Sandbox
---@field engine moonshard.Engine
---@field warnings string[] about statements of the schema that were left out
---@field omissions moonshard.Omission[] the same, as findings
---@field private database_of table<string, string>
---@field private count integer
local Shards = {}
Shards.__index = Shards

function Shards:database(key)
  if not self.database_of[key] then
    self.count = self.count + 1
    self.database_of[key] = ("shard_%d"):format(self.count)
    self.server:create_database(self.database_of[key])
  end
  return self.database_of[key]
end

---Points the data sources at this server. A replica reads its primary's database, so it never lags.
---@param rules moonshard.Rules
---@param set? string names databases apart from the usual ones
function Shards:point(rules, set)
  local server = self.server
  for _, source in ipairs(rules.sources) do
    local database = self:database((set or "") .. "\0" .. source.name)
    for _, member in ipairs { source, unpack(source.group and source.group.replicas or {}) } do
      member.host, member.port, member.database = server.host, server.port, database
      member.user, member.password, member.driver, member.pgbouncer = server.user, server.password, nil, nil
      member.addresses, member.certificate = nil, nil
      member.options = { currentSchema = member.options.currentSchema, options = member.options.options }
    end
  end
end

---Makes the schemas that the URLs name, then runs the rules' schema file.
---@param engine moonshard.Engine
---@param left_out? table<string, string> as for `schema.load`
---@return string[] warnings
---@return moonshard.Omission[] omissions
function shards.create_schema(engine, left_out)
  local dispatcher = engine:session().dispatcher
  for _, source in ipairs(engine.rules.sources) do
    local name = (source.options.currentSchema or ""):match "[^, ]+"
    if name then
      name = name:match '^"(.*)"$' or name:lower()
      dispatcher:run { { source = source.name, sql = "CREATE SCHEMA IF NOT EXISTS " .. quote.name(name) } }
    end
  end
  return schema.load(engine, left_out or {})
end

---Starts an empty server. It goes with `stop`, or with this process, however that ends.
---@return moonshard.Shards
function shards.empty()
  local server = postgres.start { settings = SETTINGS }
  -- The usual file may be another user's, or in use by a live service.
  STATE_DIRECTORY.default = server.directory
  return setmetatable({ server = server, database_of = {}, count = 0, warnings = {}, omissions = {} }, Shards)
end

local function open(self, path, options)
  local engine, message = moonshard.load(path, options)
  self.engine = engine or errors.raise("bad_rules", "%s", message)
  self.warnings, self.omissions = shards.create_schema(self.engine)
end

---Starts shards that hold the rules' schema. Until `stop`, whatever rules this process loads or reloads reach
---this server, and never those that they name.
---@param path string of the rules
---@param options? moonshard.Options
---@param schema_path? string in place of the rules' schema file
---@return moonshard.Shards
function shards.start(path, options, schema_path)
  config.load(path)
  local self = shards.empty()
  config.redirect(function(rules)
    self:point(rules)
    rules.schema_file = schema_path or rules.schema_file
  end)
  local ok, failure = pcall(open, self, path, options)
  if ok then return self end
  self:stop()
  error(failure, 0)
end

function Shards:stop()
  config.redirect(nil)
  STATE_DIRECTORY.default = USUAL_STATE_DIRECTORY
  if self.engine then self.engine:close() end
  self.server:stop()
end

return shards
