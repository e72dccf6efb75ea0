-- Puts the edits of a statement's text in the order in which they nest, and finds those that collide.
local errors = require "moonshard.util.errors"

local token_order = {}

local function keeps(pieces, inner)
  for _, piece in ipairs(pieces or {}) do
    if type(piece) == "table" then
      if piece.first and piece.first <= inner.first and inner.last <= piece.last then return true end
      if keeps(piece.otherwise, inner) then return true end
    end
  end
  return false
end

local function outer_first(a, b)
  if a.first ~= b.first then return a.first < b.first end
  if a.last ~= b.last then return a.last > b.last end
  if a.overrides ~= b.overrides then return a.overrides == true end
  if (a.action == "replace") ~= (b.action == "replace") then return b.action == "replace" end
  return a.order < b.order
end

---Sorts tokens so that one that holds another comes before it.
---@param tokens moonshard.Token[]
function token_order.sort(tokens)
  for i, token in ipairs(tokens) do
    token.order = i
  end
  table.sort(tokens, outer_first)
end

---Sorts the tokens. Fails if one replaces text that another has edited, and does not write that text out again.
---@param tokens moonshard.Token[]
---@param statement moonshard.Statement
function token_order.check(tokens, statement)
  token_order.sort(tokens)
  local open = {}
  for _, token in ipairs(tokens) do
    while open[1] and open[#open].last < token.first do
      open[#open] = nil
    end
    local outer = open[#open]
    if outer and not keeps(outer.pieces, token) then
      local near = statement.text:sub(statement:start_of(token.first) + 1, statement.tokens.stop[token.first])
      errors.raise("plugin_failed", "the tokens of %s and %s overlap at %q", outer.generator, token.generator, near)
    end
    if token.action == "replace" then open[#open + 1] = token end
  end
end

return token_order
