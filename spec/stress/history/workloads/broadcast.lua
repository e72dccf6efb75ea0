-- Writes to a broadcast table whose results depend on their order, so that copies which disagree on it differ.
-- Row 0 also lists the updates, which shows lost writes and stale reads.
local history = require "spec.stress.history.history"

local KEYS = 8

local function update(client, op)
  client:query([[UPDATE setting SET value = (value * 31 + $1) % 1000003,
    seen = CASE id WHEN 0 THEN seen || $1::int END]], op.id)
end

local function upsert(client, op)
  client:query([[INSERT INTO setting (id, value) VALUES ($1, $2) ON CONFLICT (id)
    DO UPDATE SET value = (setting.value * 17 + excluded.value) % 1000003]], client.random(KEYS), op.id)
end

local function delete(client)
  client:query("DELETE FROM setting WHERE id > 0 AND value % 5 = $1", client.random(5) - 1)
end

local function read(client, op)
  op.length = client:query("SELECT cardinality(seen) AS length FROM setting WHERE id = 0")[1].length
end

-- Keeps a difference between the copies of `setting` that later writes would hide.
local function trace(client, op)
  client:query("INSERT INTO trace SELECT $1::int, sum(value) FROM setting", op.id)
end

local function compare_copies(cluster, name, report)
  local copies = cluster:on_each("SELECT md5(string_agg(t::text, ' ' ORDER BY id)) FROM " .. name .. " t")
  for source, rows in pairs(copies) do
    if rows[1][1] ~= copies.ds_0[1][1] then report("differing copy", nil, "%s on ds_0 and %s", name, source) end
  end
end

local function check(ops, cluster, report)
  compare_copies(cluster, "setting", report)
  compare_copies(cluster, "trace", report)
  local position, found, updates = {}, {}, {}
  for i, id in ipairs(history.numbers(cluster:query("SELECT seen::text FROM setting WHERE id = 0")[1].seen)) do
    position[id], found[id] = i, (found[id] or 0) + 1
  end
  for _, op in ipairs(ops) do
    if op.name == "update copies" then
      history.check_write(op, found[op.id] or 0, 1, report)
      updates[#updates + 1] = position[op.id] and op
    end
    for _, write in ipairs(op.length and updates or {}) do
      if history.precedes(write, op) and op.length < position[write.id] then
        report("stale read", op, "update %d was not there", write.id)
        break
      end
    end
  end
end

return {
  broadcast = { "setting", "trace" },
  setup = {
    "CREATE TABLE setting (id int PRIMARY KEY, value int, seen int[])",
    "CREATE TABLE trace (id int PRIMARY KEY, total bigint)",
    "INSERT INTO setting VALUES (0, 1, '{}')",
  },
  operations = {
    { name = "update copies", weight = 12, run = update },
    { name = "upsert into copies", weight = 12, run = upsert },
    { name = "delete from copies", weight = 4, run = delete },
    { name = "trace copies", weight = 6, run = trace },
    { name = "read a copy", weight = 10, run = read },
  },
  check = check,
}
