-- Builds SQL from the text scanned last. Nothing may yield between `begin` and `finish`. Internal.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"
local new_table = require "table.new"
local shape = require "moonshard.ffi.shape"
local text_errors = require "moonshard.ffi.text_errors"

local ffi_string = ffi.string
local add_item = core.ms_splice_item
local OK = core.MS_TEXT_OK
local scanned = shape.state

---@type any the core's ms_splice
local builder = ffi.new "ms_splice"

local splice = {}

---@return string
local function built()
  if builder.status ~= OK then text_errors.raise(builder.status) end
  return (ffi_string(builder.sql, builder.length))
end

---@param renumber? boolean give each $n the next free number on its first use
function splice.begin(renumber)
  core.ms_splice_begin(builder, scanned, renumber and true or false)
end

---@param from integer
---@param to integer
function splice.copy(from, to)
  core.ms_splice_copy(builder, from, to)
end

---@param text string whole tokens; a $n in it is not renumbered
function splice.text(text)
  core.ms_splice_text(builder, text, #text)
end

---@param number integer
function splice.param(number)
  core.ms_splice_param(builder, number)
end

---@param slot integer the number of a LIST slot
---@param chosen integer[] 0-based items
function splice.items(slot, chosen)
  if chosen[1] then add_item(builder, slot, chosen[1], false) end
  for i = 2, #chosen do add_item(builder, slot, chosen[i], true) end
end

---@return string sql
---@return integer[]? order when renumbering, each new parameter's old number
function splice.finish()
  local sql = built()
  if not builder.renumber then return sql, nil end
  local order = new_table(builder.param_count, 0)
  for i = 1, builder.param_count do
    order[i] = builder.order[i - 1]
  end
  return sql, order
end

---The whole text with one span replaced. It ends any build in progress.
---@param from integer
---@param to integer
---@param text string
---@return string sql
function splice.replace(from, to, text)
  core.ms_splice_replace(builder, scanned, from, to, text, #text)
  return (built())
end

return splice
