-- Transfers between accounts, beside reads of many forms.
--
-- A transfer appends its id to the list `seen` of each account that it changes, and a read notes the lists' lengths.
-- Lists only grow, so the final lists tell exactly which transfers each read saw in each account.
local history = require "spec.stress.history.history"

-- Accounts 0 to 5 are changed by single statements, and 6 to 11 one at a time in the order of their ids. Each group
-- has one row on each node, so one PostgreSQL would never deadlock. Idle accounts give a stream several batches.
local GROUP, ACTIVE, ALL = 6, 12, 1800

local COLUMNS = "id, balance, cardinality(seen) AS length"
local SCAN = ("SELECT %s FROM account WHERE id < %d"):format(COLUMNS, ACTIVE)
local TOTAL = ("SELECT sum(balance) AS total FROM account WHERE id < %d"):format(ACTIVE)
local CHANGE = "UPDATE account SET seen = seen || $1::int, balance = balance + "

local function two_accounts(client, first)
  local a = client.random(GROUP) - 1
  local b = (a + client.random(GROUP - 1)) % GROUP
  return first + math.min(a, b), first + math.max(a, b)
end

-- A view is what one snapshot showed: a list of { id, balance, length } and { total }.
local function new_view(op)
  op.views = op.views or {}
  table.insert(op.views, {})
  return op.views[#op.views]
end

local function note(view, row)
  if (row.id or 0) >= ACTIVE then return end
  view[#view + 1] = { id = row.id, balance = row.balance, length = row.length, total = row.total }
end

local function reading(sql, count)
  return function(client, view)
    local rows = client:query(sql)
    assert(#rows == count, ("%d rows from %s"):format(#rows, sql))
    for _, row in ipairs(rows) do note(view, row) end
  end
end

local READS = {
  scan = reading(SCAN, ACTIVE),
  sorted = reading(SCAN .. " ORDER BY balance, id LIMIT 100", ACTIVE),
  sum = reading(TOTAL, 1),
  subquery = reading(("SELECT %s, (%s) AS total FROM account WHERE id < %d"):format(COLUMNS, TOTAL, ACTIVE), ACTIVE),
  join = reading(([[SELECT a.id, a.balance, cardinality(b.seen) AS length
    FROM account a JOIN account b ON b.alias = a.id WHERE a.id < %d AND b.id < %d]]):format(ACTIVE, ACTIVE), ACTIVE),
  copy = reading(("INSERT INTO report SELECT %s FROM account WHERE id < %d RETURNING id, balance, length")
    :format(COLUMNS, ACTIVE), ACTIVE),
  pair = function(client, view)
    local sql = ("SELECT %s FROM account WHERE id IN ($1, $2)"):format(COLUMNS)
    for _, row in ipairs(client:query(sql, two_accounts(client, client.random { 0, GROUP }))) do note(view, row) end
  end,
  point = function(client, view)
    note(view, client:query(("SELECT %s FROM account WHERE id = $1"):format(COLUMNS), client.random(ACTIVE) - 1)[1])
  end,
  stream = function(client, view)
    local count = 0
    for row in client.session:rows(("SELECT %s FROM account ORDER BY id DESC"):format(COLUMNS)) do
      count = count + 1
      note(view, row)
    end
    assert(count == ALL, count .. " rows were streamed")
  end,
}
local FORMS = { "scan", "sorted", "sum", "subquery", "join", "copy", "pair", "pair", "point", "point", "stream" }

local function reader(isolation, statements)
  return function(client, op)
    client:transaction(isolation, function()
      local view
      for _ = 1, statements do
        local form = client.random(FORMS)
        op.form = op.form and op.form .. ", " .. form or form
        view = isolation == "REPEATABLE READ" and view or new_view(op)
        READS[form](client, view)
      end
    end)
  end
end

local function amount_of(id)
  return id % 97 + 1
end

-- The account with the lower id pays.
local function transfer_at_once(client, op)
  client:query(CHANGE .. "CASE id WHEN $3 THEN -$2::int ELSE $2 END WHERE id IN ($3, $4)",
    op.id, amount_of(op.id), two_accounts(client, 0))
end

local function transfer_in_steps(client, op)
  local payer, payee = two_accounts(client, GROUP)
  client:transaction("READ COMMITTED", function()
    client:query(CHANGE .. "$3 WHERE id = $2", op.id, payer, -amount_of(op.id))
    client:query(CHANGE .. "$3 WHERE id = $2", op.id, payee, amount_of(op.id))
    if client.random(3) == 1 then READS.sum(client, new_view(op)) end
  end)
end

-- Returns each transfer's { account, position } pairs, and each account's balance after each length of its list.
local function replay(cluster, report)
  local places, balances = {}, {}
  for _, row in ipairs(cluster:query("SELECT id, balance, seen::text FROM account WHERE id < " .. ACTIVE
    .. " ORDER BY id")) do
    local running, seen = { [0] = 0 }, history.numbers(row.seen)
    for position, id in ipairs(seen) do
      running[position] = running[position - 1] + (places[id] and 1 or -1) * amount_of(id)
      places[id] = places[id] or {}
      table.insert(places[id], { account = row.id, position = position })
    end
    if running[#seen] ~= row.balance then report("lost write", nil, "account %d has %d", row.id, row.balance) end
    balances[row.id] = running
  end
  return places, balances
end

-- Returns the first anomaly of a view, as its kind and a description.
local function judge(view, read, transfers, places, balances)
  local lengths = {}
  for _, row in ipairs(view) do
    if row.total and row.total ~= 0 then return "torn read", "the total was " .. row.total end
    if row.id then
      if (lengths[row.id] or row.length) ~= row.length then return "torn read", "account " .. row.id .. " changed" end
      if balances[row.id][row.length] ~= row.balance then
        return "torn read", ("account %d never had %d after %d transfers"):format(row.id, row.balance, row.length)
      end
      lengths[row.id] = row.length
    end
  end
  for _, transfer in ipairs(transfers) do
    local shown, hidden
    for _, place in ipairs(places[transfer.id] or {}) do
      local length = lengths[place.account]
      if length and length >= place.position then shown = place.account elseif length then hidden = place.account end
    end
    if shown and hidden then
      return "torn read", ("transfer %d was in account %d, and not in %d"):format(transfer.id, shown, hidden)
    elseif hidden and history.precedes(transfer, read) then
      return "stale read", ("transfer %d, acknowledged %.3f s before, was not in account %d"):format(
        transfer.id, read.started - transfer.ended, hidden)
    end
  end
end

local function check(ops, cluster, report)
  local places, balances = replay(cluster, report)
  local transfers = {}
  for _, op in ipairs(ops) do
    if op.name:find "^transfer" then
      transfers[#transfers + 1] = op
      history.check_write(op, #(places[op.id] or {}), 2, report)
    end
  end
  for _, op in ipairs(ops) do
    for _, view in ipairs(op.views or {}) do
      local kind, description = judge(view, op, transfers, places, balances)
      if kind then report(kind, op, "%s", description) end
    end
  end
end

return {
  sharded = { "account", "report" },
  setup = {
    "CREATE TABLE account (id int PRIMARY KEY, alias int, balance int, seen int[])",
    "CREATE TABLE report (id int, balance int, length int)",
    ("INSERT INTO account SELECT g, g, 0, '{}'::int[] FROM generate_series(0, %d) g"):format(ALL - 1),
  },
  operations = {
    { name = "transfer at once", weight = 40, run = transfer_at_once },
    { name = "transfer in steps", weight = 40, run = transfer_in_steps },
    { name = "read", weight = 50, run = reader(nil, 1) },
    { name = "read committed", weight = 20, run = reader("READ COMMITTED", 2) },
    { name = "repeatable read", weight = 20, run = reader("REPEATABLE READ", 3), may_fail = { ["40001"] = true } },
  },
  check = check,
}
