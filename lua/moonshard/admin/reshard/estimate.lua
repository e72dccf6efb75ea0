-- Counts the rows and bytes that a resharding would move, for `--dry-run`.
local copy = require "moonshard.pg.copy"
local plan = require "moonshard.admin.reshard.plan"
local rows = require "moonshard.admin.reshard.rows"
local splitter = require "moonshard.ffi.splitter"

local estimate = {}

---@class moonshard.ReshardFlow
---@field table string
---@field from string a node
---@field to string the same node for rows that stay, and are copied because others leave or join it
---@field rows number
---@field bytes number

local function flows_from(job, move, origin)
  local keys, flow_to = rows.keys(move, origin), {}
  local find = move.new.kind == "sharded" and rows.locator(job, move, origin)
  local count, list = #keys, table.concat(keys, ", ")
  local sql = ("COPY (SELECT %s pg_catalog.count(*), coalesce(pg_catalog.sum(pg_catalog.pg_column_size(t.*)), 0) "
    .. "FROM %s t %s) TO STDOUT"):format(keys[1] and list .. "," or "", origin.sql,
    keys[1] and "GROUP BY " .. list or "")
  local out = copy.to_stdout(job.readers[origin.source].connection, sql)
  local lines = splitter.new { format = "text" }
  for chunk in out.next, out do
    lines:put(chunk)
    while lines:scan() > 0 do
      for row = 0, lines.count - 1 do
        local fields = lines:values(row)
        for _, place in ipairs(find and { find(fields) } or plan.targets(move)) do
          local flow = flow_to[place]
            or { table = move.name, from = plan.title(origin), to = plan.title(place), rows = 0, bytes = 0 }
          flow.rows, flow.bytes = flow.rows + tonumber(fields[count + 1]), flow.bytes + tonumber(fields[count + 2])
          flow_to[place] = flow
        end
      end
    end
  end
  return flow_to
end

---@param job moonshard.ReshardJob
---@return moonshard.ReshardFlow[]
function estimate.flows(job)
  local flows = {}
  for _, move in ipairs(job.moves) do
    local flows_of, is_changed = {}, {}
    for _, origin in ipairs(move.origins) do
      flows_of[origin] = flows_from(job, move, origin)
      for place in pairs(flows_of[origin]) do
        if place ~= origin then is_changed[place], is_changed[origin] = true, true end
      end
    end
    for _, origin in ipairs(move.origins) do
      for _, place in ipairs(move.places) do
        flows[#flows + 1] = (is_changed[place] or place.is_staged) and flows_of[origin][place] or nil
      end
    end
  end
  return flows
end

return estimate
