-- Stores the rows of a COPY through ordinary INSERT statements, so that keys, checks and decorators all apply.
local ask = require "moonshard.exec.ask"
local binary = require "moonshard.exec.copy.binary"
local block = require "moonshard.session.block"
local copy_ciphertext = require "moonshard.plan.copy_ciphertext"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local statement = require "moonshard.session.statement"
local word_set = require("moonshard.util.collections").word_set

local copy_inserts = {}

-- The classes of errors that one row can cause: data, constraints, plugins, WITH CHECK and RAISE.
local IS_ABOUT_A_ROW = word_set "21 22 23 38 44 P0"
local MAX_PARAMS = 60000
local FILTER = "SELECT moonshard_row FROM (VALUES %s) AS %s (%s) WHERE %s\nORDER BY 1"
local INSERT_RULE = [[
SELECT rulename FROM pg_catalog.pg_rewrite
WHERE ev_class = pg_catalog.to_regclass($1) AND ev_type = '3' AND ev_enabled <> 'D']]

---@class moonshard.CopyInserts
---@field bytes integer about how much memory the waiting rows take
---@field count integer the rows stored so far
---@field private call moonshard.Execution
---@field private copy moonshard.CopyRoute
---@field private is_indivisible boolean a part of the rows could fail where the whole does not
---@field private has_no_rules? boolean
---@field private rows (string|false)[][]
---@field private lines integer[]
local Inserts = {}
Inserts.__index = Inserts

-- What a value costs as a Lua string, a cell of SQL and a parsed constant, besides its bytes.
local BYTES_PER_VALUE = 100

---@param call moonshard.Execution
---@param copy moonshard.CopyRoute
---@param is_indivisible boolean
---@return moonshard.CopyInserts
function copy_inserts.new(call, copy, is_indivisible)
  return setmetatable({ call = call, copy = copy, is_indivisible = is_indivisible, rows = {}, lines = {}, bytes = 0,
    count = 0 }, Inserts)
end

local function apply_forcing(plan, values)
  local null = plan.options.null
  for _, name in ipairs(plan.options.force_null or {}) do
    local i = plan.position_of[name]
    -- Only a quoted value is still equal to the null string here. It must not be forced back below.
    if values[i] == null then values[i] = true end
  end
  for _, name in ipairs(plan.options.force_not_null or {}) do
    local i = plan.position_of[name]
    if values[i] == false then values[i] = null end
  end
  for i, value in ipairs(values) do values[i] = value ~= true and value end
end

