-- The history checker's judgement, on made-up histories with anomalies that a real run should never have.
local function anomalies(workload, ops, answers)
  local function answer(_, sql)
    for pattern, rows in pairs(answers) do
      if sql:find(pattern) then return rows end
    end
  end
  local kinds = {}
  require("spec.stress.history.workloads." .. workload)
    .check(ops, { query = answer, on_each = answer }, function(kind) kinds[#kinds + 1] = kind end)
  return kinds
end

describe("the history checker", function()
  -- Transfer 1 moves 2 from account 0 to account 1, between the times 10 and 20.
  local function transfer(outcome) return { id = 1, name = "transfer", started = 10, ended = 20, outcome = outcome } end
  local function read(started, ...) return { id = 2, name = "read", started = started, views = { { ... } } } end
  local function unchanged(id) return { id = id, balance = 0, length = 0, seen = "{}" } end
  local paid, received = { id = 0, balance = -2, length = 1, seen = "{1}" }, { id = 1, balance = 2, seen = "{1}" }
  local applied = { account = { paid, received } }

  it("lets a read see a transfer or not until that is acknowledged", function()
    assert.same({}, anomalies("transfers", { transfer "ok", read(15, unchanged(0), unchanged(1)) }, applied))
    assert.same({}, anomalies("transfers", { transfer "08007", read(25, paid) }, applied))
    assert.same({ "stale read" }, anomalies("transfers", { transfer "ok", read(25, unchanged(1)) }, applied))
  end)

  it("finds a read that sees half a transfer", function()
    assert.same({ "torn read" }, anomalies("transfers", { transfer "ok", read(15, paid, unchanged(1)) }, applied))
  end)

  it("finds writes that are lost, partial, or applied though they failed", function()
    local function judged(outcome, ...) return anomalies("transfers", { transfer(outcome) }, { account = { ... } }) end
    assert.same({ "lost write" }, judged("ok", unchanged(0), unchanged(1)))
    assert.same({ "partial write" }, judged(nil, paid, unchanged(1)))
    assert.same({ "failed write applied" }, judged("08006", paid, received))
  end)

  it("finds copies that differ", function()
    assert.same({ "differing copy" }, anomalies("broadcast", {}, {
      ["md5.*setting"] = { ds_0 = { { "a" } }, ds_1 = { { "b" } } },
      ["md5.*trace"] = { ds_0 = { { "c" } }, ds_1 = { { "c" } } },
      ["seen::text"] = { { seen = "{}" } },
    }))
  end)

  it("finds a write that missed a moving row, and a count that saw one twice", function()
    local ops = { { id = 1, label = 3, found = 0, outcome = "ok" }, { id = 2, total = 13, labels = 12 } }
    assert.same({ "missed row", "torn move" }, anomalies("moves", ops, { writes = {} }))
  end)

  it("finds a unique value that is stored twice, or refused though it is free, or not found", function()
    local ops = {
      { id = 1, email = "a", outcome = "ok", ended = 1 }, { id = 3, email = "b", outcome = "23505" },
      { id = 4, name = "find by address", email = "a", outcome = "ok", started = 2 },
    }
    assert.same({ "duplicate key", "false conflict", "stale read" },
      anomalies("unique", ops, { member = { { id = 1, email = "a" }, { id = 2, email = "a" } } }))
  end)

  it("finds a job that was claimed twice, and a claim that got none", function()
    local claims = { { id = 1, job = 7 }, { id = 2, job = 7 }, { id = 3 } }
    for _, claim in ipairs(claims) do claim.outcome = "ok" end
    local jobs = { { id = 7, claims = "{1,2}" } }
    assert.same({ "double claim", "empty claim" }, anomalies("queue", claims, { job = jobs }))
  end)
end)
