-- Runs the text of one `pg:query`, which may hold several statements, and words its failure as pgmoon does.
local error_position = require "moonshard.server.error_position"
local errors = require "moonshard.util.errors"
local multi_statement = require "moonshard.server.multi_statement"
local results = require "moonshard.pgmoon.results"
local transaction = require "moonshard.server.transaction"

local query = {}

---@class moonshard.pgmoon.Progress
---@field text string the statement at hand
---@field text_before string what precedes it
---@field [integer] table|true the results so far

---@param severity string
---@param report { message: string, detail?: string } a failure or a notice
---@param position? integer
---@return string text such as `ERROR: relation "t" does not exist (15)`
function query.describe(severity, report, position)
  return ("%s: %s%s%s"):format(severity, report.message, position and (" (%d)"):format(position) or "",
    report.detail and "\n" .. report.detail or "")
end

local function run_several(progress, client, session)
  for statement, text_before, is_last in multi_statement.each(session, progress.text) do
    progress.text, progress.text_before = statement, text_before
    local answer = results.of(client, session, statement)
    -- The commit may fail, so the last statement is complete only after it.
    if is_last then transaction.commit_implicit(session) end
    progress[#progress + 1] = answer
  end
end

local function run(progress, client, session, params, types)
  if multi_statement.has_several(progress.text) then
    if params then errors.raise("syntax", "cannot insert multiple commands into a prepared statement") end
    return run_several(progress, client, session)
  end
  progress[1] = results.of(client, session, progress.text, params, types)
end

---@param client moonshard.pgmoon.Client
---@param session moonshard.Session
---@param sql string
---@param params? any[]
---@param types? table<integer, integer>
---@return table|true|nil result a list of them if several statements have run
---@return integer count of those that have run
---@return any failure one of the engine's errors, or whatever a deserializer raised
---@return integer? position of that failure in `sql`
function query.run(client, session, sql, params, types)
  local progress = { text = sql, text_before = "" } ---@type moonshard.pgmoon.Progress
  local ok, failure = pcall(run, progress, client, session, params, types)
  local answer, position = progress[1], nil
  if not ok then
    transaction.abort(session)
    position = errors.is(failure) and error_position(failure --[[@as any]], progress.text, progress.text_before) or nil
  end
  if progress[2] then
    answer = {}
    for i, each in ipairs(progress) do answer[i] = each end
  end
  return answer, #progress, not ok and (failure or "a deserializer failed") or nil, position
end

return query
