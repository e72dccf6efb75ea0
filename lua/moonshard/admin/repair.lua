-- `verify --repair`: gathers the findings that have a remedy, and applies those in short transactions.
local Transaction = require "moonshard.admin.repair.transaction"
local collections = require "moonshard.util.collections"
local mend = require "moonshard.admin.repair.mend"
local move = require "moonshard.admin.repair.move"
local wording = require "moonshard.admin.wording"

---@class moonshard.Remedy
---@field table moonshard.Table
---@field schema? string where the table is, if neither its rule nor the search path says so
---@field subject string the row's key, for messages
---@field rows integer
---@field from? moonshard.DataNode of a row to move, like `to`
---@field to? moonshard.DataNode
---@field columns? string[] find a misplaced row, by `values`
---@field values? string[]
---@field key? string finds parted children or a broadcast row: see `scan.key_text`
---@field parent_link? moonshard.ParentLink of parted children
---@field versions? moonshard.RowVersion[] of a broadcast row

---Remedies that do the same to rows of one table.
---@class moonshard.RepairStep
---@field title string the table's name
---@field verb "move"|"copy"
---@field route string such as "from ds_0.t_0 to ds_1.t_1"
---@field rows integer
---@field remedies moonshard.Remedy[]

---@class moonshard.RepairOutput
---@field advance fun(rows: integer)
---@field note fun(title: string, label: "overwritten"|"left", text: string)

---@class moonshard.RepairPlan
---@field steps moonshard.RepairStep[]
---@field findings integer that it has a remedy for
---@field is_full? boolean further ones were left for another run
---@field private rules moonshard.Rules
---@field private trusted? string
---@field private step_named table<string, moonshard.RepairStep>
local Plan = {}
Plan.__index = Plan

-- Writers wait while a batch runs. The plan is held in memory.
local BATCH_FINDINGS, MOST_FINDINGS = 200, 200000

---@param rules moonshard.Rules
---@param trusted? string the data source whose version of a broadcast row wins
---@return moonshard.RepairPlan
function Plan.new(rules, trusted)
  return setmetatable({ rules = rules, trusted = trusted, steps = {}, step_named = {}, findings = 0 }, Plan)
end

---@private
---@param remedy moonshard.Remedy
---@return string
function Plan:route(remedy)
  if not remedy.versions then
    return ("from %s to %s"):format(wording.node(assert(remedy.from)), wording.node(assert(remedy.to)))
  end
  local right, lacking, differing = mend.choose(remedy.versions, self.rules, self.trusted), {}, {}
  for _, version in ipairs(remedy.versions) do
    local list = version.count < right.count and lacking or differing
    if version ~= right then table.move(version.sources, 1, #version.sources, #list + 1, list) end
  end
  local parts = { lacking[1] and "to " .. table.concat(lacking, ", ") }
  parts[#parts + 1] = differing[1] and "over the version on " .. table.concat(differing, ", ")
  return ("from %s %s"):format(right.sources[1], table.concat(parts, " and "))
end

local function title_of(remedy)
  return (remedy.schema and remedy.schema .. "." or "") .. wording.table(remedy.table)
end

---@param remedy moonshard.Remedy
---@param schema? string
function Plan:add(remedy, schema)
  remedy.schema = schema
  self.is_full = self.findings >= MOST_FINDINGS
  if self.is_full then return end
  local route, title = self:route(remedy), title_of(remedy)
  local name = title .. "\0" .. route
  local step = self.step_named[name]
  if not step then
    step = { title = title, verb = remedy.versions and "copy" or "move", route = route, rows = 0, remedies = {} }
    self.step_named[name], self.steps[#self.steps + 1] = step, step
  end
  self.findings, step.rows, step.remedies[#step.remedies + 1] = self.findings + 1, step.rows + remedy.rows, remedy
end

-- A bad value or a broken constraint may be one row's fault. Any other failure would meet every row.
local function may_be_one_rows_fault(failure)
  return failure.sqlstate:find "^2[23]"
end

---Applies a batch. If a row spoils it, each half is tried by itself.
---@private
function Plan:attempt(run, remedies)
  local done, failure = Transaction.run(run.engine, function(transaction)
    if remedies[1].versions then return { mend.rows(transaction, remedies, self.trusted) } end
    return { move(transaction, { remedies }), {} }
  end, nil, remedies[1].schema)
  if done then
    run.rows = run.rows + done[1]
    for _, text in ipairs(done[2]) do run.output.note(title_of(remedies[1]), "overwritten", text) end
  elseif not may_be_one_rows_fault(assert(failure)) then
    error(failure, 0)
  elseif remedies[2] then
    local half = math.floor(#remedies / 2)
    self:attempt(run, { unpack(remedies, 1, half) })
    self:attempt(run, { unpack(remedies, half + 1) })
  else
    table.insert(run.failed, { remedy = remedies[1], message = assert(failure).message })
  end
end

---Raises on a failure that is not one row's, such as a server that is down. What was repaired until then stays so.
---@param engine moonshard.Engine
---@param output moonshard.RepairOutput
---@return integer rows that were written
function Plan:apply(engine, output)
  local run = { engine = engine, output = output, rows = 0, failed = {} }
  for _, step in ipairs(self.steps) do
    for first = 1, #step.remedies, BATCH_FINDINGS do
      local batch = { unpack(step.remedies, first, math.min(first + BATCH_FINDINGS - 1, #step.remedies)) }
      self:attempt(run, batch)
      output.advance(#batch)
    end
  end
  -- A row may have lacked only one that it refers to, and that has been repaired since.
  local rows_before = 0
  while run.failed[1] and run.rows > rows_before do
    local again = collections.map(run.failed, function(each) return each.remedy end)
    rows_before, run.failed = run.rows, {}
    for _, remedy in ipairs(again) do self:attempt(run, { remedy }) end
  end
  for _, each in ipairs(run.failed) do
    output.note(title_of(each.remedy), "left", ("%s: %s"):format(each.remedy.subject, each.message))
  end
  return run.rows
end

return Plan
