-- Draws all the sequence values of an INSERT in one round trip to the default source. A sequence with CACHE n gives n
-- at a time, and the engine keeps the rest for later statements, as a backend of PostgreSQL does.
local ask = require "moonshard.exec.ask"
local currval = require "moonshard.exec.sequences.currval"
local default_marks = require "moonshard.exec.record.default_marks"
local definitions = require "moonshard.exec.sequences.definitions"
local keys = require "moonshard.route.keys"
local outside = require "moonshard.exec.sequences.outside"
local quote = require "moonshard.sql.quote"
local rows = require "moonshard.route.rows"

local draw = {}

local function by_turn(a, b)
  return a.turn < b.turn
end

-- The cells that need a value, in the order in which PostgreSQL would draw them.
local function wanted_cells(call, insert, draws)
  local cells, count, columns = {}, rows.count(call, insert), table.move(draws, 1, #draws, 1, {})
  if count > 1 then table.sort(columns, by_turn) end
  for i = 0, count - 1 do
    for _, column in ipairs(columns) do
      local takes_default = column.by_default
        and (not column.cell or column.ignores_cell or keys.is_default(call, insert.rows, i, column.cell))
      if takes_default or column.named[i] then
        cells[#cells + 1] = { column = column.name, row = i, sequence = not takes_default and column.named[i] }
      end
    end
  end
  return cells
end

local function store(call, cell, value)
  call.evaluated[cell.column] = call.evaluated[cell.column] or {}
  call.evaluated[cell.column][cell.row] = value
end

-- $1 has a number for each value, which says what to evaluate. A row has the value, and then the oid and the currval
-- of its sequence.
local function query_of(list)
  local numbers, number_of, values, oids, currents = {}, {}, {}, {}, {}
  for i, default in ipairs(list) do
    if not number_of[default] then
      local n = #values + 1
      local when, sequence = ("WHEN %d THEN "):format(n), quote.string(default.sequence) .. "::pg_catalog.regclass"
      number_of[default], values[n] = n, when .. "(" .. default.sql .. ")::pg_catalog.text"
      oids[n] = when .. (default.is_certain and sequence or "NULL") .. "::pg_catalog.oid"
      currents[n] = when .. (default.is_certain and "pg_catalog.currval(" .. sequence .. ")" or "NULL::pg_catalog.int8")
    end
    numbers[i] = number_of[default]
  end
  local sql = "SELECT CASE n %s END, CASE n %s END, CASE n %s END FROM pg_catalog.unnest($1::pg_catalog.int4[]) AS n"
  return sql:format(table.concat(values, " "), table.concat(oids, " "), table.concat(currents, " ")),
    { "{" .. table.concat(numbers, ",") .. "}" }
end

-- Gives cells the values that were drawn ahead. Returns the defaults that must still be evaluated, padded to a multiple
-- of each one's CACHE, and how many of them the cells need.
local function take_cached(cells, defaults, cache)
  local list, named, counts = {}, {}, {}
  for _, cell in ipairs(cells) do
    if cell.sequence then named[cell.sequence] = named[cell.sequence] or definitions.of_name(cell.sequence) end
    local default = named[cell.sequence] or defaults[cell.column]
    cell.drawn = cache and cache[default] and table.remove(cache[default])
    if not cell.drawn then
      list[#list + 1], counts[default] = default, (counts[default] or 0) + 1
      cell.position = #list
    end
  end
  local needed = #list
  for default, count in pairs(cache and counts or {}) do
    for _ = 1, -count % default.cache do list[#list + 1] = default end
  end
  return list, needed
end

local function draw_cells(call, insert, draws, cells)
  local session = call.session
  local dispatcher, generation = session.dispatcher, session.generation
  default_marks.check(session, default_marks.SEQUENCES)
  local source, defaults = generation.rules.default_source, definitions.of(session, insert.target.table, draws)
  local is_outside = outside.is_possible(dispatcher, source)
  -- A rollback can undo a RESTART, so only values that were drawn outside any transaction are kept.
  local cache = generation.cached_values
  local list, needed = take_cached(cells, defaults, is_outside and cache)
  if not list[1] then return end
  local sql, params = query_of(list)
  local drawn = outside.run(dispatcher, is_outside, function(used)
    return ask.rows(used, source, sql, params)
  end)
  for _, cell in ipairs(cells) do cell.drawn = cell.drawn or drawn[cell.position] end
  for i = #list, needed + 1, -1 do
    cache[list[i]] = cache[list[i]] or {}
    table.insert(cache[list[i]], drawn[i])
  end
end

---Fills `call.evaluated`.
---@param call moonshard.Execution
---@param insert moonshard.Insert
---@param draws moonshard.Draws
function draw.run(call, insert, draws)
  local cells = wanted_cells(call, insert, draws)
  local ok, failure = pcall(draw_cells, call, insert, draws, cells)
  if not ok then
    -- Another client may have renamed the sequence.
    definitions.forget(draws.relation)
    error(failure, 0)
  end
  for _, cell in ipairs(cells) do
    store(call, cell, cell.drawn[1])
    currval.note(call, cell.drawn[2], cell.drawn[3], true)
  end
end

---For a plan that is only shown: numbers the rows from 1, and leaves the sequence alone.
---@param call moonshard.Execution
---@param insert moonshard.Insert
---@param draws moonshard.Draws
function draw.examples(call, insert, draws)
  call.evaluated = call.evaluated or {}
  for _, cell in ipairs(wanted_cells(call, insert, draws)) do store(call, cell, tostring(cell.row + 1)) end
end

---Drops the values that were drawn ahead, after a statement that may have set a sequence.
---@param generation moonshard.Generation
function draw.discard(generation)
  generation.cached_values = setmetatable({}, { __mode = "k" })
end

return draw
