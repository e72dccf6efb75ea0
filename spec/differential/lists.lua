-- The list operations that the grammar is written with.
local lists = {}

function lists.filter(list, keep)
  local kept = {}
  for _, item in ipairs(list) do
    if keep(item) then kept[#kept + 1] = item end
  end
  return kept
end

function lists.having(list, field, value)
  return lists.filter(list, function(item) return item[field] == value end)
end

function lists.join(...)
  local all = {}
  for _, list in ipairs { ... } do
    for _, item in ipairs(list) do all[#all + 1] = item end
  end
  return all
end

function lists.times(count, make)
  local made = {}
  for i = 1, count do made[i] = make(i) end
  return made
end

-- The items, or one field of each, with commas between.
function lists.commas(list, field)
  return table.concat(field and lists.times(#list, function(i) return list[i][field] end) or list, ", ")
end

return lists
