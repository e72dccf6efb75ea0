-- Clients race to store the same unique e-mail addresses in rows that belong on different nodes.
-- No row is ever deleted, so each address ends with one owner, and whoever was turned away must have met that one.
local history = require "spec.stress.history.history"
local host = require "moonshard.standalone.host"

local ADDRESSES_PER_SECOND = 10
local TAKEN = { ["23505"] = true }

-- All processes share the clock, so they want the same few addresses at the same time.
local function wanted_address(client)
  return ("user%d"):format(math.floor(host.now() * ADDRESSES_PER_SECOND) - client.random(3))
end

local function check(name, ops, cluster, report)
  local owner_of, found, stored_by = {}, {}, {}
  for _, row in ipairs(cluster:query("SELECT id, email FROM " .. name)) do
    local other = owner_of[row.email]
    if other then report("duplicate key", nil, "rows %d and %d have %s", other, row.id, row.email) end
    owner_of[row.email], found[row.id] = row.id, (found[row.id] or 0) + 1
  end
  for _, op in ipairs(ops) do
    if found[op.id] and op.outcome == "ok" then stored_by[op.email] = op end
  end
  for _, op in ipairs(ops) do
    if op.name == "find by address" then
      local write = op.outcome == "ok" and stored_by[op.email]
      if write and history.precedes(write, op) and op.owner ~= write.id then
        report("stale read", op, "row %d has %s, and was not found", write.id, op.email)
      end
    elseif op.is_skipped or TAKEN[op.outcome] then
      if (owner_of[op.email] or op.id) == op.id then report("false conflict", op, "no other row has %s", op.email) end
    else
      history.check_write(op, found[op.id] or 0, 1, report)
    end
  end
end

-- Returns a workload on a table of that name.
return function(name)
  local insert = ("INSERT INTO %s VALUES ($1, $2)"):format(name)

  local function sign_up(client, op)
    op.email, op.form = wanted_address(client), client.random { "alone", "READ COMMITTED", "REPEATABLE READ" }
    client:transaction(op.form ~= "alone" and op.form, function() client:query(insert, op.id, op.email) end)
  end

  local function sign_up_if_free(client, op)
    op.email = wanted_address(client)
    op.is_skipped = not client:query(insert .. " ON CONFLICT (email) DO NOTHING RETURNING id", op.id, op.email)[1]
  end

  local function find(client, op)
    op.email = wanted_address(client)
    op.owner = (client:query(("SELECT id FROM %s WHERE email = $1"):format(name), op.email)[1] or {}).id
  end

  return {
    sharded = { name },
    setup = { ("CREATE TABLE %s (id int PRIMARY KEY, email text UNIQUE)"):format(name) },
    operations = {
      { name = "sign up", weight = 12, run = sign_up, may_fail = TAKEN },
      { name = "sign up if free", weight = 6, run = sign_up_if_free },
      { name = "find by address", weight = 6, run = find },
    },
    check = function(...) check(name, ...) end,
  }
end
