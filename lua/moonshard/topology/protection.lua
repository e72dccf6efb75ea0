-- Tells what must stay out of error messages and history files: whatever concerns masked or encrypted columns.
-- A text is judged without a parse, so this also serves for statements that failed and for Lua code.
local protection = {}

protection.HIDDEN = "[hidden: it may show a masked or encrypted value]"

-- Both are weak: the rules of this process that have such columns, and those columns' stored names by sharded table.
local loaded, hidden_columns = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "k" })
-- By such rules, the names of the views that statements have read through.
local inlined_views = setmetatable({}, { __mode = "k" })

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

---Call it when a view is inlined. It may read such a table, perhaps through other views.
---@param rules moonshard.Rules
---@param name string
function protection.note_view(rules, name)
  if not protection.applies(rules) then return end
  inlined_views[rules] = inlined_views[rules] or {}
  inlined_views[rules][name:lower()] = true
end

---@param rules moonshard.Rules
---@param text string
---@return boolean mentions it has a name that was given to `note_view`
function protection.mentions_view(rules, text)
  text = text:lower():gsub('""', '"')
  for name in pairs(inlined_views[rules] or {}) do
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
