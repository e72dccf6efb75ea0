-- Refuses the statements of a process whose encryption key is not the column's. Its writes would break every read, and
-- its lookups would find nothing. A key is compared with the recorded check value, or else with some stored rows.
local ask = require "moonshard.exec.ask"
local check_sql = require "moonshard.exec.catalog.check_sql"
local check_values = require "moonshard.exec.encryption.check_values"
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local filter = require("moonshard.util.collections").filter
local health = require "moonshard.pg.health"
local key_records = require "moonshard.exec.encryption.key_records"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"

local key_check = {}

local SAMPLE_ROWS, ROWS_PER_NODE = 20, 5

-- $1 is a schema or NULL, $2 lists tables and $3 columns. One row for each of those columns that exists.
local COLUMNS = [[
SELECT t.name, a.attname, a.attrelid, a.attnum,
  pg_catalog.has_column_privilege(a.attrelid, a.attnum, 'SELECT') AND NOT pg_catalog.row_security_active(a.attrelid)
FROM pg_catalog.unnest($2::pg_catalog.text[]) AS t (name)
JOIN pg_catalog.pg_attribute a ON a.attname = ANY ($3::pg_catalog.name[]) AND a.attrelid = pg_catalog.to_regclass(
  pg_catalog.concat(pg_catalog.quote_ident($1) || '.', pg_catalog.quote_ident(t.name)))
ORDER BY 1, 2]]

---An encrypted table. It is read through the session, so that its search path and its uncommitted rows count.
---@class moonshard.KeyedTable
---@field dispatcher moonshard.Dispatcher
---@field rules moonshard.Rules
---@field schema? string
---@field logical moonshard.Table
---@field encrypted moonshard.EncryptedColumns

local function keyed_table(dispatcher, rules, schema, name)
  local encrypted = rules:encrypted_columns(schema, name)
  return encrypted
    and { dispatcher = dispatcher, rules = rules, schema = schema, logical = rules:table(schema, name),
      encrypted = encrypted }
end

