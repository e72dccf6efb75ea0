-- Keeps a table's sequences through the switch, when the table that owns them is replaced. See docs/sequences.md.
local adopt = require "moonshard.exec.sequences.adopt"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local sequences = {}

local OWNED = "SELECT pg_catalog.pg_get_serial_sequence($1, $2)"

local function is_replaced(move)
  return move.old_holder ~= move.new_holder or move.new_holder.is_staged
end

-- A serial column's sequence stays as it is, with its grants and whatever else uses it. An identity's cannot be taken
-- from its table.
local function is_handed_over(move, column)
  return not column.identity and move.old_holder.source == move.new_holder.source
end

---@param move moonshard.ReshardMove
---@return string[] statements for the old holder's source, before that table is moved
function sequences.release(move)
  local list = {}
  for _, column in ipairs(is_replaced(move) and move.holder_definition.columns or {}) do
    if column.sequence and is_handed_over(move, column) then
      list[#list + 1] = ("ALTER SEQUENCE %s OWNED BY NONE"):format(column.sequence.sql)
    end
  end
  return list
end

local function attach(run, move, column, name)
  local new = move.new_holder
  run(new, ("ALTER SEQUENCE %s OWNED BY %s.%s"):format(name, new.sql, quote.name(column.name)))
  run(new, ("ALTER TABLE %s ALTER %s SET DEFAULT pg_catalog.nextval(%s)"):format(new.sql, quote.name(column.name),
    quote.string(name)))
end

local function continue(run, move, column, retired_schema)
  local old, new, sequence = move.old_holder, move.new_holder, column.sequence
  local name = run(new, OWNED, new.sql, column.name)
  if not name then
    name = quote.qualified(new.schema, sequence.name)
    run(new, ("CREATE SEQUENCE %s AS %s %s"):format(name, sequence.type, sequence.options))
    run(new, ("ALTER SEQUENCE %s OWNER TO %s"):format(name, move.definition.owner))
    attach(run, move, column, name)
  end
  local old_name = plan.is_retired(old) and quote.qualified(retired_schema, sequence.name) or sequence.sql
  run(new, "SELECT pg_catalog.setval($1, $2, $3)", name, run(old, "SELECT last_value FROM " .. old_name),
    run(old, "SELECT is_called FROM " .. old_name))
  if sequence.comment then run(new, ("COMMENT ON SEQUENCE %s IS %s"):format(name, quote.string(sequence.comment))) end
  for _, grant in ipairs(sequence.grants) do
    local privilege, role = grant:match "^(%u+) (.*)$"
    run(new, ("GRANT %s ON SEQUENCE %s %s"):format(privilege, name, role))
  end
end

---Call in the switch's transaction, once the tables have changed places.
---@param dispatcher moonshard.Dispatcher
---@param move moonshard.ReshardMove
---@param retired_schema string where the old holder is now, if it has been retired
function sequences.carry(dispatcher, move, retired_schema)
  local function run(place, sql, ...)
    local answer = dispatcher:run({ { source = place.source, sql = sql, params = { ... } } }, true)[1]
    local value = sql:find "^SELECT" and result.first_column(answer)[1]
    return type(value) == "string" and value or nil
  end
  local new = move.new_holder
  for _, column in ipairs(move.holder_definition.columns) do
    local sequence = column.sequence
    if sequence and is_replaced(move) and is_handed_over(move, column) then
      run(new, ("ALTER SEQUENCE %s OWNED BY %s.%s"):format(sequence.sql, new.sql, quote.name(column.name)))
    elseif sequence and is_replaced(move) then
      continue(run, move, column, retired_schema)
    end
    if sequence and new.node and move.new.nodes[2] then
      adopt.mark(dispatcher, new.source, assert(run(new, OWNED, new.sql, column.name)))
    end
  end
end

return sequences
