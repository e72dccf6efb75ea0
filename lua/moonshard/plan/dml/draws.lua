-- Finds the cells of an INSERT that take their values from a sequence. The nodes cannot be left to do that: a table
-- has one sequence, on the default source. So the values are drawn there first (exec/sequences/draw.lua):
--   INSERT INTO account (name) VALUES ('a'), ('b')  ->  INSERT INTO account_1 (name, id) VALUES ('a', '7'), ...
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local sequences = require "moonshard.plan.analysis.sequences"

local draws = {}

---A column that gets values from a sequence in some row.
---@class moonshard.Draw
---@field name string
---@field cell? integer nil when the statement leaves the column out
---@field by_default boolean its default draws, in the rows that give no value
---@field ignores_cell boolean OVERRIDING USER VALUE makes every row take the default
---@field turn integer its place in the order in which PostgreSQL evaluates a row of a VALUES list of several
---@field named table<integer, string> by row, from 0: the sequence of a cell that says nextval('name')

---@class moonshard.Draws
---@field [integer] moonshard.Draw in the order of the table's columns
---@field relation moonshard.Relation
---@field schema? string as the statement has it

---The columns whose default must be drawn for some row of a VALUES list, or for DEFAULT VALUES.
---@param statement moonshard.Statement
---@param query moonshard.Query
---@param insert moonshard.Insert
---@return table<string, true>
function draws.by_default(statement, query, insert)
  local logical, relation, names = insert.target.table, query.target.relation, {}
  local is_spread = logical.kind == "sharded" or logical.nodes[2]
  for _, definition in ipairs(is_spread and not insert.from_query and relation and relation.columns or {}) do
    local cell, is_key = insert.cell_of[definition.name], logical.key and logical.key.column == definition.name
    if defaults.is_serial(definition) and not is_key
      and (not cell or defaults.says_default(statement, insert.rows, cell)
      or definition.identity and query.node.override == "OVERRIDING_USER_VALUE") then
      names[definition.name] = true
    end
  end
  return names
end

local function named_in(statement, query, cell)
  local named = {}
  for i, row in ipairs(cell and query.source.node.valuesLists or {}) do
    named[i - 1] = sequences.drawn_by(statement, row.items[cell])
    -- The nodes will not see this call.
    if named[i - 1] then statement.fetched[row.items[cell]] = true end
  end
  return named
end

-- The nodes take our values for an identity column only under OVERRIDING SYSTEM VALUE. That clause covers the whole
-- statement, so the values that the user may not give are refused here.
local function override_identity(context, query, insert)
  local statement, keyword = context.statement, insert.rows.span.first - 1
  if query.node.override == "OVERRIDING_USER_VALUE" then
    context:replace({ first = keyword - 2, last = keyword - 2 }, "SYSTEM")
  elseif query.node.override == "OVERRIDING_NOT_SET" then
    for _, definition in ipairs(query.target.relation.columns) do
      local cell = definition.always and insert.cell_of[definition.name]
      if cell and defaults.is_given(statement, insert.rows, cell) then
        errors.raise("generated_always", 'cannot insert a non-DEFAULT value into column "%s"', definition.name)
      end
    end
    local key = insert.generated
    if key and not key.cell and key.definition and key.definition.identity then return end
    context:replace({ first = keyword, last = keyword }, "OVERRIDING SYSTEM VALUE VALUES")
  end
end

---@param context moonshard.Context
---@param insert moonshard.Insert
---@return moonshard.Draws? draws nil if no cell needs a sequence
function draws.plan(context, insert)
  local statement = context.statement
  local query = assert(statement.query)
  local relation = query.target.relation
  if not relation then return nil end
  local list, has_identity = { relation = relation, schema = query.target.node.schemaname }, false
  for position, definition in ipairs(relation.columns) do
    ---@type integer?
    local cell = insert.cell_of[definition.name]
    if cell and query.node.cols and query.node.cols[cell].indirection then cell = nil end
    local draw = { name = definition.name, cell = cell, named = named_in(statement, query, cell),
      by_default = insert.drawn[definition.name] or false,
      ignores_cell = definition.identity and query.node.override == "OVERRIDING_USER_VALUE" }
    -- The list's cells come first, and then the defaults that stand outside it.
    local is_in_list = not (draw.ignores_cell or definition.always and query.node.override ~= "OVERRIDING_SYSTEM_VALUE")
    draw.turn = is_in_list and cell or #relation.columns + position
    if draw.by_default or next(draw.named) then list[#list + 1] = draw end
    has_identity = has_identity or draw.by_default and definition.identity
  end
  if has_identity then override_identity(context, query, insert) end
  return list[1] and list or nil
end

return draws
