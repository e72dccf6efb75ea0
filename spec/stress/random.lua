-- Returns a seeded generator of its own: `random(n)` gives 1 to n, and `random(list)` one of the items.
return function(seed)
  local state = seed % 2147483647
  return function(choices)
    state = (state * 48271 + 1) % 2147483647
    if type(choices) == "table" then return choices[state % #choices + 1] end
    return state % choices + 1
  end
end
