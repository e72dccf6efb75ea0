-- Changes to an IN, ARRAY or VALUES list. Statements of one shape may have lists of any length, so the changes are
-- functions of the call, and route/render.lua applies them:
--   id IN (1, 2, 3)            ->  id IN (1, 3)                  keep_items
--   VALUES (DEFAULT, 'a')      ->  VALUES (1001, 'a')            replace_cells
--   VALUES ('a'), ('b')        ->  VALUES ('a', 1), ('b', 2)     add_cells
local plugin_errors = require "moonshard.util.plugin_errors"
local text_of = require("moonshard.util.value").text

local list_edits = {}

---@alias moonshard.KeepItems fun(call: moonshard.Execution, place: moonshard.Place): integer[]?
---@alias moonshard.CellValue fun(call: moonshard.Execution, item: integer): any

---All the changes to one list. Items count from 0.
---@class moonshard.ListEdit: moonshard.Hole
---@field list moonshard.List
---@field keep? moonshard.KeepItems the items to write; nil for all
---@field cells table<integer, moonshard.CellValue> by column; nil leaves a cell as typed
---@field only? { cell: integer, before: string, after: string } write this cell of each row, and no other
---@field extra moonshard.CellValue[] cells added to each row

local IS_PLAIN = { string = true, number = true, boolean = true, ["nil"] = true }

-- Faults are raised at the plugin's line.
local function edit_of(context, list, fn)
  if type(list) ~= "table" or not list.arity or list.array then error("expected an IN, ARRAY or VALUES list", 3) end
  if type(fn) ~= "function" then error(("expected a function, not %s"):format(type(fn)), 3) end
  return context:edit(list), ('a list edit of "%s"'):format(context.author)
end

local function ask(title, fn, call, argument)
  local ok, answer = pcall(fn, call, argument)
  if not ok then plugin_errors.raised(title, fn, answer) end
  return answer
end

local function are_items(chosen, count)
  if type(chosen) ~= "table" or chosen[1] == nil then return false end
  for n = 1, #chosen do
    local i = chosen[n]
    if type(i) ~= "number" or i < 0 or i >= count or i % 1 ~= 0 then return false end
  end
  return true
end

local function in_both(first, second)
  local is_in_second, both = {}, {}
  for _, i in ipairs(second) do is_in_second[i] = true end
  for _, i in ipairs(first) do both[#both + 1] = is_in_second[i] and i or nil end
  return both
end

---Writes only some items of a list. If several plugins choose, an item stays if all of them keep it.
---@param context moonshard.Context
---@param list moonshard.List
---@param keep moonshard.KeepItems
function list_edits.keep_items(context, list, keep)
  local edit, title = edit_of(context, list, keep)
  local earlier, count = edit.keep, context.reader.count
  function edit.keep(call, place)
    local before, chosen = earlier and earlier(call, place), ask(title, keep, call, place)
    if chosen == nil then return before end
    if before and type(chosen) == "table" then chosen = in_both(before, chosen) end
    if not are_items(chosen, count(call, list)) then
      plugin_errors.returned(title, keep, chosen, "the numbers of one or more of the list's items")
    end
    return chosen
  end
end

local function checked(title, fn, earlier)
  return function(call, i)
    local value = ask(title, fn, call, i)
    if type(value) == "nil" and earlier then return earlier(call, i) end
    if not IS_PLAIN[type(value)] and not pcall(text_of, value) then
      plugin_errors.returned(title, fn, value, "a value that PostgreSQL can take")
    end
    return value
  end
end

---@param context moonshard.Context
---@param list moonshard.List
---@param column integer from 1
---@param value moonshard.CellValue
function list_edits.replace_cells(context, list, column, value)
  local edit, title = edit_of(context, list, value)
  if type(column) ~= "number" or column < 1 or column > math.max(list.arity, 1) then
    error(("the list has no column %s"):format(column), 2)
  end
  edit.cells[column] = checked(title, value, edit.cells[column])
end

---@param context moonshard.Context
---@param list moonshard.List
---@param value moonshard.CellValue
function list_edits.add_cells(context, list, value)
  local edit, title = edit_of(context, list, value)
  if list.arity == 0 then error("expected a list of rows", 2) end
  table.insert(edit.extra, checked(title, value))
end

return list_edits
