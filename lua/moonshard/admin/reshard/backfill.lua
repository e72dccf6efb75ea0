-- Copies the rows that old nodes already have, in batches by primary key.
-- Each source commits its share of a batch together with the batch's last key, so a run can go on where one stopped.
local batches = require "moonshard.admin.reshard.batch"
local collections = require "moonshard.util.collections"
local json = require "cjson"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local rows = require "moonshard.admin.reshard.rows"
local stage = require "moonshard.admin.reshard.stage"

local backfill = {}

local BATCH_ROWS = 50000

local SAVE = "INSERT INTO %s VALUES ($1, $2, $3, $4) ON CONFLICT (origin) DO UPDATE "
  .. "SET batch = excluded.batch, last_key = excluded.last_key"

---After `batch` batches. From the first batch on, a missing `last_key` means that all is copied.
---@alias moonshard.ReshardPosition { batch: number, last_key: string? }

local function key_list(move, suffix)
  return table.concat(collections.map(move.definition.key, function(name)
    return "t." .. quote.name(name) .. (suffix or "")
  end), ", ")
end

local function bound(move, operator, last_key)
  if not last_key then return "true" end
  local values = collections.map(json.decode(last_key), quote.string)
  return ("(%s) %s (%s)"):format(key_list(move), operator, table.concat(values, ", "))
end

---@return moonshard.ReshardPosition
local function next_position(job, move, origin, from)
  local size = math.ceil(math.min(BATCH_ROWS, (job.options.max_rate or math.huge) / 4))
  local last_key = move.definition.key[1] and job.readers[origin.source]:value(
    ("SELECT pg_catalog.json_build_array(%s) FROM (SELECT %s FROM %s t WHERE %s ORDER BY %s OFFSET %d LIMIT 1) t")
    :format(key_list(move, "::text"), key_list(move), origin.sql, bound(move, ">", from.last_key), key_list(move),
      size - 1))
  return { batch = from.batch + 1, last_key = last_key }
end

local function origin_id(origin)
  return origin.source .. "." .. origin.sql
end

---@return table<string, moonshard.ReshardPosition> by source
local function read_positions(job, move, origin)
  local positions = {}
  for _, place in ipairs(plan.targets(move)) do
    local row = job.writers[place.source]:run(
      { ("SELECT batch, last_key FROM %s WHERE origin = $1"):format(stage.positions(place.source)) },
      { origin_id(origin) })[1] or { 0 }
    positions[place.source] = { batch = tonumber(row[1]), last_key = type(row[2]) == "string" and row[2] or nil }
  end
  return positions
end

local function copy_batch(job, move, origin, sources, from, to, advance)
  local places = collections.filter(plan.targets(move), function(place) return sources[place.source] end)
  for source in pairs(sources) do
    job.writers[source]:run({ "BEGIN", SAVE:format(stage.positions(source)) },
      { origin_id(origin), move.model.sql, to.batch, to.last_key, n = 4 })
  end
  local condition = bound(move, ">", from.last_key) .. " AND " .. bound(move, "<=", to.last_key)
  local count = 0
  batches.store(job, move, places, function(batch)
    count = rows.read(job, move, origin, condition, batch, batch.send_some)
  end)
  for source in pairs(sources) do job.writers[source]:run { "COMMIT" } end
  advance(count)
end

-- A node that is left alone is only read, to see that none of its rows leaves.
local function check_node(job, move, origin, advance)
  local from = { batch = 0 }
  repeat
    local to = next_position(job, move, origin, from)
    copy_batch(job, move, origin, {}, from, to, advance)
    from = to
  until not from.last_key
end

-- After a kill, some sources may be a batch ahead. The others first copy up to the same key.
local function copy_node(job, move, origin, advance)
  local positions = read_positions(job, move, origin)
  while next(positions) do
    local from, to, behind = nil, nil, {}
    for _, position in pairs(positions) do from = from and from.batch <= position.batch and from or position end
    if from.batch > 0 and not from.last_key then return end
    for source, position in pairs(positions) do
      behind[source] = position.batch == from.batch or nil
      if not behind[source] and not (to and to.batch <= position.batch) then to = position end
    end
    to = to or next_position(job, move, origin, from)
    copy_batch(job, move, origin, behind, from, to, advance)
    for source in pairs(behind) do positions[source] = to end
  end
end

---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
function backfill.run(job, move)
  local host, options, done, total = job.pools.host, job.options, 0, 0
  local started = host.now()
  for _, origin in ipairs(move.origins) do total = total + origin.estimate end
  local function advance(count)
    done = done + count
    options.progress(move.name, done, total)
    if options.max_rate then host.sleep(math.max(started + done / options.max_rate - host.now(), 0)) end
  end
  for _, origin in ipairs(move.origins) do
    -- With no staged node there is nowhere to copy to yet. The first row that must move has its new node staged.
    local only_checks = move.new.kind == "sharded"
      and (origin.is_new and not origin.is_staged or not plan.targets(move)[1])
    local read = only_checks and check_node or copy_node
    read(job, move, origin, advance)
  end
end

return backfill
