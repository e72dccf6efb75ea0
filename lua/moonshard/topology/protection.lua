-- Tells what must stay out of error messages and history files: whatever concerns masked or encrypted columns.
-- A text is judged without a parse, so this also serves for statements that failed and for Lua code.
local physical = require "moonshard.topology.physical"

local protection = {}

protection.HIDDEN = "[hidden: it may show a masked or encrypted value]"

-- Both are weak: the rules of this process that have such columns, and those columns' stored names by sharded table.
local loaded, hidden_columns = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "k" })
-- By such rules, the names of the views and trigger functions through which statements have reached such a table.
local indirect_names = setmetatable({}, { __mode = "k" })

local function has_word(text, word)
  local first, last = text:find(word, 1, true)
  while first do
    if not (text:sub(first - 1, first - 1):find "[%w_]" or text:sub(last + 1, last + 1):find "[%w_]") then
      return true
    end
    first, last = text:find(word, first + 1, true)
  end
  return false
end

protection.has_word = has_word

---@param rules moonshard.Rules
---@return boolean
function protection.applies(rules)
  return next(rules.masked) ~= nil or next(rules.encrypted) ~= nil
end

---@param rules moonshard.Rules
---@param schema string|nil
---@param name string of a table or a node
---@return string? name nil unless that table has masked or encrypted columns
function protection.logical_name(rules, schema, name)
  local owner = physical.owner(rules, schema, name)
  name = owner and owner.name or name
  return (rules:encrypted_columns(schema, name) or rules:masked_columns(schema, name)) and name or nil
end

---@param rules moonshard.Rules
---@param text string
---@return boolean mentions it has the name of such a table, or of one of its nodes
function protection.is_mentioned(rules, text)
  if not protection.applies(rules) then return false end
  text = text:lower():gsub('""', '"')
  -- U&"..." can spell any name.
  if text:find('u&"', 1, true) then return true end
  for _, all in ipairs { rules.masked, rules.encrypted } do
    for _, list in pairs(all) do
      if has_word(text, list.table:lower()) then return true end
      for name in pairs(rules:table(list.schema, list.table).nodes_named) do
        if has_word(text, name:lower()) then return true end
      end
    end
  end
  return false
end

---For the Lua prompt, whose code may use any engine that it has loaded.
---@param text string
---@return boolean
function protection.is_mentioned_in_any(text)
  for rules in pairs(loaded) do
    if protection.is_mentioned(rules, text) then return true end
  end
  return false
end

---Call it for a view that is inlined, which may read such a table, and for a function that gets such a table's rows
---from a cascade.
---@param rules moonshard.Rules
---@param name string
function protection.note_indirect(rules, name)
  if not protection.applies(rules) then return end
  indirect_names[rules] = indirect_names[rules] or {}
  indirect_names[rules][name:lower()] = true
end

---@param rules moonshard.Rules
---@param text string
---@return boolean mentions it has a name that was given to `note_indirect`
function protection.mentions_indirect(rules, text)
  text = text:lower():gsub('""', '"')
  for name in pairs(indirect_names[rules] or {}) do
    if has_word(text, name) then return true end
  end
  return false
end

---Call it when !ENCRYPT or !MASK has been read.
---@param rules moonshard.Rules
function protection.note(rules)
  loaded[rules] = true
  for _, logical in ipairs(rules.spellings) do
    local names = {}
    for _, rule in ipairs(rules:masked_columns(logical.schema, logical.name) or {}) do names[rule.name] = true end
    for _, rule in ipairs(rules:encrypted_columns(logical.schema, logical.name) or {}) do
      names[rule.cipher.column] = true
    end
    hidden_columns[logical] = names
  end
end

---@param logical moonshard.Table
---@param column string
---@param text string one of its values
---@return string shown what an error message may say of it
function protection.shown(logical, column, text)
  return hidden_columns[logical] and hidden_columns[logical][column] and protection.HIDDEN or text
end

return protection
