-- Runs a Lapis application on the engine. Lapis has no interface for drivers and reaches PostgreSQL only through
-- pgmoon, so the adapter takes pgmoon's place, and Lapis's own query builder, models, logging and migrations stay.
local Client = require "moonshard.pgmoon.client"
local moonshard = require "moonshard"
local numbers = require "moonshard.pgmoon.numbers"
local pgmoon = require "moonshard.pgmoon"

local lapis = {}

local function exact_text(item)
  return type(item) == "number" and numbers.literal(item) or tostring(item)
end

-- Lapis writes a number into SQL with tostring, so 123456789012345 would become 1.2345678901235e+14. Its query builder
-- calls `escape_literal` as a local function, which cannot be replaced. But that has its own reference to tostring.
local function keep_digits(escape_literal)
  for i = 1, debug.getinfo(escape_literal, "u").nups do
    if debug.getupvalue(escape_literal, i) == "tostring" then debug.setupvalue(escape_literal, i, exact_text) end
  end
  if escape_literal(123456789012345) ~= "123456789012345" then
    error("this version of Lapis is not supported: it rounds the numbers that it writes into SQL", 3)
  end
end

local has_had_client = false

-- With `code_cache "off"`, nginx gives each request a Lua state of its own, which an engine's timers would keep alive
-- with all its connections. A state that gets a second client evidently lasts, whatever the configuration says.
local function is_passing_state()
  local is_first = not has_had_client
  has_had_client = true
  return is_first and package.loaded.ngx and require("lapis.config").get().code_cache == "off"
end

local function new_client(config)
  local engine = is_passing_state() and config.rules and moonshard.load(config.rules)
  if not engine then return Client.new(config) end
  require("lapis.nginx.context").after_dispatch(function() engine:close() end)
  return Client.new(setmetatable({ engine = engine }, { __index = config }))
end

---Call it at the top of the application's config.lua. Each `postgres` block that has `rules` then uses the engine.
function lapis.install()
  pgmoon.install(new_client)
  keep_digits(require("lapis.db.postgres").escape_literal)
end

return lapis
