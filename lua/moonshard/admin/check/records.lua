-- Compares the rules with what the data sources remember, as a table's first use would. It writes nothing.
local control_connection = require "moonshard.pg.control_connection"
local description = require "moonshard.exec.record.description"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local guards = require "moonshard.exec.record.guard"
local records = require "moonshard.admin.records"
local replica = require "moonshard.exec.record.replica"
local store = require "moonshard.exec.record.store"

local function read(dispatcher)
  local answer = records.read(dispatcher)
  answer.may_write = store.may_write(dispatcher, answer.database)
  return answer
end

local function check_sources(engine, report)
  local answers, owner = {}, {}
  -- A source that cannot be reached has been reported with its settings.
  local function attempt(source, fn)
    local ok, answer = pcall(control_connection.run, source, engine.pools.host, fn)
    if ok then return answer end
    local _, message, sqlstate = errors.report(answer)
    if sqlstate == "42501" then report("error", message) end
  end
  for _, source in ipairs(engine.rules.sources) do
    local answer = attempt(source, read)
    local database = answer and answer.database
    if database then
      local place = database.instance .. " " .. (database.search_path[1] or "")
      if owner[place] then report("error", ('"%s" and "%s" are one database'):format(owner[place], source.name)) end
      answers[#answers + 1], owner[place] = answer, source.name
      if not (answer.may_write or database.read_only or answer.stored[1]) and engine.rules.sources[2] then
        report("warning", ('"%s" cannot record the rules, so only a sample of rows guards against a slip in them; run '
          .. "`moonshard adopt` as the owner, or have an administrator run: %s"):format(source.name,
          store.setup_sql(database)))
      end
    end
    for _, member in ipairs(source.group and source.group.replicas or {}) do
      local found = attempt(member, store.identify)
      local mismatch = found and replica.mismatch(found, database, source.name)
      if mismatch then report("error", ('data source "%s": %s'):format(member.name, mismatch)) end
    end
  end
  return answers
end

---@param engine moonshard.Engine
---@return { severity: string, line: integer?, message: string }[]
return function(engine)
  local rules, findings, told = engine.rules, {}, {}
  local function report(severity, message, line)
    if not told[message] then findings[#findings + 1] = { severity = severity, message = message, line = line } end
    told[message] = true
  end
  local guard, dispatcher = guards.new(rules, engine.pools, engine.schema_cache), dispatchers.new(engine.pools)
  guard.is_dry_run = true
  for _, each in ipairs(records.tables(rules, check_sources(engine, report))) do
    local stored = each.left_out
    local is_split = stored and (stored.record.members[2] or #stored.standing > 1 or stored.standing[1] ~= stored.name)
    if stored and is_split and not each.is_foreign then
      report("error", ('table "%s.%s" is %s, but these rules leave it out: restore its rule, or drop the table')
        :format(stored.schema, stored.name, description.text(stored.record)))
    elseif not stored then
      local ok, failure = pcall(guard.check, guard, dispatcher, each.logical, each.schema)
      if not ok then report("error", (select(2, errors.report(failure))), rules:line(each.logical)) end
    end
  end
  return findings
end
