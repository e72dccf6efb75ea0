-- Shows how two lists of lines differ.

local CONTEXT, MOST_LINES = 2, 40

local function count(lines)
  local counts = {}
  for _, line in ipairs(lines) do counts[line] = (counts[line] or 0) + 1 end
  return counts
end

-- A greedy diff in one pass, since answers may be long. A line that the other side has further on is matched there.
local function mark(old, new)
  local in_old, in_new, marked, i, j = count(old), count(new), {}, 1, 1
  while old[i] or new[j] do
    local is_same = old[i] == new[j]
    local is_removed = not is_same and old[i] and ((in_new[old[i]] or 0) == 0 or (in_old[new[j]] or 0) > 0)
    marked[#marked + 1] = is_same and "  " .. old[i] or is_removed and "- " .. old[i] or "+ " .. new[j]
    if is_same or is_removed then in_old[old[i]], i = in_old[old[i]] - 1, i + 1 end
    if not is_removed then in_new[new[j]], j = in_new[new[j]] - 1, j + 1 end
  end
  return marked
end

local function is_near_change(marked, at)
  for i = math.max(at - CONTEXT, 1), math.min(at + CONTEXT, #marked) do
    if not marked[i]:find "^ " then return true end
  end
  return false
end

---@param old string[]
---@param new string[]
---@return string[]? lines each starting with "- ", "+ " or two spaces; nil if nothing differs
return function(old, new)
  local marked, shown, skipped = mark(old, new), {}, false
  for i, line in ipairs(marked) do
    if is_near_change(marked, i) then
      if skipped or #shown >= MOST_LINES then shown[#shown + 1] = "  ..." end
      if #shown > MOST_LINES then break end
      shown[#shown + 1], skipped = line, false
    else
      skipped = true
    end
  end
  return shown[1] and shown or nil
end
