-- MergeSort: merges the units' rows, which are each in order, in C.
-- The types of the keys are known only from the answers. If C cannot compare one of them, this works as Sort does.
local cursor = require "moonshard.pg.cursor"
local merge = require "moonshard.exec.merge_cursor"
local sort = require "moonshard.exec.operators.sort"

local merge_sort = {}

---@param operator moonshard.SortOperator
---@param cursors moonshard.Cursor[]
---@return moonshard.Cursor? rows nil if a server must compare them
function merge_sort.merged(operator, cursors)
  local visible, keys = #cursors[1].columns - operator.hidden, {}
  for i, key in ipairs(operator.order) do
    local column = sort.position(key, visible)
    keys[i] = { column = column, descending = key.descending, nulls_first = key.nulls_first, bytewise = key.bytewise }
  end
  local rows = merge.ordered(cursors, keys)
  return rows and cursor.project(rows, visible)
end

---@param operator moonshard.SortOperator
function merge_sort.run(operator, call, walker, demand)
  -- Exact text cannot be streamed, and only a server can print it in the session's style again.
  local is_lossless = demand.lossless or not demand.streams
  local needs_server = is_lossless and not demand.lossless and call.session.dispatcher.settings.inexact
  local cursors = walker.run(call, operator.inputs[1], { streams = demand.streams, lossless = is_lossless })
  local rows = not needs_server and merge_sort.merged(operator, cursors)
  return { rows or sort.on_server(operator, call, walker, demand, cursors, is_lossless) }
end

function merge_sort.explain(_, _, step)
  step.label = "Merge Sort"
end

return merge_sort
