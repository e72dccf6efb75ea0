-- Lets an algorithm look keys up in a table of the database: see docs/directory.md.
--
-- An algorithm runs where nothing may yield, and the router does no I/O. So a look-up is answered by the *scope* that
-- the caller has opened for its coroutine. A statement's scope (exec/directory/lookups.lua) notes the keys that it
-- lacks, and routing goes on with a placeholder, so that one query can then fetch them all.
local Cache = require "moonshard.util.cache"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"
local integer = require "moonshard.key.integer"

local directory = {}

---Two columns of a broadcast table. The tables that are routed by the same ones share this object.
---@class moonshard.Directory
---@field schema? string
---@field found_in? string the schema that the table was last found in
---@field is_found? boolean no statement has missed it there since
---@field name string
---@field key_column string
---@field value_column string
---@field line? integer of the algorithm in the rules file
---@field cache moonshard.Cache of `{ value = text }` by key. It is only a guess: the data sources confirm each use.

---@class moonshard.DirectoryScope
---@field get fun(self: any, from: moonshard.Directory, key: string): string? its value; nil if that is not known yet
---@field failure? any what `fetch_now` has raised, for callers that take an algorithm's failure for "no node"
---@field fetch_now? fun(self: any) reads what `get` lacked, if the scope's owner may yield in the middle of routing

-- Stands for the value of a key that the directory does not list.
directory.NO_ENTRY = ""

local CACHE_BYTES = 8 * 2 ^ 20
local MISS = {}
local MAIN_THREAD = {}

---@type table<thread|table, moonshard.DirectoryScope?>
local scope_of = setmetatable({}, { __mode = "k" })

---@param schema string?
---@param name string
---@param key_column string
---@param value_column string
---@return moonshard.Directory
function directory.new(schema, name, key_column, value_column)
  return { schema = schema, name = name, key_column = key_column, value_column = value_column,
    cache = Cache.new(CACHE_BYTES) }
end

---@param from moonshard.Directory
function directory.forget(from)
  from.cache, from.is_found = Cache.new(CACHE_BYTES), false
end

---@param logical moonshard.Table|moonshard.Strategies
---@param wanted? moonshard.Directory
---@return boolean is_routed by that directory, or by any if none is given
function directory.routes(logical, wanted)
  local first, second = logical.database and logical.database.directory, logical.table and logical.table.directory
  if wanted then return first == wanted or second == wanted end
  return (first or second) ~= nil
end

local function leave(thread, outer, ok, ...)
  scope_of[thread] = outer
  if not ok then error((...), 0) end
  return ...
end

---Calls `fn`, and has `scope` answer the look-ups that this coroutine makes meanwhile.
---@param scope moonshard.DirectoryScope
---@param fn function
---@param ... any
---@return any ... what `fn` returns
function directory.within(scope, fn, ...)
  local thread = coroutine.running() or MAIN_THREAD
  local outer = scope_of[thread]
  scope_of[thread] = scope
  return leave(thread, outer, pcall(fn, ...))
end

---@return moonshard.DirectoryScope?
function directory.current_scope()
  return scope_of[coroutine.running() or MAIN_THREAD]
end

---For previews, which have no connection: the variable `tenant.acme` stands for acme's entry in the table `tenant`.
---@param vars table
---@return moonshard.DirectoryScope
function directory.given_by(vars)
  return {
    get = function(_, from, key)
      local name = from.name .. "." .. key
      return vars[name] ~= nil and tostring(vars[name]) or errors.refuse(
        'a preview cannot read the directory "%s": use EXPLAIN, or set the variable "%s" to its entry', from.name, name)
    end,
  }
end

local function text_of(key)
  if type(key) == "string" then return key end
  if ffi.istype("int64_t", key) or type(key) == "number" and key % 1 == 0 then return integer.text(key) end
  error("a directory's key is a string or an integer", 3)
end

---Gives an algorithm's `exact` its third argument, the function that looks a key up.
---@param exact function
---@param from moonshard.Directory
---@param placeholder string the answer while an entry is missing, which the scope's owner must not act on
---@return fun(key: any, type: any): any
function directory.bind(exact, from, placeholder)
  local function look_up(key)
    local scope = directory.current_scope()
    if not scope then return errors.refuse('the directory "%s" cannot be read here', from.name) end
    local value = scope:get(from, text_of(key))
    if not value then error(MISS) end
    return value ~= directory.NO_ENTRY and value or nil
  end
  return function(key, key_type)
    while true do
      local ok, result = pcall(exact, key, key_type, look_up)
      if ok then return result end
      if result ~= MISS then error(result, 0) end
      local scope = assert(directory.current_scope())
      if scope.failure then error(scope.failure, 0) end
      if not scope.fetch_now then return placeholder end
      local is_fetched, failure = pcall(scope.fetch_now, scope)
      if not is_fetched then
        scope.failure = failure
        error(failure, 0)
      end
    end
  end
end

return directory
