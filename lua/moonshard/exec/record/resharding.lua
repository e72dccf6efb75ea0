-- What `moonshard reshard` writes for the engines to follow: the announcement, and its end.
-- exec/record/fence.lua is the engines' side.
local all = require("moonshard.util.collections").all
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local fingerprint = require "moonshard.topology.fingerprint"
local json = require "cjson"
local metadata = require "moonshard.pg.metadata"
local names = require "moonshard.topology.names"
local random = require "moonshard.ffi.random"
local reshard_store = require "moonshard.exec.record.reshard_store"
local trust = require "moonshard.exec.trust"

local resharding = {}

local POLL_SECONDS = 0.05
local DUPLICATE_TABLE, DUPLICATE_KEY = "42P07", "23505"

-- The statements that may have been sent before their engine saw the announcement. Another role's statement shows
-- only while it waits for a lock.
local UNFENCED = [[
SELECT a.pid || '/' || own.virtualxid FROM pg_stat_activity a
JOIN pg_locks own ON own.pid = a.pid AND own.locktype = 'virtualxid' AND own.granted
WHERE a.datname = current_database() AND a.pid <> pg_backend_pid() AND coalesce(
  a.backend_type = 'client backend' AND a.state = 'active' AND a.query_start < now() - $1::float8 * interval '1 s',
  a.pid IN (SELECT pid FROM pg_locks WHERE NOT granted))]]

local function on_source(pools, source, fn, ...)
  return control_connection.run(source, pools.host, fn, ...)
end

local function key_of(each)
  return names.key(each.schema, each.name)
end

-- The rules may have been edited since. A table that the record does not list would be moved with no fence.
local function is_ours(rules, recorded)
  local is_listed = {}
  for _, each in ipairs(recorded.tables) do
    if each.from ~= fingerprint.in_rules(rules.previous, each) or each.to ~= fingerprint.in_rules(rules, each) then
      return false
    end
    is_listed[key_of(each)] = true
  end
  return all(fingerprint.changed(rules.previous, rules), function(each) return is_listed[key_of(each)] end)
end

local function check_ours(rules, announced, source)
  if is_ours(rules, announced) then return end
  errors.raise("wrong_state", 'data source "%s" is being resharded to other rules: finish or abandon that with the '
    .. "files that began it", source.name)
end

---@param pools moonshard.Pools
---@param rules moonshard.Rules with `previous`
---@return "none"|"announced"|"switched" status "announced" or "switched" if any data source says so
---@return string? id
function resharding.status(pools, rules)
  local previous, lists = assert(rules.previous), {}
  for i, source in ipairs(rules.all_sources) do
    lists[i] = on_source(pools, source, reshard_store.read)
    local done = reshard_store.switch_from(lists[i], function(each) return fingerprint.in_rules(previous, each) end)
    if done and not is_ours(rules, done) then
      errors.raise("wrong_state", "the previous rules have been resharded already, to other rules than these: name "
        .. "the rules that are in force as `previous`")
    end
    if done then return "switched", done.id end
  end
  local id
  for i, source in ipairs(rules.all_sources) do
    local announced = reshard_store.announced(lists[i])
    if announced then check_ours(rules, announced, source) end
    id = id or announced and announced.id
  end
  return id and "announced" or "none", id
end

