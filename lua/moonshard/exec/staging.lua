-- Lets the nodes take more rows in one INSERT than this process could hold. Each batch is planned, decorated and routed
-- as an INSERT of its own, but its rows go into work tables (staging/tables.lua). The statement is then run once more,
-- and each node reads its work table in place of the VALUES list (staging/store.lua).
local Chain = require "moonshard.exec.staging.chain"
local add_all = require("moonshard.util.collections").add_all
local cursor = require "moonshard.pg.cursor"
local store = require "moonshard.exec.staging.store"
local tables = require "moonshard.exec.staging.tables"
local write = require "moonshard.exec.write"

local staging = {}

---Runs the INSERT with these rows as its VALUES list, and with the Staging in its Request.
---@alias moonshard.StagedInsert fun(values: string): moonshard.Cursor

---@class moonshard.Staging
---@field tables moonshard.StagedTables
---@field any_row? string as SQL, to plan the last statement with
---@field generated_keys? any[] of the batches so far
---@field private reports_keys boolean
---@field private units? moonshard.Unit[] what the latest batch would have sent
---@field private new_keys? any[] the keys that it generated
---@field private is_complete? boolean
local Staging = {}
Staging.__index = Staging

---@param call moonshard.Execution of COPY or INSERT ... SELECT, in a transaction
---@param logical moonshard.Table
---@return moonshard.Staging? staging
---@return string? hindrance why there is none
function staging.open(call, logical)
  -- A node's trigger lists all the entries of one statement in one value.
  if logical.reaches_lookup_index then return nil, "its lookup index" end
  if call.hint and call.hint.source then return nil, "the hinted data source" end
  local opened = tables.open(call.session.dispatcher, logical)
  if not opened then return nil, "a role that may create no table" end
  return setmetatable({ tables = opened, reports_keys = not call.copy }, Staging), nil
end

---Takes the place of the walker for a Request that has this Staging.
---@param call moonshard.Execution
---@param walker moonshard.Walker
---@return moonshard.Cursor
function Staging:run(call, walker)
  if self.is_complete then return store.run(call, self, walker) end
  local chain = Chain.of(call.distributed.operator)
  function call.in_place_of_write(operator)
    walker.supply(call, operator)
    self.units = write.units(call, operator, walker.places(call, operator))
    return { cursor.empty() }
  end
  local answer = walker.rows(call, chain:before_write()[1] or chain.write)
  self.new_keys, call.generated_keys = self.reports_keys and call.generated_keys or nil, nil
  return answer
end

---@param rows string[] each as SQL, such as "(1, 'a')"
---@param insert moonshard.StagedInsert
function Staging:add(rows, insert)
  insert(table.concat(rows, ","))
  -- Only now, since the statement may have been undone and tried again.
  self.tables:add(assert(self.units))
  self.any_row, self.units = rows[1], nil
  if self.new_keys then self.generated_keys = add_all(self.generated_keys or {}, self.new_keys) end
end

---Stores all the rows, and drops the work tables.
---@param insert moonshard.StagedInsert
---@return moonshard.Cursor
function Staging:store(insert)
  self.is_complete = true
  local answer = insert(assert(self.any_row))
  self.tables:drop()
  return answer
end

return staging
