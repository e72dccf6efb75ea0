-- Writes a template out for one call and one place.
local keys = require "moonshard.route.keys"
local null = require "moonshard.util.null"
local plugin_errors = require "moonshard.util.plugin_errors"
local quote = require "moonshard.sql.quote"
local shape = require "moonshard.ffi.shape"
local splice = require "moonshard.ffi.splice"
local text_of = require("moonshard.util.value").text

local render = {}

---One statement for one data source.
---@class moonshard.Unit: moonshard.SourceSql
---@field params any[] the values of `$1`..., with `moonshard.null` for NULL
---@field order? integer[] internal: the number that each parameter had in the statement

local state = shape.state
-- Longer lists get their new cells as literals, to stay clear of the protocol's 65,535 parameters.
local MAX_BOUND_ITEMS = 1000
local AS_TYPED = {}
local IS_PLAIN = { string = true, number = true, boolean = true, ["nil"] = true }

---@param node moonshard.DataNode
---@return string sql the physical table's name
function render.table_name(node)
  node.quoted = node.quoted or quote.name(node.table)
  return node.quoted
end

local function title_of(hole)
  return ('a %s of "%s"'):format(hole.as == "check" and "check" or "hole", hole.author)
end

local function ask(hole, fill, call, argument)
  local ok, answer = pcall(fill, call, argument)
  if not ok then plugin_errors.raised(title_of(hole), fill, answer) end
  return answer
end

local function fill_value(hole, call, place)
  if not hole.fill then return call.state[hole] or hole.placeholder end
  local value, form = ask(hole, hole.fill, call, place), hole.as
  if form == "check" then return nil end
  if form == "sql" or (type(value) == "nil" and hole.otherwise) then return value end
  if form == "name" then
    if type(value) ~= "string" then plugin_errors.returned(title_of(hole), hole.fill, value, "a name") end
  elseif not IS_PLAIN[type(value)] and not pcall(text_of, value) then
    plugin_errors.returned(title_of(hole), hole.fill, value, "a value that PostgreSQL can take")
  end
  return value
end

local function fill_list(step, call, place)
  local edit = step.hole
  local chosen = edit.keep and ask(edit, edit.keep, call, place)
  if not step.by_cell then return chosen and { chosen = chosen } end
  local filled, arity = { chosen = chosen or {} }, math.max(edit.list.arity, 1)
  for i = 1, chosen and 0 or keys.count(call, edit.list) do
    filled.chosen[i] = i - 1
  end
  for n, i in ipairs(filled.chosen) do
    local cells = AS_TYPED
    for j = 1, arity + #edit.extra do
      local fill, value = edit.cells[j] or edit.extra[j - arity], nil
      if fill then value = ask(edit, fill, call, i) end
      if type(value) ~= "nil" then
        if cells == AS_TYPED then cells = {} end
        cells[j], filled.has_cells = value, true
      end
    end
    filled[n] = cells
  end
  return (chosen or filled.has_cells or edit.extra[1]) and filled or nil
end

-- For a statement that has no values yet. A list keeps its items, and gets NULL for the cells that a plugin adds.
local function fill_for_description(step, call, place)
  local hole = step.hole
  if hole.as ~= "list" then
    if hole.as == "check" or hole.otherwise and hole.as ~= "sql" and hole.as ~= "name" then return nil end
    return fill_value(hole, call, place)
  end
  if not hole.extra[1] then return nil end
  local filled = { chosen = {} }
  for i = 1, keys.count(call, hole.list) do filled.chosen[i], filled[i] = i - 1, AS_TYPED end
  return filled
end

-- Plugins run before the splicer starts, since they may plan other statements or yield.
local function fill_holes(template, call, place)
  local filled
  for _, step in ipairs(template.open) do
    local hole = step.hole
    local value
    if call.is_described then
      value = fill_for_description(step, call, place)
    elseif hole.as == "list" then
      value = fill_list(step, call, place)
    else
      value = fill_value(hole, call, place)
    end
    if type(value) ~= "nil" or not hole.otherwise then
      filled = filled or {}
      filled[hole] = value
    end
  end
  return filled
end

local function write_literal(value)
  local text = text_of(value)
  local is_digits = text and type(value) ~= "string" and text:find("^%d+$")
  splice.text(is_digits and text or text and quote.string(text) or "NULL")
end

