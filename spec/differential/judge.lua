-- Says how the engine's answer to a generated query differs from PostgreSQL's.
local lists = require "spec.differential.lists"

-- A table's row type has another oid in each database, and a gathered row is a plain record.
local RECORD, FIRST_USER_OID = 2249, 16384

local function row_text(row, positions)
  return lists.commas(lists.times(positions and #positions or #row, function(i)
    local cell = row[positions and positions[i] or i]
    return type(cell) == "string" and ("%q"):format(cell) or "NULL"
  end))
end

local function lines(rows, positions)
  return lists.times(#rows, function(i) return row_text(rows[i], positions) end)
end

local function heading(answer)
  return lists.commas(lists.times(#answer.columns, function(i)
    local column = answer.columns[i]
    local is_row = column.type == RECORD or column.type >= FIRST_USER_OID
    return ("%s %s(%d)"):format(column.name, is_row and "row" or column.type, column.typmod or -1)
  end))
end

local function first_difference(expected, actual)
  for i = 1, math.max(#expected, #actual) do
    if expected[i] ~= actual[i] then
      return ("row %d of %d is %s; got %s of %d"):format(i, #expected, expected[i], actual[i], #actual)
    end
  end
end

local function compare(query, expected, actual)
  if heading(expected) ~= heading(actual) then return "columns", heading(expected) .. "; got " .. heading(actual) end
  local wanted, given = lines(expected.rows), lines(actual.rows)
  table.sort(wanted)
  table.sort(given)
  local difference = first_difference(wanted, given)
  if difference then return "rows", difference end
  difference = first_difference(lines(expected.rows, query.sorted), lines(actual.rows, query.sorted))
  if difference then return "order", difference end
  if expected.count ~= actual.count then return "count", ("%s; got %s"):format(expected.count, actual.count) end
end

local judge = { compare = compare }

-- Returns { fault?, detail?, expected?, sqlstate? }. Faults of one cause tend to have the same `fault`.
function judge.query(world, query)
  local expected, expected_message, expected_state = world:reference(query.sql, query.params)
  local ran, actual, message, sqlstate = pcall(world.session.raw, world.session, query.sql, query.params)
  local verdict = { expected = expected, sqlstate = expected_state, message = expected_message }
  if not ran then
    verdict.fault, verdict.detail = "crash", tostring(actual)
  elseif sqlstate ~= expected_state then
    verdict.fault = ("%s instead of %s"):format(sqlstate or "rows", expected_state or "rows")
    verdict.detail = ("%s; got %s"):format(expected_message or "rows", message or "rows")
  elseif expected then
    verdict.fault, verdict.detail = compare(query, expected, actual)
  end
  return verdict
end

return judge
