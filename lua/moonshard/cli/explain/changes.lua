-- Finds the parts of a rewritten statement that differ from the original, word by word.
local MOST_CELLS = 1000000

local function words_of(text)
  local words, at = { first = {}, last = {} }, text:find "%S"
  while at do
    local word = text:match("^[%w_$\128-\255]+", at) or text:match("^'[^']*'", at) or text:sub(at, at)
    local n = #words + 1
    words[n], words.first[n], words.last[n] = word:find "^'" and word or word:lower(), at, at + #word - 1
    at = text:find("%S", at + #word)
  end
  return words
end

-- Gives, for each word of `new` that is kept, its place in `old`: a longest common subsequence.
local function match(old, new)
  local kept, from, old_end, new_end = {}, 1, #old, #new
  while from <= math.min(old_end, new_end) and old[from] == new[from] do kept[from], from = from, from + 1 end
  while from <= math.min(old_end, new_end) and old[old_end] == new[new_end] do
    kept[new_end], old_end, new_end = old_end, old_end - 1, new_end - 1
  end
  if (old_end - from + 1) * (new_end - from + 1) > MOST_CELLS then return kept end
  local length = { [old_end + 1] = {} }
  for i = old_end, from, -1 do
    local row, below = {}, length[i + 1]
    for j = new_end, from, -1 do
      row[j] = old[i] == new[j] and (below[j + 1] or 0) + 1 or math.max(below[j] or 0, row[j + 1] or 0)
    end
    length[i] = row
  end
  local i, j = from, from
  while i <= old_end and j <= new_end do
    if old[i] == new[j] then
      kept[j], i, j = i, i + 1, j + 1
    elseif (length[i + 1][j] or 0) >= (length[i][j + 1] or 0) then
      i = i + 1
    else
      j = j + 1
    end
  end
  return kept
end

-- What was dropped cannot be marked, so the brackets that held it are, or else the word after it.
local function changed_words(new, kept)
  local changed, open = {}, {}
  for j, word in ipairs(new) do
    local before = j == 1 and 0 or kept[j - 1]
    local follows_gap = kept[j] and before and kept[j] > before + 1
    if follows_gap and open[1] then open[#open].lost = true end
    changed[j] = not kept[j] or follows_gap and not open[1]
    if word == "(" or word == "[" then open[#open + 1] = { at = j } end
    local closed = (word == ")" or word == "]") and table.remove(open)
    for k = closed and closed.lost and closed.at or j + 1, j do changed[k] = true end
  end
  return changed
end

---@param original string
---@param rewritten string
---@return { text: string, changed: boolean }[] parts which add up to `rewritten`
return function(original, rewritten)
  local new = words_of(rewritten)
  local changed, parts, at = changed_words(new, match(words_of(original), new)), {}, 1
  for j = 1, #new do
    if changed[j] and not changed[j - 1] then
      parts[#parts + 1], at = { text = rewritten:sub(at, new.first[j] - 1), changed = false }, new.first[j]
    end
    if changed[j] and not changed[j + 1] then
      parts[#parts + 1], at = { text = rewritten:sub(at, new.last[j]), changed = true }, new.last[j] + 1
    end
  end
  parts[#parts + 1] = { text = rewritten:sub(at), changed = false }
  return parts
end
