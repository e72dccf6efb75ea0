-- Moves a tenant's rows together with its entry in the directory, or removes the entry, in one transaction.
local Placer = require "moonshard.admin.verify.placer"
local Transaction = require "moonshard.admin.repair.transaction"
local collections = require "moonshard.util.collections"
local directory = require "moonshard.topology.directory"
local directory_sql = require "moonshard.exec.directory.sql"
local errors = require "moonshard.util.errors"
local move = require "moonshard.admin.repair.move"
local quote = require "moonshard.sql.quote"
local reader = require "moonshard.exec.directory.reader"
local suggest = require "moonshard.util.suggest"

local tenants = {}

---@class moonshard.TenantChange
---@field from moonshard.Directory
---@field key string
---@field value? string nil removes the entry

-- Others queue behind a lock that we wait for, and one of them may hold the next that we need. So we give way before a
-- server would look for a deadlock, and try again.
local LOCK_TIMEOUT = "400ms"
-- Under heavy traffic the tables are never all free. A longer wait lets exec/locks/notices.lua hold new writers back.
local LONG_LOCK_TIMEOUT, LONG_EVERY = "3s", 3
local GAVE_WAY = { ["55P03"] = true, ["40P01"] = true, ["40001"] = true }
local FAMILY = { varchar = "text", int2 = "int8", int4 = "int8" }
local WAIT_SECONDS, PAUSE_SECONDS = 60, 0.4

local function directory_named(rules, name)
  local names = {}
  for i, each in ipairs(rules.directories or {}) do
    names[i] = (each.schema and each.schema .. "." or "") .. each.name
    if names[i] == name:lower() then return each end
  end
  error(errors.new(errors.sqlstate.undefined_table,
    ('no algorithm of the rules reads a directory "%s"%s'):format(name, suggest.advice(name, names))), 0)
end

