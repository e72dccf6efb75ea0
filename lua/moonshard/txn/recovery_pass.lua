-- One pass of recovery: ends the prepared transactions that a commit left behind, then deletes old decision rows.
local control_connection = require "moonshard.pg.control_connection"
local decisions = require "moonshard.txn.decisions"
local errors = require "moonshard.util.errors"

local pass = {}

local PAGE_ROWS = 2000
local LOWEST_ID = "00000000-0000-0000-0000-000000000000"
-- A live coordinator or another recoverer is at work on the same row.
local CONTENDED = { ["55P03"] = true, ["40P01"] = true, ["55000"] = true }

-- The third column says whether it holds an advisory lock, on the source that is marked for users' advisory locks.
local PREPARED = [[
  SELECT gid, owner = current_user OR current_setting('is_superuser')::bool,
    EXISTS (SELECT FROM pg_class WHERE relname = 'lock_source_v1')
      AND EXISTS (SELECT FROM pg_locks own JOIN pg_locks held USING (virtualtransaction)
        WHERE own.transactionid = transaction AND own.pid IS NULL AND held.locktype = 'advisory')
  FROM pg_prepared_xacts
  WHERE database = current_database() AND starts_with(gid, $1) ORDER BY prepared]]

---@class moonshard.RecoveryReport
---@field committed integer prepared transactions that this pass committed
---@field rolled_back integer
---@field pending integer those whose commit is still running, or that need a source that failed
---@field foreign integer those of another role or format, or that no source in these rules decides
---@field cleaned integer decision rows deleted
---@field failures { source: string, message: string, sqlstate: string }[] in the order of the rules

---@class moonshard.RecoverySite
---@field source moonshard.Source
---@field control? moonshard.ControlConnection
---@field facts? moonshard.CommitFacts nil if it was not reached
---@field prepared? any[][] nil if the last listing failed
---@field failure? moonshard.Error
---@field page? any[][] decision rows
---@field after? string where the next page starts

---@class moonshard.RecoveryPass
---@field host moonshard.Host
---@field sites moonshard.RecoverySite[]
---@field report moonshard.RecoveryReport
---@field lock_seconds number
---@field is_live? fun(id: string): boolean
---@field stopped boolean
---@field keeps_decisions? boolean it deletes no decision rows
local Pass = {}
Pass.__index = Pass

---@param sources moonshard.Source[]
---@param host moonshard.Host
---@param lock_seconds number how long to wait for each commit that is still running
---@param is_live? fun(id: string): boolean true for a transaction that need not be asked about yet
---@return moonshard.RecoveryPass
function pass.new(sources, host, lock_seconds, is_live)
  local sites = {}
  for i, source in ipairs(sources) do sites[i] = { source = source } end
  return setmetatable({
    host = host, sites = sites, lock_seconds = lock_seconds, is_live = is_live, stopped = false,
    report = { committed = 0, rolled_back = 0, pending = 0, foreign = 0, cleaned = 0, failures = {} },
  }, Pass)
end

---Notes a source's failure and goes on, since the others can still be helped.
local function try(site, fn, ...)
  local ok, outcome = pcall(fn, ...)
  if ok then return true, outcome end
  if not errors.is(outcome) then error(outcome, 0) end
  if not (site.facts and CONTENDED[outcome.sqlstate]) then site.failure = site.failure or outcome end
  return false
end

local function at_every_site(self, fn)
  local tasks, fault = {}, nil
  for i, site in ipairs(self.sites) do tasks[i] = self.host.spawn(try, site, fn, site, self) end
  for _, task in ipairs(tasks) do
    local ok, caught = self.host.wait(task)
    if not ok then fault = caught end
  end
  if fault then error(fault, 0) end
end

local function list_prepared(site)
  site.prepared = nil
  if site.facts then site.prepared = site.control:query(PREPARED, { decisions.GID_PREFIX }).rows end
end

local function reach(site, self)
  site.control = control_connection.open(site.source, self.host)
  site.control.lock_seconds = self.lock_seconds
  if self.stopped then return site.control:close() end
  site.facts = decisions.read_facts(site.control)
  list_prepared(site)
end

-- A physical copy of a server has the original's identity. So while the source with this name cannot be reached,
-- another source with the same identity must not answer for it.
local function is_unreached(self, label)
  for _, site in ipairs(self.sites) do
    if not site.prepared and decisions.label(site.source.name) == label then return true end
  end
  return false
end

---@return "committed"|"rolled_back"|"pending"|"foreign"
local function verdict_on(self, id, identity, label)
  if self.is_live and self.is_live(id) then return "pending" end
  local verdict, unsure, all_reached = nil, is_unreached(self, label), true
  for _, site in ipairs(self.sites) do
    all_reached = all_reached and site.facts ~= nil
    if site.facts and site.facts.identity == identity then
      local asked, committed = try(site, decisions.is_committed, site.control, site.facts, id)
      if committed then return "committed" end
      verdict, unsure = "rolled_back", unsure or not asked
    end
  end
  if unsure then return "pending" end
  return verdict or all_reached and "foreign" or "pending"
