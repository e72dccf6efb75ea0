-- Has a server turn the values of a binary COPY into text, for rows that are stored by INSERT.
--   VALUES ($1::bigint, $2::date), ($3::bigint, $4::date)    with the fields as binary parameters
local lossless = require "moonshard.exec.lossless"
local result = require "moonshard.pg.result"
local word_set = require("moonshard.util.collections").word_set

local binary = {}

-- Their binary form is their text. That keeps the values of encrypted columns away from the server.
local IS_TEXT = word_set "text varchar bpchar"

---@param dispatcher moonshard.Dispatcher
---@param copy moonshard.CopyRoute
---@param rows (string|false)[][] with at most 65535 values in all
---@return (string|false)[][] texts
function binary.decode(dispatcher, copy, rows)
  local plan, params, lists, positions = copy.plan, { is_binary = true }, {}, {}
  for i, column in ipairs(plan.columns) do positions[#positions + 1] = not IS_TEXT[column.type] and i or nil end
  if not positions[1] then return rows end
  for n, row in ipairs(rows) do
    local cells = {}
    for j, i in ipairs(positions) do
      params[#params + 1] = row[i]
      cells[j] = ("$%d::%s"):format(#params, plan.column_types[i])
    end
    lists[n] = "(" .. table.concat(cells, ",") .. ")"
  end
  local units = { { source = copy.source, sql = "VALUES " .. table.concat(lists, ","), params = params } }
  local answer = (dispatcher.settings.inexact and lossless.run(dispatcher, units, #rows) or dispatcher:run(units))[1]
  local texts = {}
  for n, decoded in ipairs(result.raw(answer).rows) do
    texts[n] = table.move(rows[n], 1, #plan.columns, 1, {})
    for j, i in ipairs(positions) do texts[n][i] = type(decoded[j]) == "string" and decoded[j] end
  end
  return texts
end

return binary