---@return moonshard.SourceSql[]
local function entry_locks(rules, change)
  local texts, units = directory_sql.of(change.from), {}
  for _, source in ipairs(rules.source_names) do
    units[#units + 1] = { source = source, sql = texts.take, params = { change.key } }
    units[#units + 1] = { source = source, sql = directory_sql.TAKE_ALL_KEYS }
    -- A plain UPDATE would not conflict with the FOR KEY SHARE of a REPEATABLE READ writer.
    units[#units + 1] = { source = source, sql = texts.lock_entry, params = { change.key } }
  end
  return units
end

-- Repeats the locks, which are held already unless the entry was added while they were taken.
local function check_entry(transaction, change, locks)
  for _, unit in ipairs(locks) do
    local source = unit.source
    if not transaction:read(source, unit.sql, unit.params).rows[1] then
      errors.raise("bad_parameter", 'the directory "%s" has no entry for that key on data source "%s"',
        change.from.name, source)
    end
  end
end

local function write_entry(transaction, change)
  local texts = directory_sql.of(change.from)
  local logical = transaction.rules:table(change.from.schema, change.from.name)
  local statement = { sql = change.value and texts.update or texts.delete, params = { change.key, change.value } }
  for _, node in ipairs(logical.nodes) do transaction:write(logical, node, { statement }, 1) end
end

local function is_alike(column, other)
  return column and other and (FAMILY[column.type] or column.type) == (FAMILY[other.type] or other.type)
    and column.collation == other.collation
end

-- With DIRECTORY, a row's key is the entry's. Another algorithm may derive it, so all keys must be tried. So must those
-- of another type than the directory's: the citext entry 'Acme' also places the text 'ACME'.
local function own_column(transaction, logical, from)
  local entries = transaction:find(transaction.rules:table(from.schema, from.name))
  local key = entries and entries.column_named[from.key_column]
  for _, strategy in ipairs { logical.database or false, logical.table or false } do
    if strategy and strategy.directory == from and strategy.algorithm_type == "DIRECTORY" and not strategy.clear then
      local name = strategy.columns[1]
      return is_alike(key, transaction:lock(logical).column_named[name]) and name or nil
    end
  end
end

-- The distinct sharding keys of a node that may belong to the tenant.
local function keys_on(transaction, change, logical, placer, node, column)
  local cells = collections.map(placer.columns, function(name) return quote.name(name) .. "::text" end)
  return transaction:read(node.source, ("SELECT DISTINCT %s FROM %s%s"):format(table.concat(cells, ", "),
    Transaction.name(logical, node), column and " WHERE " .. quote.name(column) .. " = $1" or ""),
    column and { change.key } or nil).rows
end

---@return moonshard.Remedy[][] batches the keys on each node that the directory, as it is now, does not put there
local function misplaced(transaction, change, tables)
  local batches = {}
  for _, logical in ipairs(tables) do
    local placer = Placer.new(logical, transaction:lock(logical))
    local column = own_column(transaction, logical, change.from)
    for _, node in ipairs(logical.nodes) do
      local remedies, exists = {}, transaction:exists(logical, node)
      for _, row in ipairs(exists and keys_on(transaction, change, logical, placer, node, column) or {}) do
        local fault, home = placer:fault(row, node)
        if fault and not change.value then
          errors.refuse('"%s" still has rows of that tenant: delete them first', logical.name)
        elseif fault and not home then
          errors.refuse('a row of "%s" cannot move: %s', logical.name, fault)
        end
        remedies[#remedies + 1] = fault and { table = logical, from = node, columns = placer.columns, values = row }
      end
      batches[#batches + 1] = remedies[1] and remedies
    end
  end
  return batches
end

local function check_target(change, tables)
  for _, logical in ipairs(tables) do
    for _, strategy in ipairs { logical.database or false, logical.table or false } do
      local targets = strategy and strategy.directory == change.from and strategy.algorithm_type == "DIRECTORY"
        and strategy.rule.targets
      if targets and not collections.index_of(targets, change.value) then
        errors.raise("bad_parameter", 'table "%s" has no target "%s"%s', logical.name, change.value,
          suggest.advice(change.value, targets))
      end
    end
  end
end

-- A rule without a schema covers a table of that name in every schema, and only the one on the search path would move.
local function is_created(transaction, logical)
  local node = logical.nodes[1]
  local found = transaction:read(node.source, directory_sql.SCHEMAS, { node.table }).rows
  if logical.schema then return collections.any(found, function(row) return row[1] == logical.schema end) end
  if found[2] or found[1] and found[1][2] ~= "t" then
    errors.refuse('"%s" is in a schema that a move would not look in: write its schema in the rules', logical.name)
  end
  return found[1] ~= nil
end

local function follows(logical, from)
  return directory.routes(logical, from) or logical.parent_link and follows(logical.parent_link.parent, from)
end

local function apply(transaction, change, try)
  local rules = transaction.rules
  local function is_routed(logical) return directory.routes(logical, change.from) end
  if change.value then check_target(change, collections.filter(rules.tables, is_routed)) end
  reader.find(function(sql, params) return transaction:read(rules.default_source, sql, params).rows end, change.from)
  local all = collections.filter(rules.spellings, function(logical)
    return follows(logical, change.from) and is_created(transaction, logical)
  end)
  -- A transaction that has written for one tenant may ask for this one next, so the entry's locks go with the tables'.
  local locks = entry_locks(rules, change)
  transaction:lock_all(all, try % LONG_EVERY == 0 and LONG_LOCK_TIMEOUT or LOCK_TIMEOUT, locks)
  check_entry(transaction, change, locks)
  if transaction:is_resharding() then errors.refuse "a tenant cannot move until `moonshard reshard` has finished" end
  write_entry(transaction, change)
  return move(transaction, misplaced(transaction, change, collections.filter(all, is_routed)))
end

---Raises on a failure, which changes nothing.
---@param engine moonshard.Engine
---@param name string of the directory's table
---@param key string
---@param value? string the entry's new value; nil removes it
---@param wait_seconds? number how long to try for the locks
---@return integer rows that were moved
function tenants.change(engine, name, key, value, wait_seconds)
  engine:follow_record()
  local host = engine.pools.host
  local give_up_at = host.now() + (wait_seconds or WAIT_SECONDS)
  local try = 0
  while true do
    try = try + 1
    local count, failure = Transaction.run(engine, function(transaction)
      return apply(transaction, { from = directory_named(transaction.rules, name), key = key, value = value }, try)
    end, LOCK_TIMEOUT)
    if count then return count end
    if not GAVE_WAY[assert(failure).sqlstate] then error(failure, 0) end
    if host.now() >= give_up_at then
      error(errors.new("55P03", "open transactions are using the tenant or its tables, so nothing was changed: "
        .. "try again when they have ended"), 0)
    end
    host.sleep(PAUSE_SECONDS * (0.5 + math.random()))
  end
end

return tenants
