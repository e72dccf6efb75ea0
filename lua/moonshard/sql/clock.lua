-- Recognises the calls that read the clock once for a whole statement, such as now() and CURRENT_DATE.
local clock = {}

local FUNCTIONS = { now = true, transaction_timestamp = true, statement_timestamp = true }
local TYPES = {
  CURRENT_TIMESTAMP = "timestamptz",
  LOCALTIMESTAMP = "timestamp",
  CURRENT_TIME = "timetz",
  LOCALTIME = "time",
  CURRENT_DATE = "date",
}

---@param node moonshard.Node
---@return string|false|nil name in lower case, if the node is such a call
---@return string type_name of its value
function clock.call_of(node)
  if node.tag == "SQLValueFunction" then
    local name = node.op:match("^SVFOP_(.-)_?N?$")
    return TYPES[name] and name:lower(), TYPES[name]
  end
  local parts = node.tag == "FuncCall" and not node.args and not node.over and node.funcname
  local name = parts and (#parts == 1 or parts[1].sval == "pg_catalog") and parts[#parts].sval
  return FUNCTIONS[name] and name, "timestamptz"
end

local TIME_TYPES = {
  date = true, time = true, timetz = true, timestamp = true, timestamptz = true,
  daterange = true, tsrange = true, tstzrange = true, datemultirange = true, tsmultirange = true, tstzmultirange = true,
}
local WORDS = { now = true, today = true, tomorrow = true, yesterday = true }

---@param node moonshard.Node
---@return moonshard.Node? literal the string that the node casts to a date or time type, as in `date '2024-03-01'`
function clock.cast_literal(node)
  local names = node.tag == "TypeCast" and node.typeName.names
  if not (names and TIME_TYPES[names[#names].sval]) then return nil end
  return node.arg.tag == "A_Const" and node.arg.sval and node.arg or nil
end

---@param text string a date or time as input
---@return string? word the one in it that PostgreSQL reads from its clock, as in 'tomorrow 08:00'
function clock.word_in(text)
  for word in text:lower():gmatch "%a+" do
    if WORDS[word] then return word end
  end
end

local LONGEST_TIME = 100

---@param text string any value, which may be a range, an array or a row
---@return string? word as `word_in`, from a part that is short enough to be a time
function clock.word_in_value(text)
  if #text <= LONGEST_TIME then return clock.word_in(text) end
  if not text:find "^%s*[[({]" then return nil end
  for part in text:gmatch "[^,]+" do
    local word = #part <= LONGEST_TIME and clock.word_in(part)
    if word then return word end
  end
end

return clock
