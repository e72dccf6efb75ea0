-- Finds names among a DDL statement's tokens. The parser records no place for most of them.
local names = {}

---@param view moonshard.Statement
---@param token integer
---@return moonshard.Span span one identifier, with its UESCAPE clause
function names.part(view, token)
  local escaped = view:word(token + 1) == "uescape" and view:token_text(token):find '^[uU]&"'
  return { first = token, last = escaped and token + 2 or token }
end

---@param view moonshard.Statement
---@param token integer the start of a dotted name
---@return moonshard.Span[]
function names.parts(view, token)
  local parts = { names.part(view, token) }
  while view.tokens.kind[parts[#parts].last + 1] == "." do
    parts[#parts + 1] = names.part(view, parts[#parts].last + 2)
  end
  return parts
end

---@param view moonshard.Statement
---@param token integer the start of a dotted name
---@return moonshard.Span
function names.last_part(view, token)
  return table.remove(names.parts(view, token))
end

---@param view moonshard.Statement
---@param range_var moonshard.Node
---@return moonshard.Span span the relation's name with its ONLY, its `*` or its list of columns
function names.relation(view, range_var)
  local first, kind = view.token_at[range_var.location], view.tokens.kind
  local last = names.last_part(view, first).last
  if not range_var.inh then
    if kind[first - 1] == "(" then first, last = first - 1, last + 1 end
    first = first - 1
  elseif kind[last + 1] == "operator" then
    last = last + 1
  elseif kind[last + 1] == "(" then
    last = view.partner[last + 1]
  end
  return { first = first, last = last }
end

---@param view moonshard.Statement
---@param token integer
---@param ... string words in lower case
---@return integer token the one after the first run of these words, at the depth of `token` and not before it
function names.after(view, token, ...)
  local words = { ... }
  while token <= view.tokens.n do
    local matched = 0
    while words[matched + 1] and view:word(token + matched) == words[matched + 1] do matched = matched + 1 end
    if matched == #words then return token + matched end
    token = math.max(token, view.partner[token] or token) + 1
  end
  error("the statement lacks " .. table.concat(words, " "))
end

return names
