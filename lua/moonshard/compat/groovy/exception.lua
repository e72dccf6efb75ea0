-- Stands for whatever Java would throw on a value: a division by zero, a bad number, an index out of range.
local exception = {}

function exception.throw()
  error(exception, 0)
end

return exception
