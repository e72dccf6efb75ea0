-- Finds which sequence a column draws from. The nodes' own defaults do not tell: `id serial` gives each node a
-- sequence that is never used. The one that counts belongs to the table of the logical name on the default source.
local adopt = require "moonshard.exec.sequences.adopt"
local errors = require "moonshard.util.errors"
local outside = require "moonshard.exec.sequences.outside"
local quote = require "moonshard.sql.quote"
local shells = require "moonshard.exec.catalog.shells"

local definitions = {}

---@class moonshard.SequenceDefault
---@field sql string gives one value
---@field sequence string the name of the sequence in it
---@field is_certain boolean it calls nextval once, whatever happens
---@field cache integer how many values to draw at a time

local MAX_CACHE = 10000

local known = setmetatable({}, { __mode = "k" })

---@param name string of a sequence, as nextval takes it
---@param cache? integer
---@return moonshard.SequenceDefault
function definitions.of_name(name, cache)
  return { sql = ("pg_catalog.nextval(%s)"):format(quote.string(name)), sequence = name, is_certain = true,
    cache = math.min(cache or 1, MAX_CACHE) }
end

local function default_of(column)
  -- The sequence is missing if it was dropped. The default then fails on the server, with its name.
  if column.is_plain and column.sequence then return definitions.of_name(column.sequence, column.cache) end
  local _, calls = column.default:gsub("nextval%(", "")
  local is_conditional = column.default:find "CASE" or column.default:find "COALESCE"
  return { sql = column.default, sequence = column.sequence or "", cache = 1,
    is_certain = column.sequence ~= nil and calls == 1 and not is_conditional }
end

local function is_complete(columns, draws)
  for _, draw in ipairs(draws) do
    if draw.by_default and not columns[draw.name] then return false end
  end
  return true
end

---Gives a table its one sequence, if it was made with one on each node.
---@param session moonshard.Session
---@param schema string|nil
---@param name string
---@return boolean is_lasting false if the session's transaction may yet undo that
function definitions.prepare(session, schema, name)
  local current, rules = session.dispatcher.transaction, session.generation.rules
  local is_lasting = not (current and (current.branches[1] or current.reserved))
  outside.run(session.dispatcher, is_lasting, function(used)
    if shells.ensure(used, rules, schema, name) then used:atomically(adopt.run, used, rules, schema, name) end
  end)
  return is_lasting
end

local function read_columns(session, schema, name)
  local dispatcher, source = session.dispatcher, session.generation.rules.default_source
  return outside.run(dispatcher, outside.is_possible(dispatcher, source), function(used)
    return adopt.columns(used, source, schema, name)
  end)
end

local function load(session, logical, draws)
  local rules, name = session.generation.rules, draws.relation.name
  local columns, is_lasting = read_columns(session, draws.schema, name), true
  if not is_complete(columns, draws) or adopt.is_due(rules, logical, columns) then
    is_lasting = definitions.prepare(session, draws.schema, name)
    columns = read_columns(session, draws.schema, name)
  end
  if not is_complete(columns, draws) then
    errors.refuse('%s needs its sequence on data source "%s", and it is not there: create it, or have the '
      .. "table's owner insert a row first", name, rules.default_source)
  end
  local defaults = {}
  for _, column in ipairs(columns) do defaults[column.name] = default_of(column) end
  return defaults, is_lasting
end

---Asks the default source once for each relation in the schema cache.
---@param session moonshard.Session
---@param logical moonshard.Table
---@param draws moonshard.Draws
---@return table<string, moonshard.SequenceDefault> defaults by column
function definitions.of(session, logical, draws)
  local defaults = known[draws.relation] or {}
  if is_complete(defaults, draws) then return defaults end
  local loaded, is_lasting = load(session, logical, draws)
  known[draws.relation] = is_lasting and loaded or nil
  return loaded
end

---Call before a statement that names a table's sequence, as setval('account_id_seq', 5) does.
---@param session moonshard.Session
---@param owner moonshard.SequenceOwner of a cached plan
function definitions.ensure(session, owner)
  if known[owner] then return end
  local columns = read_columns(session, owner.schema, owner.name)
  local is_due = not columns[1] or adopt.is_due(session.generation.rules, owner.table, columns)
  known[owner] = not is_due or definitions.prepare(session, owner.schema, owner.name) or nil
end

---@param relation moonshard.Relation
function definitions.forget(relation)
  known[relation] = nil
end

return definitions
