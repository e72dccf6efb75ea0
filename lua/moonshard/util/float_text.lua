-- Prints a number with the fewest digits that read back, so that 0.1 equals the numeric 0.1.

---@param number number
---@return string text "NaN", "Infinity" or "-Infinity" if it is not finite
return function(number)
  if number ~= number then return "NaN" end
  if math.abs(number) == math.huge then return number > 0 and "Infinity" or "-Infinity" end
  local text = ("%.15g"):format(number)
  if tonumber(text) ~= number then text = ("%.16g"):format(number) end
  if tonumber(text) ~= number then text = ("%.17g"):format(number) end
  return text
end
