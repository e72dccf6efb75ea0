-- Counts the rows and the time of each operator while EXPLAIN ANALYZE runs a statement.
-- As in PostgreSQL, an operator's time includes that of its inputs.
local profile = {}

---@class moonshard.Measure
---@field seconds number
---@field cursors { inner: moonshard.Cursor, rows: integer, unit: string? }[] those that it gave, and the rows read
---@field spooled? integer the rows of a Spool, which gives no cursor
---@field spool? moonshard.Spool those that it fetched last

---@class moonshard.Profile
---@field now fun(): number
---@field units_sent table<table, string[]> by Scatter, the names of the units of its latest run
---@field measures table<table, moonshard.Measure> by operator; one that never ran has none
local Profile = {}
Profile.__index = Profile

---@param now fun(): number
---@return moonshard.Profile
function profile.new(now)
  return setmetatable({ now = now, measures = {}, units_sent = {} }, Profile)
end

-- Most of an operator's work may happen only when its rows are read, so the cursor is timed too.
local function metered(self, measure, inner, unit)
  local seen, proxy = { inner = inner, rows = 0, unit = unit }, {}
  table.insert(measure.cursors, seen)
  function proxy.next()
    local start = self.now()
    local batch = inner:next()
    measure.seconds, seen.rows = measure.seconds + self.now() - start, seen.rows + (batch and batch.count or 0)
    return batch
  end
  function proxy.close() inner:close() end
  return setmetatable(proxy, { __index = inner, __newindex = inner })
end

---@param operator moonshard.ScatterOperator that is running
---@param names string[] of its units, in the order of its cursors
function Profile:note_units(operator, names)
  self.units_sent[operator] = names
end

---Calls `run(operator, call, ...)`, and measures it.
---@param run fun(...): moonshard.Cursor[]
---@param operator moonshard.Operator
---@param call moonshard.Execution
---@param ... any
---@return moonshard.Cursor[]
function Profile:run(run, operator, call, ...)
  local measure, start = self.measures[operator] or { seconds = 0, cursors = {} }, self.now()
  local cursors = {}
  for i, inner in ipairs(run(operator, call, ...)) do
    cursors[i] = metered(self, measure, inner, self.units_sent[operator] and self.units_sent[operator][i])
  end
  self.measures[operator], measure.seconds = measure, measure.seconds + self.now() - start
  local rows = operator.kind == "spool" and call.state[operator]
  if rows and rows ~= measure.spool and not rows.is_subset then
    measure.spool, measure.spooled = rows, (measure.spooled or 0) + rows.count
  end
  return cursors
end

---The rows that an operator gave or, for a write, changed. Call it once the statement has ended.
---@param measure moonshard.Measure
---@return integer total
---@return table<string, integer> by_unit of a Scatter, by the names of the units that ran
function profile.rows(measure)
  local total, by_unit = measure.spooled or 0, {}
  for _, seen in ipairs(measure.cursors) do
    -- A write without RETURNING has no rows, so nothing may have read it, and its count is known only once drained.
    if not (seen.inner.columns[1] or seen.inner.count) then seen.inner:next() end
    local rows = math.max(seen.rows, seen.inner.count or 0)
    if seen.unit then by_unit[seen.unit] = (by_unit[seen.unit] or 0) + rows end
    total = total + rows
  end
  return total, by_unit
end

return profile