local function entries(rules, tables)
  local list, seen = {}, {}
  for _, group in ipairs { tables, fingerprint.changed(rules.previous, rules) } do
    for _, each in ipairs(group) do
      local entry = { schema = each.schema, name = each.name }
      entry.from, entry.to = fingerprint.in_rules(rules.previous, each), fingerprint.in_rules(rules, each)
      local key = key_of(each)
      if not seen[key] then list[#list + 1], seen[key] = entry, true end
    end
  end
  return list
end

---@return moonshard.Resharding found the announced one or, if another run has got that far, the switched one
local function announce_on(control, id, tables)
  local location = metadata.create(control, reshard_store.TABLE)
  metadata.create(control, reshard_store.ENTER)
  local function find()
    for _, each in ipairs(reshard_store.read(control, location)) do
      if each.id == id or each.state == "announced" then return each end
    end
  end
  local found = find()
  if found then return found end
  local fence = location.schema .. "." .. reshard_store.FENCE
  local ok, failure = errors.try(control.batch, control, {
    { ("CREATE TABLE %s ()"):format(fence) }, { ("GRANT SELECT ON %s TO PUBLIC"):format(fence) },
    { ("INSERT INTO %s VALUES ($1, 'announced', $2, clock_timestamp())"):format(location.table),
      { id, json.encode(tables) } },
  })
  if ok or failure.sqlstate == DUPLICATE_TABLE or failure.sqlstate == DUPLICATE_KEY then found = find() end
  return found or error(ok and errors.new(errors.sqlstate.wrong_state, "the resharding was abandoned") or failure, 0)
end

---Has engines pass the fence before each statement on the tables, and refuse DDL on them. It may be called again.
---@param pools moonshard.Pools
---@param rules moonshard.Rules with `previous`
---@param tables moonshard.TableName[] those whose rule has changed are added
---@return string id
function resharding.announce(pools, rules, tables)
  local status, id = resharding.status(pools, rules)
  if status == "switched" then return assert(id) end
  local listed = entries(rules, tables)
  id = id or random.uuid(4, true)
  -- Of two runs, the one that is first on the first source gives the id.
  for _, source in ipairs(rules.all_sources) do
    local found = on_source(pools, source, announce_on, id, listed)
    check_ours(rules, found, source)
    id, listed = found.id, found.tables
  end
  return id
end

local function await_on(control)
  local announced = reshard_store.announced(reshard_store.read(control))
  if not announced then return end
  local host = control.host
  local seen_at = host.now() - announced.age + trust.NOTICE_SECONDS
  host.sleep(math.max(seen_at - host.now(), 0))
  local awaited
  repeat
    if awaited then host.sleep(POLL_SECONDS) end
    local left = {}
    for _, row in ipairs(control:read(UNFENCED, { host.now() - seen_at }).rows) do
      left[row[1]] = (not awaited or awaited[row[1]]) or nil
    end
    awaited = left
  until not next(awaited)
end

---Returns once every statement that can still reach the tables passes the fence first. Call it before the switch.
---@param pools moonshard.Pools
---@param rules moonshard.Rules with `previous`
function resharding.await_engines(pools, rules)
  for _, source in ipairs(rules.all_sources) do on_source(pools, source, await_on) end
end

local function abandon_on(control, rules)
  local announced = reshard_store.announced(reshard_store.read(control))
  if not announced then return end
  check_ours(rules, announced, control.source)
  local schema = announced.schema
  -- The fence first, as the switch takes it. If a switch has dropped it meanwhile, this fails.
  control:batch {
    { ("DROP TABLE %s.%s"):format(schema, reshard_store.FENCE) },
    { ("DELETE FROM %s.%s WHERE state = 'announced'"):format(schema, reshard_store.TABLE.name) },
  }
end

---Takes the announcement back. It may be called again.
---@param pools moonshard.Pools
---@param rules moonshard.Rules with `previous`
function resharding.abandon(pools, rules)
  if resharding.status(pools, rules) == "switched" then
    errors.raise("wrong_state", "the switch has happened: to go back, reshard to the old rules")
  end
  for _, source in ipairs(rules.all_sources) do on_source(pools, source, abandon_on, rules) end
end

local function forget_on(control)
  local location = metadata.find(control, reshard_store.TABLE)
  if not location.oid then return end
  metadata.query(control, reshard_store.TABLE, location, "DELETE FROM %s WHERE state = 'switched'")
end

---Engines know outdated rules by the names in them. So rules that give a switch's new default source an earlier one's
---name look outdated, although they are not. For such rules, this deletes the switches. It may be called again.
---@param pools moonshard.Pools
---@param rules moonshard.Rules with no `previous`
---@return boolean has_deleted
function resharding.forget_old_names(pools, rules)
  local home = rules.source_named[rules.default_source]
  local list = on_source(pools, home, reshard_store.read)
  local function own(each) return fingerprint.in_rules(rules, each) end
  if not (reshard_store.has_left_default(list, own) and reshard_store.became_default(list)) then return false end
  if reshard_store.announced(list) then
    errors.raise("wrong_state", "a resharding has begun: finish or abandon it before you rename data sources")
  end
  -- The default source is last, so that a run after a crash finds the same there.
  for _, source in ipairs(rules.sources) do
    if source ~= home then on_source(pools, source, forget_on) end
  end
  on_source(pools, home, forget_on)
  return true
end

return resharding
