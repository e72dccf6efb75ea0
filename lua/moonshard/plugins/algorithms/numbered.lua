-- Finds the target for each index as ShardingSphere does: by the number that ends its name, not by its position.

local function with_prefix(prefix, targets, count, width)
  local shortest = math.huge
  for _, name in ipairs(targets) do shortest = math.min(shortest, #name - #prefix) end
  local names = {}
  for _, name in ipairs(targets) do
    local index = tonumber(name:sub(#prefix + 1):match("^%d+$") or "")
    if index and index < count then
      local digits = ("%d"):format(index)
      if name == prefix .. ("0"):rep(math.max(shortest, width) - #digits) .. digits then names[index] = name end
    end
  end
  return names
end

---@param targets string[]
---@param count integer indexes run from 0 to count - 1
---@param width? integer the least number of digits
---@return table<integer, string> names by index; an index may have none
return function(targets, count, width)
  local first, best, most = targets[1] or "", {}, 0
  -- The logical name may itself end in digits (t20, t21 for t2), which then belong to the prefix.
  for length = #first:gsub("%d+$", ""), #first - 1 do
    local names, found = with_prefix(first:sub(1, length), targets, count, width or 0), 0
    for _ in pairs(names) do found = found + 1 end
    if found > most then best, most = names, found end
  end
  return best
end
