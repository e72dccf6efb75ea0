-- Reads hints, from `session:hint` and from a statement's comments.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"
local integer = require "moonshard.key.integer"
local shape = require "moonshard.ffi.shape"
local INEXACT = require("moonshard.util.value").INEXACT

local hints = {}

---@alias moonshard.HintValues { key: moonshard.Key, type: string }[]

---Never changed once a call has it.
---@class moonshard.Hint
---@field primary? boolean a replica must not answer
---@field source? string the only data source to use
---@field database? moonshard.HintValues
---@field table? moonshard.HintValues
---@field tables table<string, { database: moonshard.HintValues?, table: moonshard.HintValues? }> by lower-case name
---@field outer? moonshard.Hint the session's, which wins over this one of a comment

local MARKERS = { "SHARDINGSPHERE_HINT:", "ShardingSphere hint:" }

-- By key in lower case without underscores, which covers ShardingSphere's aliases.
local FIELD_OF = {
  datasourcename = "source", writerouteonly = "primary",
  shardingdatabasevalue = "database", shardingtablevalue = "table",
}
local HARMLESS_IF_FALSE = { skipsqlrewrite = true, skipmetadatavalidate = true, shadow = true }
local BOOLEANS = { ["true"] = true, ["false"] = false }

local function has_table(rules, name)
  for _, logical in ipairs(rules.tables) do
    if logical.name:lower() == name then return true end
  end
  return false
end

local function given_value(given)
  if type(given) == "string" then return { key = given, type = "text" } end
  if type(given) == "number" and math.abs(given) >= 2 ^ 53 then error(INEXACT, 0) end
  local is_integer = ffi.istype("int64_t", given) or type(given) == "number" and given % 1 == 0
  if not is_integer then error("a hint value must be an integer, a string or a list of those", 0) end
  local key = integer.narrow(0LL + given)
  return { key = key, type = canonical.guess(key) }
end

local function given_values(given)
  if type(given) ~= "table" or given[1] == nil then return { given_value(given) } end
  local values = {}
  for i, each in ipairs(given) do values[i] = given_value(each) end
  return values
end

local function check_type(name, given, wanted)
  if type(given) ~= wanted then error(("%s must be a %s"):format(name, wanted), 0) end
  return given
end

local function given_levels(given, others)
  local levels = {}
  for name, value in pairs(check_type("a hint", given, "table")) do
    if name == "database" or name == "table" then
      levels[name] = given_values(value)
    elseif not others[name] then
      error(("there is no hint %q"):format(tostring(name)), 0)
    end
  end
  return levels
end

---Raises a plain message on misuse.
---@param given table what `session:hint` got
---@param rules moonshard.Rules
---@return moonshard.Hint
function hints.of(given, rules)
  local hint = given_levels(given, { primary = true, source = true, tables = true })
  hint.primary, hint.tables = given.primary and check_type("primary", given.primary, "boolean"), {}
  hint.source = given.source
  if hint.source ~= nil and not rules.source_named[hint.source] then
    error(("there is no data source %q"):format(tostring(hint.source)), 0)
  end
  for name, levels in pairs(check_type("tables", given.tables or {}, "table")) do
    local folded = tostring(name):lower()
    if not has_table(rules, folded) then error(("no rule names a table %q"):format(folded), 0) end
    hint.tables[folded] = given_levels(levels, {})
  end
  return hint
end

local function written_values(text)
  local number = text:find "^[-+]?%d+$" and canonical.reader("numeric").text(text)
  return { { key = number or text, type = number and "numeric" or "text" } }
end

local function add_pair(hint, pair, rules)
  -- In steps, since one pattern would backtrack over each run of spaces.
  local key, start = pair:match "^%s*([^=%s]+)%s*=%s*()"
  local text = key and not pair:find("=", start, true) and pair:match("^.*%S", start)
  if not text then return errors.refuse('a hint is written KEY=value, not "%s"', pair:match "^%s*(.*%S)") end
  local table_name, name = key:lower():match "^(.+)%.([^.]*)$"
  name = (name or key:lower()):gsub("_", "")
  local field, flag = FIELD_OF[name], BOOLEANS[text:lower()]
  if HARMLESS_IF_FALSE[name] and flag == false then return end
  local is_value = field == "database" or field == "table"
  if not field or (table_name and not is_value) then errors.refuse("the hint %s is not supported", key) end
  local into = hint
  if table_name then
    if not has_table(rules, table_name) then errors.refuse("the hint %s names a table that has no rule", key) end
    into = hint.tables[table_name] or {}
    hint.tables[table_name] = into
  end
  if into[field] ~= nil then errors.refuse("the hint %s is given twice", key) end
  if field == "primary" then
    if flag == nil then errors.refuse("the hint %s is true or false", key) end
    into.primary = flag
  else
    into[field] = is_value and written_values(text) or text
  end
end

-- What follows the marker, if the comment starts with one.
local function pairs_in(comment)
  local body = comment:sub(comment:match "^..%s*()", comment:sub(1, 1) == "/" and -3 or -1)
  for _, marker in ipairs(MARKERS) do
    if body:sub(1, #marker) == marker then return body:sub(#marker + 1) end
  end
end

---@param text string
---@return boolean possible false if no comment in it is a hint
function hints.may_be_in(text)
  return text:find(MARKERS[1], 1, true) ~= nil or text:find(MARKERS[2], 1, true) ~= nil
end

---Adds the hints in the call's comments. The session's win: code sets those, perhaps to confine a tenant.
---@param call moonshard.Execution
---@param rules moonshard.Rules
function hints.read_comments(call, rules)
  if not hints.may_be_in(call.request.text) then return end
  shape.ensure(call.request.text)
  local hint = { tables = {}, outer = call.hint }
  for number = 1, shape.state.slot_count do
    local list = shape.state.slots[number].kind == shape.COMMENT and pairs_in(shape.slot_text(number))
    for pair in (list or ""):gmatch "[^,]+" do
      if pair:find "%S" then add_pair(hint, pair, rules) end
    end
  end
  if hint.outer then
    hint.source = hint.outer.source or hint.source
    if hint.outer.primary ~= nil then hint.primary = hint.outer.primary end
  end
  call.hint = hint
end

---The targets that a call's hints choose for one of a table's strategies.
---@param call moonshard.Execution
---@param logical moonshard.Table
---@param level "database"|"table"
---@return table<string, true>? targets nil without a hint strategy there, or without a value for it
function hints.targets(call, logical, level)
  local strategy, hint, values = logical[level], call.hint, nil
  if not strategy or strategy.kind ~= "hint" then return nil end
  while hint do
    local own = hint.tables[logical.name:lower()]
    values, hint = own and own[level] or hint[level] or values, hint.outer
  end
  if not values then return nil end
  local targets = {}
  for _, value in ipairs(values) do
    local target = strategy.exact(value.key, value.type)
    if not target then
      local text = type(value.key) == "string" and value.key or integer.text(value.key --[[@as integer]])
      errors.refuse("the %s hint %s names no node of %s", level, text, logical.name)
    end
    targets[target] = true
  end
  return targets
end

return hints
