-- Finds the node of a row of one table from the text of its keys, as an INSERT would.
local conditions = require "moonshard.plan.analysis.conditions"
local directory = require "moonshard.topology.directory"
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local nodes = require "moonshard.route.nodes"
local placement = require "moonshard.topology.placement"
local suggest = require "moonshard.util.suggest"
local wording = require "moonshard.admin.wording"

local locator = {}

local PLAIN = {}

---Key texts by column. Without a schema, a number stands for an integer.
---@alias moonshard.KeyRow table<string, string|number>

---@class moonshard.Locator
---@field table moonshard.Table
---@field relation? moonshard.Relation|false
---@field columns moonshard.KeyColumn[]
---@field private named table<string, moonshard.KeyColumn>
local Locator = {}
Locator.__index = Locator

---@param logical moonshard.Table
---@return string? reason why keys alone do not place its rows
function locator.obstacle(logical)
  if logical.kind ~= "sharded" then return "it is a " .. logical.kind .. " table" end
  local link = logical.parent_link
  if link then return "its rows lie with their parents in " .. wording.table(link.parent) end
  if logical.hinted then return "hints place its rows" end
  if directory.routes(logical) then return "a directory places its rows" end
  if not (logical.database or logical.table) then return "it has no strategy" end
end

---@param engine moonshard.Engine
---@param logical moonshard.Table
---@param schema? string where to look for its definition, if its rule names no schema
---@return moonshard.Locator
function locator.new(engine, logical, schema)
  local item = { table = logical, relation = engine.current.offline():get(schema or logical.schema, logical.name) }
  local named, columns = conditions.keys(item --[[@as moonshard.Item]]), {}
  for i, name in ipairs(placement.of(logical).columns) do columns[i] = named[name] end
  return setmetatable({ table = logical, relation = item.relation, named = named, columns = columns }, Locator)
end

---@param strategy moonshard.Strategy
---@param row moonshard.KeyRow
---@return string? target
function Locator:target(strategy, row)
  local found, types = {}, {}
  for i, name in ipairs(strategy.columns) do
    found[i], types[i] = keys.given(row[name], PLAIN, self.named[name])
    if found[i] == nil then
      errors.raise("bad_parameter", "'%s' is not certainly a value of %s (%s)", row[name], name, self.named[name].type)
    end
  end
  if strategy.columns[2] then return strategy.exact(found, types) end
  return strategy.exact(found[1], types[1])
end

---Raises if a key does not fit its column, or an algorithm fails.
---@param row moonshard.KeyRow
---@return moonshard.DataNode?
function Locator:node(row)
  local logical = self.table
  local source = logical.database and self:target(logical.database, row)
  local name = logical.table and self:target(logical.table, row)
  if (logical.database and not source) or (logical.table and not name) then return nil end
  local found = nodes.at(logical, source, name)
  return not found[2] and found[1] or nil
end

---@param row moonshard.KeyRow
---@return moonshard.DataNode? node nil also where `node` raises
function Locator:try(row)
  local ok, node = pcall(self.node, self, row)
  return ok and node or nil
end

---@param tables moonshard.Table[]
---@param path string of the rules, for the message
---@param name string as the user typed it
---@return moonshard.Table
function locator.table_named(tables, path, name)
  local names = {}
  for i, logical in ipairs(tables) do
    names[i] = wording.table(logical)
    if names[i] == name:lower() then return logical end
  end
  local message = ('%s has no table "%s"%s'):format(path, name, suggest.advice(name, names))
  error(errors.new(errors.sqlstate.undefined_table, message), 0)
end

return locator