---@param rows moonshard.Splitter
---@param row integer of its last scan
function Inserts:add(rows, row)
  local plan, values, n = self.copy.plan, rows:values(row), #self.rows + 1
  if plan.options.force_null or plan.options.force_not_null then apply_forcing(plan, values) end
  for _, value in ipairs(values) do self.bytes = self.bytes + BYTES_PER_VALUE + (value and #value or 0) end
  self.rows[n], self.lines[n] = values, rows:line(row)
end

local function run(self, sql, staged)
  local call = self.call
  return (statement.run(executions.new({ text = sql, params = {}, vars = call.vars, hint = call.hint,
    keeps_clock = true, staging = staged }, call.session)))
end

-- COPY ignores a table's rules. Under `ON INSERT DO INSTEAD NOTHING`, an INSERT would store no row.
local function check_rules(self)
  local plan = self.copy.plan
  local params = { quote.qualified(plan.schema, plan.table.nodes[1].table) }
  local rule = ask.value(self.call.session.dispatcher, self.copy.source, INSERT_RULE, params)
  if rule then
    errors.refuse('this COPY needs INSERT statements, which would fire the rule "%s" of %s: give all the columns, '
      .. "and no WHERE or hint", rule, plan.name)
  end
  self.has_no_rules = true
end

local function inserter(self, staged)
  if not self.has_no_rules then check_rules(self) end
  return function(values) return run(self, self.copy.plan.insert_head .. values, staged) end
end

local function check_width(plan, row)
  if #row == #plan.columns or not plan.columns[1] and #row == 1 and (row[1] or "") == "" then return end
  local message = plan.options.format == "binary" and ("row field count is %d, expected %d"):format(#row, #plan.columns)
    or #row > #plan.columns and "extra data after last expected column"
    or ('missing data for column "%s"'):format(plan.columns[#row + 1].name)
  error(errors.new("22P04", message), 0)
end

local function decoded(self, rows)
  local texts, step = {}, math.floor(MAX_PARAMS / #self.copy.plan.columns)
  for first = 1, #rows, step do
    local part = table.move(rows, first, math.min(first + step - 1, #rows), 1, {})
    table.move(binary.decode(self.call.session.dispatcher, self.copy, part), 1, #part, first, texts)
  end
  return texts
end

local function literal(value)
  return value and quote.string(value) or "NULL"
end

local function filtered(self, rows)
  local plan, lists, names, kept = self.copy.plan, {}, { "moonshard_row" }, {}
  local filter = assert(plan.filter)
  for j, i in ipairs(filter.positions) do names[j + 1] = quote.name(plan.columns[i].name) end
  for n, row in ipairs(rows) do
    local cells = { tostring(n) }
    for j, i in ipairs(filter.positions) do
      local column = plan.columns[i]
      cells[j + 1] = ("%s::%s%s"):format(literal(row[i]), column.type_sql,
        column.collation and " COLLATE " .. column.collation or "")
    end
    lists[n] = "(" .. table.concat(cells, ",") .. ")"
  end
  local sql = FILTER:format(table.concat(lists, ","), quote.name(plan.name), table.concat(names, ", "), filter.sql)
  for n, found in ipairs(result.raw(run(self, sql)).rows) do kept[n] = rows[tonumber(found[1])] end
  return kept
end

local function insert_empty_rows(self, count)
  local plan = self.copy.plan
  if self.is_indivisible or plan.filter then
    errors.refuse("COPY into %s, which has no columns, can have neither WHERE nor a statement trigger", plan.name)
  end
  for _ = 1, count do self.count = self.count + inserter(self)("").count end
end

local function insert(self, first, last, staged)
  local plan, rows, lists, cells = self.copy.plan, table.move(self.rows, first, last, 1, {}), {}, {}
  for _, row in ipairs(rows) do check_width(plan, row) end
  if not plan.columns[1] then return insert_empty_rows(self, #rows) end
  if plan.options.format == "binary" then rows = decoded(self, rows) end
  if plan.filter then rows = filtered(self, rows) end
  for n, row in ipairs(rows) do
    local values = plan.restored and copy_ciphertext.restore(plan.restored, row) or row
    for i, value in ipairs(values) do cells[i] = literal(value) end
    lists[n] = "(" .. table.concat(cells, ",") .. ")"
  end
  if not rows[1] then return end
  if staged then return staged:add(lists, inserter(self, staged)) end
  local stored = result.raw(inserter(self)(table.concat(lists, ",")))
  self.count = self.count + (stored.count or 0)
end

---@return moonshard.Error? failure if a row has caused one; the rows are then undone
local function try_insert(self, first, last, staged)
  local session = self.call.session
  local depth, table_count = block.savepoint(session), staged and #staged.tables
  local ok, failure = errors.try(insert, self, first, last, staged)
  if staged and not ok then staged.tables:keep_first(table_count) end
  if not ok and not (IS_ABOUT_A_ROW[failure.sqlstate:sub(1, 2)] and pcall(block.rollback_to, session, depth, true)) then
    error(failure, 0)
  end
  block.release(session, depth)
  return not ok and failure or nil
end

-- An INSERT does not say which of its rows has failed, so the batch is halved until one row is left. The halves that
-- succeed stay, since the row may be a duplicate of one of them. The failure then rolls them back with all the rest.
local function locate(self, failure, staged)
  local first, last = 1, #self.rows
  while first <= last do
    local middle = math.floor((first + last) / 2)
    local found = try_insert(self, first, middle, staged)
    if found and self.is_indivisible and found.sqlstate ~= failure.sqlstate then found = nil end
    if found and first == middle then
      found.line = self.lines[first]
      return found
    end
    if found then last = middle else first = middle + 1 end
  end
  return failure
end

---Stores the rows that are waiting, or stages them.
---@param staged? moonshard.Staging
function Inserts:flush(staged)
  if not self.rows[1] then return end
  local failure = try_insert(self, 1, #self.rows, staged)
  if failure then
    -- A foreign key or a statement trigger may object to any part of the rows.
    local is_of_one_row = not self.is_indivisible or failure.sqlstate:find "^2[23]" and failure.sqlstate ~= "23503"
    error(is_of_one_row and locate(self, failure, staged) or failure, 0)
  end
  self.rows, self.lines, self.bytes = {}, {}, 0
end

---@param staged moonshard.Staging
---@return integer count of all its rows that are stored
function Inserts:store(staged)
  local plan = self.copy.plan
  if not staged.tables[1] then return 0 end
  staged.any_row = staged.any_row or ("(%s)"):format(("NULL"):rep(#plan.columns, ","))
  return staged:store(inserter(self, staged)).count --[[@as integer]]
end

return copy_inserts
