-- What a plugin may require of the engine, besides `moonshard.key`. Everything here is public: see docs/plugin-api.md.
local errors = require "moonshard.util.errors"
local tree = require "moonshard.sql.tree"

local plugin = { null = require "moonshard.util.null" }

---What a plugin's module returns.
---@class moonshard.Plugin
---@field kind moonshard.PluginKind
---@field name string
---@field props? table<string, moonshard.PropSchema> without it, props are passed on unchecked
---@field new? fun(props: table, ...: any): table without it, a decorator or generator is its own instance
---@field before? string|string[] plugins of the same kind that must come later
---@field after? string|string[] plugins of the same kind that must come earlier
---@field uses? string|string[] the token generators and parameter rewriters that it runs with `ctx:use`
---@field decorate? fun(ctx: moonshard.PluginContext) of a decorator: sees each shape of query or write once
---@field decorate_definition? fun(ctx: moonshard.PluginContext) of a decorator: sees DDL and maintenance statements
---@field logical_columns? fun(ctx: moonshard.PluginContext, schema: string?, name: string): moonshard.LogicalColumn[]?
---@field generate? fun(ctx: moonshard.PluginContext, ...: any) of a token generator or parameter rewriter
---@field [string] any

---@alias moonshard.PluginKind
---| "algorithm"
---| "key_generator"
---| "token_generator"
---| "parameter_rewriter"
---| "decorator"
---| "encryptor"
---| "mask"
---| "load_balancer"

---Declines the statement with SQLSTATE 0A000. In `new`, it stops the load. It does not return.
---@param message string a format, if values follow
---@param ... any
function plugin.refuse(message, ...)
  errors.refuse("%s", select("#", ...) > 0 and message:format(...) or message)
end

---Fails the statement as PostgreSQL would, with a SQLSTATE of the plugin's choice. It does not return.
---@param sqlstate string five digits or capitals
---@param message string a format, if values follow
---@param ... any
function plugin.fail(sqlstate, message, ...)
  if not tostring(sqlstate):find("^" .. ("[%u%d]"):rep(5) .. "$") then
    error("a SQLSTATE is five digits or capitals", 2)
  end
  error(errors.new(tostring(sqlstate), select("#", ...) > 0 and message:format(...) or message), 0)
end

plugin.walk, plugin.names, plugin.assigned_value = tree.walk, tree.names, tree.assigned
plugin.left_open = require("moonshard.ffi.fragment").left_open
plugin.clock = require "moonshard.sql.clock"

---@param call moonshard.Execution
---@param place moonshard.Place
---@return boolean alone this unit is all that runs for the user's statement
function plugin.runs_alone(call, place)
  return place.alone == true and not call.whole
end

---The time that every unit must take for `now()`. It may ask a server.
---@param call moonshard.Execution
---@param place moonshard.Place
---@param of_statement? boolean for `statement_timestamp()`
---@return string? time nil when the server's own clock will do
function plugin.shared_time(call, place, of_statement)
  return call.clock and call.clock(call, place, of_statement)
end

-- For plugins that check their own props, and for key generators, encryptors and masks: see docs/plugin-helpers.md.
plugin.convert_prop = require("moonshard.util.props").convert
plugin.suggest = require("moonshard.util.suggest").advice
plugin.lease_worker_id = require("moonshard.util.worker_ids").lease
plugin.snowflake = require("moonshard.ffi.snowflake").new
plugin.uuid = require("moonshard.ffi.random").uuid
plugin.crypto = require "moonshard.ffi.cipher"

return plugin
