-- Decodes libpg_query's JSON, which can nest deeper than cjson can follow on LuaJIT's stack. Internal.
local cjson = require "cjson"
local errors = require "moonshard.util.errors"

local tree = {}

-- PostgreSQL's own stack gives out near this depth: two levels for each term of 1+1+...
local MAX_DEPTH = 10000
local PIECE_DEPTH = 1000
local QUOTE, BACKSLASH, OPEN_OBJECT, OPEN_ARRAY = ('"\\{['):byte(1, 4)

local json = cjson.new()
json.decode_max_depth(PIECE_DEPTH + 1)

---@param text string
---@param at integer an opening quote
---@return integer closing
local function string_end(text, at)
  while true do
    at = assert(text:find('["\\]', at + 1))
    if text:byte(at) ~= BACKSLASH then return at end
    at = at + 1
  end
end

---Puts the decoded pieces in the place of their stand-ins.
---@param node table
---@param pieces table[]
local function graft(node, pieces)
  for field, child in pairs(node) do
    if type(child) == "table" then
      if child["#"] then
        node[field] = pieces[child["#"]]
      else
        graft(child, pieces)
      end
    end
  end
end

---Cuts the text every PIECE_DEPTH levels, and decodes the pieces from the inside out.
---@param text string
---@return table
local function decode_in_pieces(text)
  local pieces, open = {}, {}
  local depth, taken, at = 0, 1, 0
  repeat
    at = assert(text:find('[]["{}]', at + 1))
    local byte = text:byte(at)
    if byte == QUOTE then
      at = string_end(text, at)
    elseif byte == OPEN_OBJECT or byte == OPEN_ARRAY then
      if depth == MAX_DEPTH then errors.raise("too_complex", "statement is nested too deeply") end
      if depth % PIECE_DEPTH == 0 then
        if depth > 0 then table.insert(open[#open], text:sub(taken, at - 1)) end
        open[#open + 1], taken = {}, at
      end
      depth = depth + 1
    else
      depth = depth - 1
      if depth % PIECE_DEPTH == 0 then
        local piece = json.decode(table.concat(table.remove(open)) .. text:sub(taken, at))
        graft(piece, pieces)
        pieces[#pieces + 1], taken = piece, at + 1
        if depth > 0 then table.insert(open[#open], ('{"#":%d}'):format(#pieces)) end
      end
    end
  until depth == 0
  return pieces[#pieces]
end

---@param text string
---@return table
function tree.decode(text)
  local shallow, decoded = pcall(json.decode, text)
  if shallow then return decoded end
  if decoded == "not enough memory" then error(decoded, 0) end
  return decode_in_pieces(text)
end

return tree
