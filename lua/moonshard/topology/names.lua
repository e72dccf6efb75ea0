-- Reads the table and column names of a rules file as PostgreSQL would.
local names = {}

local LONGEST = 63

---PostgreSQL folds only ASCII letters, whatever the locale.
---@param name string
---@return string
function names.fold(name)
  return (name:gsub("[A-Z]", function(letter) return string.char(letter:byte() + 32) end))
end

---@param name string
---@return string
function names.keep(name)
  return name
end

---A column's name without its double quotes, if it has them; they keep it from being folded.
---@param written string
---@param spell fun(name: string): string
---@return string
function names.column(written, spell)
  local quoted = written:match '^"(.+)"$'
  return quoted and quoted:gsub('""', '"') or spell(written)
end

---@param name string
---@return string|nil complaint
function names.fault(name)
  if name == "" then return "is empty" end
  if #name > LONGEST then return ("is longer than PostgreSQL's %d bytes"):format(LONGEST) end
  if name:find '[,*"]' then return 'cannot hold a comma, * or "' end
end

---Splits `table` or `schema.table`.
---@param written string
---@return string|nil schema
---@return string name
function names.split(written)
  local schema, name = written:match "^([^.]*)%.(.*)$"
  return schema, name or written
end

---@param schema string|nil
---@param name string
---@return string key of that table in a map
function names.key(schema, name)
  return (schema or "") .. "\0" .. name
end

---@param text string
---@return string[]
function names.comma_separated(text)
  local list = {}
  for piece in text:gmatch "[^,]+" do list[#list + 1] = piece:match "%S.*%S" or piece:match "%S" end
  return list
end

return names