end

---@param except_gid? string a branch that does not count
---@return string[] ids of the rows whose every participant was reached and holds nothing of the transaction
local function finished_ids(self, rows, except_gid)
  local reached, prepared, finished = {}, {}, {}
  for _, site in ipairs(self.sites) do
    if site.prepared then reached[site.facts.database] = true end
    for _, row in ipairs(site.prepared or {}) do
      if row[1] ~= except_gid then prepared[decisions.read_gid(row[1]) or ""] = true end
    end
  end
  for _, row in ipairs(rows) do
    local is_finished = not prepared[row[1]]
    for participant in row[2]:gmatch "%S+" do
      local database, label = decisions.read_participant(participant)
      is_finished = is_finished and reached[database] and not is_unreached(self, label)
    end
    if is_finished then finished[#finished + 1] = row[1] end
  end
  return finished
end

local function is_last_branch(self, gid, id, identity)
  at_every_site(self, list_prepared)
  for _, site in ipairs(self.sites) do
    if site.facts and site.facts.identity == identity then
      local ok, found = try(site, site.control.query, site.control, site.facts.sql.participants, { id })
      if ok and found and finished_ids(self, found.rows, gid)[1] then return true end
    end
  end
  return false
end

-- The next holder of an advisory lock must see all that the last one wrote, so a branch that has one commits last.
local function branches_in_order(self)
  local branches, lock_holders = {}, {}
  for _, site in ipairs(self.sites) do
    for _, row in ipairs(site.prepared or {}) do
      local branch = { site = site, gid = row[1], may_end = row[2] == "t", holds_lock = row[3] == "t" }
      table.insert(branch.holds_lock and lock_holders or branches, branch)
    end
  end
  return table.move(lock_holders, 1, #lock_holders, #branches + 1, branches)
end

local function resolve(self)
  local report, seen, verdicts = self.report, {}, {}
  for _, branch in ipairs(branches_in_order(self)) do
    local site, gid, verdict = branch.site, branch.gid, "foreign"
    local id, identity, label = decisions.read_gid(gid)
    if id and branch.may_end then
      verdict = verdicts[id] or verdict_on(self, id, identity, label)
      verdicts[id] = verdict
    end
    if verdict == "committed" and branch.holds_lock and not is_last_branch(self, gid, id, identity) then
      verdict = "pending"
    end
    if verdict == "committed" or verdict == "rolled_back" then
      local ok, ended = try(site, site.control.finish, site.control, gid, verdict == "committed")
      if not ok then verdict = "pending" elseif not ended then seen[gid] = true end
    end
    -- Two sources may be one database.
    if not seen[gid] then report[verdict] = report[verdict] + 1 end
    seen[gid] = true
  end
end

local function read_page(site)
  site.page = nil
  if not site.after then return end
  local after = site.after
  site.after = nil
  site.page = site.control:query(site.facts.sql.page, { after, PAGE_ROWS }).rows
  site.after = site.page[PAGE_ROWS] and site.page[PAGE_ROWS][1]
end

local function delete_finished(site, self)
  local finished = finished_ids(self, site.page or {})
  if not finished[1] then return end
  local count = site.control:query(site.facts.sql.delete, { finished }).count
  self.report.cleaned = self.report.cleaned + count
end

local function any_site(self, test)
  for _, site in ipairs(self.sites) do
    if test(site) then return true end
  end
  return false
end

-- The rows are read first: one that is visible has all its branches prepared, so a later listing misses none.
local function clean(self)
  for _, site in ipairs(self.sites) do site.after = site.facts and site.facts.identity and LOWEST_ID end
  while any_site(self, function(site) return site.after end) do
    at_every_site(self, read_page)
    if not any_site(self, function(site) return site.page and site.page[1] end) then return end
    at_every_site(self, list_prepared)
    at_every_site(self, delete_finished)
  end
end

local function work(self)
  at_every_site(self, reach)
  resolve(self)
  if not self.keeps_decisions then clean(self) end
end

---Closes the connections, so that a pass that is still running soon ends.
function Pass:stop()
  self.stopped = true
  for _, site in ipairs(self.sites) do
    if site.control then site.control:close() end
  end
end

---@return moonshard.RecoveryReport
function Pass:run()
  local ok, fault = pcall(work, self)
  self:stop()
  if not ok then error(fault, 0) end
  for _, site in ipairs(self.sites) do
    local name, failure = site.source.name, site.failure
    if failure then
      if site.facts then decisions.explain(failure, name, site.facts) end
      local message = failure.message:find '^data source "' and failure.message
        or ('data source "%s": %s'):format(name, failure.message)
      table.insert(self.report.failures, { source = name, message = message, sqlstate = failure.sqlstate })
    end
  end
  return self.report
end

return pass