---@return moonshard.KeyedColumn[]
local function columns_on(keyed, source)
  local names, stored_as, columns = {}, {}, {}
  for _, rule in ipairs(keyed.encrypted) do
    for _, stored in ipairs { rule.cipher, rule.assisted } do
      names[#names + 1], stored_as[stored.column] = stored.column, { rule = rule, stored = stored }
    end
  end
  local first = keyed.logical.nodes_on[source][1].table
  for i, row in ipairs(ask.rows(keyed.dispatcher, source, COLUMNS, { keyed.schema or null, { first }, names })) do
    columns[i] = stored_as[row[2]]
    columns[i].source, columns[i].table, columns[i].oid, columns[i].number = source, first, row[3], row[4]
  end
  return columns
end

-- The nodes that have these columns, and whether the role may read all of them whole.
local function readable_nodes(keyed, source, columns)
  local names, readable, nodes, is_complete = {}, {}, {}, true
  for i, node in ipairs(keyed.logical.nodes_on[source]) do names[i] = node.table end
  for _, row in ipairs(ask.rows(keyed.dispatcher, source, COLUMNS, { keyed.schema or null, names, columns })) do
    readable[row[1]] = (readable[row[1]] or 0) + (row[5] == "t" and 1 or 0)
    is_complete = is_complete and row[5] == "t"
    if readable[row[1]] == #columns then nodes[#nodes + 1] = row[1] end
  end
  return nodes, is_complete
end

local function sample(keyed, rule, stored)
  local columns = { rule.cipher.column, stored ~= rule.cipher and stored.column or nil }
  local list, rows, is_complete = quote.name(columns[1]), {}, true
  if columns[2] then list = list .. ", " .. quote.name(columns[2]) end
  for _, source in ipairs(keyed.logical.sources) do
    local nodes, sees_all = readable_nodes(keyed, source, columns)
    is_complete = is_complete and sees_all
    for _, name in ipairs(nodes) do
      local from = quote.qualified(keyed.schema, name)
      local sql = ("SELECT %s FROM %s WHERE (%s) IS NOT NULL LIMIT %d"):format(list, from, list, ROWS_PER_NODE)
      local found = ask.rows(keyed.dispatcher, source, sql)
      table.move(found, 1, #found, #rows + 1, rows)
      if #rows >= SAMPLE_ROWS then return rows, true end
    end
  end
  return rows, is_complete
end

---Refuses unless most sampled rows fit. Not all must: the right key has to be able to delete a few bad rows.
---@return "fits"|"empty"|"unseen" verdict "empty" also if the rows can show nothing, under a one-way encryptor
local function judge_rows(keyed, rule, stored)
  if not rule.cipher.encryptor.decrypt then return "empty" end
  local rows, is_complete = sample(keyed, rule, stored)
  if not rows[1] then return is_complete and "empty" or "unseen" end
  local fitting = 0
  for _, row in ipairs(rows) do
    fitting = fitting + (check_values.fits_row(rule, row[1], row[2]) and 1 or 0)
  end
  if 2 * fitting < #rows then
    errors.refuse("%s.%s is stored under another key or encryptor than the rules give %s: %d of %d sampled rows do "
      .. "not fit it; correct the rules", rule.table, rule.name, stored.column, #rows - fitting, #rows)
  end
  return "fits"
end

local function on_source(keyed, source, fn, columns)
  return control_connection.run(keyed.rules.source_named[source], keyed.dispatcher.pools.host, function(opened)
    return filter(columns, function(column) return not fn(opened, column) end)
  end)
end

---@alias moonshard.KeyUse "check"|"read"|"write"

-- Records keys for the columns that have none. Every process goes through the sources in one order, so of two that
-- race with different keys, the loser is refused at the first source and records nothing.
---@param use moonshard.KeyUse "check" records nothing, and "read" only a key that rows have proved
---@return boolean is_settled checking again later could tell no more
local function adopt(keyed, use)
  local verdicts, unrecorded, is_settled = {}, {}, true
  for i, source in ipairs(keyed.logical.sources) do
    unrecorded[i] = on_source(keyed, source, key_records.compare, columns_on(keyed, source))
  end
  for i, source in ipairs(keyed.logical.sources) do
    local due = {}
    for _, column in ipairs(unrecorded[i]) do
      verdicts[column.stored] = verdicts[column.stored] or judge_rows(keyed, column.rule, column.stored)
      local verdict = verdicts[column.stored]
      if use ~= "check" and verdict == "fits" or use == "write" and verdict == "empty" then
        due[#due + 1] = column
      else
        is_settled = false
      end
    end
    for _, column in ipairs(due[1] and on_source(keyed, source, key_records.add, due) or {}) do
      is_settled = is_settled and verdicts[column.stored] == "fits"
    end
  end
  return is_settled
end

-- By a table's column rules: the columns, as `identity_of` writes them, whose key is known to be right.
local proved = setmetatable({}, { __mode = "k" })
-- By relation, and so forgotten with the catalog: the last verification on each source.
local verified = setmetatable({}, { __mode = "k" })

local function identity_of(source, columns)
  local parts = { source }
  for i, column in ipairs(columns) do parts[i + 1] = column.oid .. "." .. column.number end
  return table.concat(parts, " ")
end

-- has_column_privilege is NULL for a dropped column or table, whatever the snapshot.
local COLUMN_EXISTS = "pg_catalog.has_column_privilege(%s::pg_catalog.oid, %s::pg_catalog.int2, 'SELECT') IS NOT NULL"

-- Fails once the table or a column has been made anew, since it may then have another key.
local function identity_check(used, source, columns)
  local name = quote.qualified(used.relation.schema, used.table.nodes_on[source][1].table)
  local oid = ("pg_catalog.to_regclass(%s)::pg_catalog.oid"):format(quote.string(name))
  -- No columns are found in a table that is newer than the transaction's snapshot.
  local tests = { columns[1] and ("%s = %s::pg_catalog.oid"):format(oid, columns[1].oid)
    or ("%s IS NULL OR EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = %s)"):format(oid, oid) }
  for i, column in ipairs(columns) do tests[i + 1] = COLUMN_EXISTS:format(column.oid, column.number) end
  return check_sql.of_condition(table.concat(tests, " AND "))
end

local function verify(keyed, source, use, last)
  local columns = columns_on(keyed, source)
  local identity = identity_of(source, columns)
  proved[keyed.encrypted] = proved[keyed.encrypted] or {}
  local known = proved[keyed.encrypted]
  if not (known[identity] or last and last.use == use and last.identity == identity) then
    known[identity] = not on_source(keyed, source, key_records.compare, columns)[1] or adopt(keyed, use)
  end
  return identity, columns
end

-- A replica may still answer a read while its primary is down. A key that was right before will do for that.
local function verify_if_reachable(keyed, source, use, last)
  local ok, identity, columns = pcall(verify, keyed, source, use, last)
  if ok then return identity, columns end
  local is_down = health.is_down(identity) and not keyed.dispatcher.transaction
  for _, is_right in pairs(is_down and use == "read" and proved[keyed.encrypted] or {}) do
    if is_right then return nil end
  end
  error(identity, 0)
end

local function sources_of(route, logical)
  local unit = route.tier == "relay" and not route.distributed and route.units[1]
  return unit and logical.nodes_on[unit.source] and { unit.source } or logical.sources
end

---Call before a query or a write runs.
---@param route moonshard.Route
---@return table<moonshard.Relation, table<string, moonshard.Check>>? checks by source, to go ahead of a write
function key_check.before(route)
  local session = route.call.session --[[@as moonshard.Session]]
  local rules, use = session.generation.rules, route.plan.kind == "read" and "read" or "write"
  if not (route.plan.uses and next(rules.encrypted)) then return nil end
  local checks
  for _, used in ipairs(route.plan.uses) do
    local keyed = keyed_table(session.dispatcher, rules, used.schema, used.relation.name)
    verified[used.relation] = verified[used.relation] or {}
    for _, source in ipairs(keyed and sources_of(route, keyed.logical) or {}) do
      local last = verified[used.relation][source]
      if not last or use == "write" and last.use ~= use then
        local identity, columns = verify_if_reachable(keyed, source, use, last)
        last = { identity = identity, use = use, check = columns and identity_check(used, source, columns) }
        verified[used.relation][source] = last
      end
      if use == "write" then
        checks = checks or {}
        checks[used.relation] = checks[used.relation] or {}
        checks[used.relation][source] = last.check
      end
    end
  end
  return checks
end

---@param session moonshard.Session
---@param uses moonshard.TableUse[]
---@return boolean changed an encrypted table or column has been made anew since its key was verified
function key_check.has_changed(session, uses)
  for _, used in ipairs(uses) do
    local keyed = keyed_table(session.dispatcher, session.generation.rules, used.schema, used.relation.name)
    for source, last in pairs(keyed and verified[used.relation] or {}) do
      if last.use == "write" and last.identity ~= identity_of(source, columns_on(keyed, source)) then return true end
    end
  end
  return false
end

---Records the keys of the columns that DDL has just made, before any other process can write there with another key.
---@param route moonshard.Route
function key_check.after_definition(route)
  local session, defined = route.call.session --[[@as moonshard.Session]], route.plan.defines
  local keyed = defined and keyed_table(session.dispatcher, session.generation.rules, defined.schemaname,
    defined.relname)
  if not keyed then return end
  local ok, failure = pcall(adopt, keyed, "write")
  -- The DDL is done, unless this has aborted its transaction. The table's first use tries again, and reports.
  local transaction = session.dispatcher.transaction
  if not ok and (not errors.is(failure) or transaction and transaction.failed) then error(failure, 0) end
end

---Refuses if a table's keys are wrong, and records nothing.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param schema string?
---@param name string
function key_check.table(dispatcher, rules, schema, name)
  adopt(keyed_table(dispatcher, rules, schema, name), "check")
end

return key_check