-- Gives a value the next number after the statement's own parameters. Values of one identity share their number.
local function bind(call, filled, value, identity)
  local bound = filled.bound or { n = #call.request.params, numbers = {} }
  if identity and bound.numbers[identity] then return bound.numbers[identity] end
  filled.bound, bound.n = bound, bound.n + 1
  bound[bound.n] = type(value) == "nil" and null or value
  if identity then bound.numbers[identity] = bound.n end
  return bound.n
end

local write_steps

local function write_cell(step, call, place, filled, i, j)
  local list = step.hole.list
  if not list.slot then return write_steps(step.items[i + 1][j], call, place, filled) end
  local cell = state.cells[keys.cell_index(call, list, i, j)]
  splice.copy(cell.start, cell.stop)
end

local function write_cells(step, call, place, filled, n)
  local edit, list = step.hole, step.hole.list
  local i, cells = filled[edit].chosen[n], filled[edit][n]
  -- Staged rows are cut out of their statement, and so leave its parameters behind.
  local binds = #call.request.params > 0 and #filled[edit].chosen <= MAX_BOUND_ITEMS and not call.request.staging
  for j = 1, math.max(list.arity, 1) + #edit.extra do
    if j > 1 then splice.text(", ") end
    if type(cells[j]) ~= "nil" or j > math.max(list.arity, 1) then
      if binds then
        splice.param(bind(call, filled, cells[j]))
      else
        write_literal(cells[j])
      end
    else
      write_cell(step, call, place, filled, i, j)
    end
  end
end

local function write_list(step, call, place, filled)
  local list, chosen, only = step.hole.list, filled[step.hole].chosen, step.hole.only
  local is_edited = only or step.hole.extra[1] or filled[step.hole].has_cells
  if list.slot and not is_edited then return splice.items(list.slot, chosen) end
  for n, i in ipairs(chosen) do
    if n > 1 then splice.text(", ") end
    if only then
      splice.text(only.before)
      write_cell(step, call, place, filled, i, only.cell)
      splice.text(only.after)
    elseif step.by_cell then
      if list.arity > 0 then splice.text("(") end
      write_cells(step, call, place, filled, n)
      if list.arity > 0 then splice.text(")") end
    else
      write_steps(step.items[i + 1][1], call, place, filled)
    end
  end
end

local function identity_of(hole, value)
  if not hole.use then return hole end
  local text = text_of(value)
  return text and hole.use .. "=" .. text or hole.use
end

local function write_hole(step, call, place, filled)
  local hole, form = step.hole, step.as
  local value = filled and filled[hole]
  if type(value) == "nil" and step.otherwise then return write_steps(step.otherwise, call, place, filled) end
  if form == "list" then return write_list(step, call, place, filled) end
  if hole.before then splice.text(hole.before) end
  if form == "parameter" then
    splice.param(bind(call, filled, value, identity_of(hole, value)))
  elseif form == "literal" then
    write_literal(value)
  elseif form == "name" then
    splice.text(quote.name(value))
  else
    -- The engine's own holes give pieces: SQL text, and values to bind.
    for _, piece in ipairs(value) do
      if type(piece) == "string" then
        splice.text(piece)
      else
        splice.param(bind(call, filled, piece.value, piece))
        filled.has_rows = true
      end
    end
  end
  if hole.after then splice.text(hole.after) end
end

function write_steps(steps, call, place, filled)
  local slots = state.slots
  for i = 1, #steps do
    local step = steps[i]
    local form = step.as
    if form == "copy" then
      splice.copy(slots[step.from_slot].stop + step.from, slots[step.to_slot].stop + step.to)
    elseif form == "table" then
      splice.text(render.table_name(place[step.index]))
    elseif form == "text" then
      splice.text(step.text)
    else
      write_hole(step, call, place, filled)
    end
  end
end

local function regroup(unit, order, call, bound)
  local given, params = call.request.params, {}
  for new, old in ipairs(order) do
    if old > #given then
      params[new] = bound[old]
    else
      params[new] = given[old]
    end
    if call.types and call.types[old] then
      unit.types = unit.types or {}
      unit.types[new] = call.types[old]
    end
  end
  unit.params = params
  if call.keeps_order then unit.order = order end
end

---@param template moonshard.Template
---@param call moonshard.Execution
---@param place moonshard.Place
---@return moonshard.Unit
function render.unit(template, call, place)
  local filled = template.open[1] and fill_holes(template, call, place)
  shape.ensure(call.request.text)
  splice.begin(filled or (template.renumbers and #call.request.params > 0) or call.types or call.is_described)
  write_steps(template, call, place, filled)
  local sql, order = splice.finish()
  local unit = { source = place.source, sql = sql, params = call.request.params, nodes = call.is_live and place }
  if filled and filled.has_rows then unit.has_rows = true end
  if order then regroup(unit, order, call, filled and filled.bound) end
  return unit
end

---@param template moonshard.Template
---@param call moonshard.Execution
---@param list moonshard.Place[]
---@return moonshard.Unit[]
function render.units(template, call, list)
  local units = {}
  for i, place in ipairs(list) do
    units[i] = render.unit(template, call, place)
  end
  return units
end

return render
