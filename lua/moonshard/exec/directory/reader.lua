-- Reads entries of a directory. It is also the scope of the commands that place stored rows, such as `verify`: those
-- may wait for a server in the middle of routing, and never use the engine's cache.
local Cache = require "moonshard.util.cache"
local directory = require "moonshard.topology.directory"
local directory_sql = require "moonshard.exec.directory.sql"
local errors = require "moonshard.util.errors"
local result = require "moonshard.pg.result"

local reader = {}

---Runs a query, and gives its rows as text.
---@alias moonshard.DirectoryQuery fun(sql: string, params: table): any[][]

-- What a cached entry weighs besides its texts.
reader.ENTRY_BYTES = 150

local CACHE_BYTES = 32 * 2 ^ 20

---Finds the table's schema. The search path has no say, since all sessions must route by the same table.
---@param query moonshard.DirectoryQuery
---@param from moonshard.Directory
function reader.find(query, from)
  if from.is_found then return end
  local rows = from.schema and { { from.schema } } or query(directory_sql.SCHEMAS, { from.name })
  if not rows[1] then errors.raise("undefined_table", 'the directory "%s" does not exist', from.name) end
  if rows[2] then
    errors.refuse('schemas "%s" and "%s" both have a table "%s": write the directory\'s schema in the rules',
      rows[1][1], rows[2][1], from.name)
  end
  from.found_in, from.is_found = rows[1][1], true
end

---@param query moonshard.DirectoryQuery
---@param from moonshard.Directory
---@param keys string[]
---@return string[] values in the order of the keys
function reader.fetch(query, from, keys)
  reader.find(query, from)
  local values = {}
  for _, row in ipairs(query(directory_sql.of(from).fetch, { keys })) do
    local position = assert(tonumber(row[1]))
    if values[position] then
      errors.refuse('the directory "%s" lists a key twice: make %s its primary key', from.name, from.key_column)
    end
    values[position] = type(row[2]) == "string" and row[2] or directory.NO_ENTRY
  end
  for i = 1, #keys do values[i] = values[i] or directory.NO_ENTRY end
  return values
end

---Queries go through the dispatcher's transaction, if it has one, so they see its writes and its snapshot.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@return moonshard.DirectoryQuery
function reader.on(dispatcher, source)
  local function run(unit) return dispatcher:run({ unit })[1] end
  return function(sql, params)
    local ok, answer = dispatcher:try_with({}, run, { source = source, sql = sql, params = params })
    if not ok then error(answer, 0) end
    return result.raw(answer).rows
  end
end

---@param query moonshard.DirectoryQuery
---@param others? moonshard.DirectoryQuery[] read further copies, which must agree
---@return moonshard.DirectoryScope
function reader.scope(query, others)
  local caches, wanted_from, wanted_key, latest = {}, nil, nil, nil
  return {
    get = function(_, from, key)
      caches[from] = caches[from] or Cache.new(CACHE_BYTES)
      local entry = caches[from]:get(key) or from == wanted_from and key == wanted_key and latest
      if entry then return entry.value end
      wanted_from, wanted_key, latest = from, key, nil
    end,
    fetch_now = function()
      local from = assert(wanted_from)
      local value = reader.fetch(query, from, { wanted_key })[1]
      for _, other in ipairs(others or {}) do
        if reader.fetch(other, from, { wanted_key })[1] ~= value then
          errors.refuse('the copies of the directory "%s" differ: run `moonshard verify --repair`', from.name)
        end
      end
      latest = { value = value, bytes = reader.ENTRY_BYTES + #value }
      caches[from]:put(wanted_key, latest)
    end,
  }
end

return reader
