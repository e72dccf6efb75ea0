-- Describes how an algorithm places keys, leaving out the names that do not bear on it.
local signature = {}

local EXPRESSION = "algorithm-expression"
local MOVES_NOTHING = { ["allow-range-query-with-inline-sharding"] = true, ["sharding-columns"] = true }

---Drops spacing and the columns' names from Groovy text; quoted parts stay as they are.
local function anonymous(code, columns)
  local position_of, pieces, at = {}, {}, 1
  for i, column in ipairs(columns) do position_of[column:lower()] = "\1" .. i end
  if code:find("\\", 1, true) or code:find '".*%$.*"' then return code .. "\0" .. table.concat(columns, "\0") end
  while at <= #code do
    local piece = code:match("^%b''", at) or code:match('^%b""', at) or code:match("^%.%s*[%a_][%w_]*", at)
      or code:match("^[%w_]+", at) or code:sub(at, at)
    if not piece:find "^%s" then pieces[#pieces + 1] = position_of[piece:lower()] or piece end
    at = at + #piece
  end
  return table.concat(pieces, " ")
end

---The common prefix without its trailing digits: "t_order" for t_order_10 and t_order_11.
local function stem_of(targets, logical)
  local stem = targets[1]
  for _, target in ipairs(targets) do
    while target:sub(1, #stem) ~= stem do stem = stem:sub(1, -2) end
  end
  local kept = stem:sub(1, #logical) == logical and #logical or 0
  return stem:sub(1, kept) .. stem:sub(kept + 1):gsub("[%d_-]+$", "")
end

local function suffixes(targets, stem, keep_separator)
  local list = {}
  for i, target in ipairs(targets) do
    local suffix = target:sub(1, #stem) == stem and target:sub(#stem + 1) or "\1"
    list[i] = keep_separator and suffix or suffix:gsub("^_", "")
  end
  return table.concat(list, "\0")
end

---Equal patterns put equal keys at the same position among their targets, whatever the tables are called.
---@param definition moonshard.Definition
---@param targets string[]
---@param columns string[]
---@param logical string the table's name
---@return string
function signature.pattern(definition, targets, columns, logical)
  local settings, head = {}, nil
  for name, value in pairs(definition.props) do
    if name == EXPRESSION and type(value) == "string" then
      head, value = value:gsub("%$%->{", "${"):match "^%s*([^$]*)(.*)$"
      value = anonymous(value, columns)
    end
    if not MOVES_NOTHING[name] then
      settings[#settings + 1] = name .. "\0" .. (type(value) == "number" and "%.17g" or "%s"):format(value)
    end
  end
  table.sort(settings)
  local endings = suffixes(targets, head or stem_of(targets, logical), head ~= nil)
  return table.concat({ definition.plugin.name, table.concat(settings, "\0"), endings }, "\0\0")
end

return signature
