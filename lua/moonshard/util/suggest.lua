-- Finds the valid name that a misspelt one was probably meant to be.
local suggest = {}

local LONGEST_COMPARED = 64

local function plain(name)
  return (name:lower():gsub("[-_. ]", ""))
end

---Edits between two strings, counting a swap of neighbours as one.
local function distance(a, b)
  local older, previous = {}, {}
  for j = 0, #b do previous[j] = j end
  for i = 1, #a do
    local row = { [0] = i }
    for j = 1, #b do
      row[j] = math.min(previous[j] + 1, row[j - 1] + 1, previous[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1))
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        row[j] = math.min(row[j], older[j - 2] + 1)
      end
    end
    older, previous = previous, row
  end
  return previous[#b]
end

---@param name string
---@param valid string[]
---@param most_edits? integer by default, a third of the name's length
---@return string|nil
function suggest.among(name, valid, most_edits)
  if #name > LONGEST_COMPARED then return nil end
  local wanted = plain(name)
  local best, least = nil, (most_edits or math.max(1, math.floor(#wanted / 3))) + 1
  for _, candidate in ipairs(valid) do
    local edits = distance(wanted, plain(candidate))
    if edits < least or (edits == least and best and candidate < best) then best, least = candidate, edits end
  end
  return best
end

---The end of a message about an unknown name: the nearest valid one, or else the choices.
---@param name string
---@param valid string[]
---@return string
function suggest.advice(name, valid)
  local best = suggest.among(name, valid)
  if best then return ('; did you mean "%s"?'):format(best) end
  if #valid == 0 or #valid > 16 then return "" end
  return "; expected one of: " .. table.concat(valid, ", ")
end

return suggest
