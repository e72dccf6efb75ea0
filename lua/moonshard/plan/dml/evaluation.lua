-- Plans the cells of an INSERT that one server evaluates first: keys that the engine cannot read, and values that
-- all nodes must share. What the server says takes each cell's place:
--   INSERT INTO customer (id) VALUES (1 + 2)  ->  VALUES (CAST(1 + 2 AS integer)), then INSERT ... VALUES ('3')
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local template = require "moonshard.rewrite.template"

local evaluation = {}

---@class moonshard.Evaluation
---@field name string the column
---@field cell? integer nil when the statement leaves the column out
---@field key? moonshard.KeyColumn
---@field always table<integer, true> the rows whose cell has a call that must be made once
---@field template? moonshard.Template evaluates the cell of each of `place.rows`
---@field default? string SQL for one value of the column's default, if that must be evaluated once
---@field reads_clock boolean that default does

---@class moonshard.Evaluate: moonshard.Operator
---@field insert moonshard.Insert
---@field tables moonshard.Conditions[]
---@field evaluations moonshard.Evaluation[]
---@field draws? moonshard.Draws
---@field as_typed moonshard.Template the INSERT with no cell replaced, which is only described

local TEMPORAL = { date = true, timestamp = true, timestamptz = true }

-- JSON has ISO form whatever DateStyle says.
local function wrapping(definition)
  local before, after = "CAST(", " AS " .. defaults.cast_type(definition) .. ")"
  if TEMPORAL[definition.type] then return "pg_catalog.to_json(" .. before, after .. ") #>> '{}'" end
  return before, after
end

local function chosen_rows(_, place)
  return place.rows
end

---A VALUES list that evaluates one cell of each of `place.rows`, between `before` and `after`.
---@param context moonshard.Context
---@param rows moonshard.List the INSERT's
---@param cell integer
---@param before string
---@param after string
---@return moonshard.Template
function evaluation.of_cell(context, rows, cell, before, after)
  local edit = { as = "list", list = rows, cells = {}, extra = {}, keep = chosen_rows }
  edit.only = { cell = cell, before = "(" .. before, after = after .. ")" }
  return template.compose(context, { "VALUES ", edit })
end

local function rows_with_calls(statement, logical, query, cell)
  local rows = {}
  for i, row in ipairs(query.source.node.valuesLists) do
    rows[i - 1] = defaults.unsharable_call(statement, logical, row.items[cell]) and true or nil
    statement.fetched[row.items[cell]] = statement.fetched[row.items[cell]] or rows[i - 1]
  end
  return rows
end

local function describe(context, insert, definition, is_drawn)
  local logical, name = insert.target.table, definition.name
  local found = { name = name, cell = insert.cell_of[name], key = insert.target.keys[name], always = {} }
  local before, after = wrapping(definition)
  found.reads_clock = defaults.reads_clock(definition)
  if defaults.runs_first(insert, definition) then found.default = before .. definition.default .. after end
  -- A cell for part of a column has another type, which the catalog does not tell.
  local query = context.statement.query --[[@as moonshard.Query]]
  if found.cell and query.node.cols and query.node.cols[found.cell].indirection then return nil end
  if found.cell then found.always = rows_with_calls(context.statement, logical, query, found.cell) end
  if found.cell and (found.key or next(found.always)) then
    if query.source.reads_outer_cte then
      errors.refuse("a VALUES list that reads a WITH query cannot also say DEFAULT: leave that column out")
    end
    found.template = evaluation.of_cell(context, insert.rows, found.cell, before, after)
  end
  return (found.template or found.default or is_drawn) and found or nil
end

local function evaluated_or(name, otherwise)
  return function(call, row)
    local value = call.evaluated and call.evaluated[name] and call.evaluated[name][row]
    if value == nil and otherwise then return otherwise(call, row) end
    return value
  end
end

---@param context moonshard.Context
---@param insert moonshard.Insert
---@param draws? moonshard.Draws their values take the place of cells in the same way
---@return moonshard.Evaluation[]
function evaluation.plan(context, insert, draws)
  local is_drawn = {}
  for _, draw in ipairs(draws or {}) do is_drawn[draw.name] = true end
  local relation, list, added = context.statement.query.target.relation, {}, {}
  for _, definition in ipairs(relation and relation.columns or {}) do
    list[#list + 1] = describe(context, insert, definition, is_drawn[definition.name])
  end
  -- Only now, so that the evaluations above quote the cells as typed.
  for _, found in ipairs(list) do
    local cells = context:edit(insert.rows).cells
    if found.cell then
      cells[found.cell] = evaluated_or(found.name, cells[found.cell])
    else
      added[#added + 1] = { name = found.name, value = evaluated_or(found.name) }
    end
  end
  if added[1] then context:use("added_columns", added) end
  return list
end

return evaluation
