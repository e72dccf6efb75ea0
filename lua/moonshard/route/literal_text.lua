-- Reads a call's literals and parameters as the text that a text column would store.
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local null = require "moonshard.util.null"
local shape = require "moonshard.ffi.shape"
local text_errors = require "moonshard.ffi.text_errors"
local text_of = require("moonshard.util.value").text

local literal_text = {}

local WORDS = { [shape.TRUE] = "true", [shape.FALSE] = "false", [shape.NULL] = null }
local TYPED = { [shape.INTEGER] = true, [shape.DECIMAL] = true, [shape.TRUE] = true, [shape.FALSE] = true }

-- A value that a plugin replaces never meets the server's own check.
local function parameter_text(parameter)
  local text = text_of(parameter)
  if text then text_errors.check_encoding(text) end
  return text or null
end

local function has_escaped_v(text, cell)
  return text:sub(cell.start + 1, cell.stop):gsub("\\[^v]", ""):find("\\v", 1, true) ~= nil
end

local function cell_text(call, index, negated)
  local kind, content = shape.cell(index)
  if kind == shape.DEFAULT then return nil end
  if kind == shape.PARAM then return parameter_text(call.request.params[content]) end
  if kind == shape.INTEGER then return text_of(negated and content ~= 0 and -content or content) end
  if kind == shape.DECIMAL then
    local is_canonical = content:find("^-?[1-9]%d*%.?%d+$") or content:find("^-?0%.%d*[1-9]%d*$")
    if not is_canonical then errors.refuse("write this number as a string, so that its digits are certain") end
    return (negated and "-" or "") .. content
  end
  if kind == shape.STRING and not content and has_escaped_v(call.request.text, shape.state.cells[index]) then
    errors.refuse("E'\\v' is a vertical tab since PostgreSQL 17 and the letter v before: write \\013 or v")
  end
  return content or WORDS[kind] or errors.raise("bad_encoding", "a string has an invalid escape sequence")
end

---@param call moonshard.Execution
---@param value moonshard.Value
---@return string|lightuserdata|nil text nil for DEFAULT
function literal_text.value(call, value)
  if not value.slot then return value.word == "null" and null or value.word ~= "default" and value.word or nil end
  shape.ensure(call.request.text)
  return cell_text(call, shape.state.slots[value.slot].first_cell, value.negated)
end

---@param call moonshard.Execution
---@param list moonshard.List whose cells in this column are constants
---@param i integer the item, from 0
---@param j integer its cell, from 1
---@return string|lightuserdata|nil text nil for DEFAULT
---@return boolean? is_typed it is a number or a truth value in a collapsed list, where planning cannot see it
function literal_text.cell(call, list, i, j)
  if not list.slot then return literal_text.value(call, list.items[i + 1].values[j] --[[@as moonshard.Value]]) end
  local index = keys.cell_index(call, list, i, j)
  return cell_text(call, index), TYPED[shape.state.cells[index].kind]
end

return literal_text
