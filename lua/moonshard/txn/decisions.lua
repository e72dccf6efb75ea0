-- What two-phase commit stores, in version 1 of its format: the gid and the decision table.
-- Other releases read both, so a change needs a new version. docs/recovery.md describes it.
local errors = require "moonshard.util.errors"
local gate = require "moonshard.txn.gate"
local metadata = require "moonshard.pg.metadata"

local decisions = {}

decisions.GID_PREFIX = "moonshard:"

local NO_PRIVILEGE = "42501"

local GID = "^moonshard:1:(" .. ("%x"):rep(8) .. ("%-%x%x%x%x"):rep(4) .. ("%x"):rep(8)
  .. "):%d+:(%-?%d+%.%d+%.%d+):([%w_]*)$"

---@type moonshard.MetadataTable
local TABLE = {
  name = "decision_v1", columns = "id uuid PRIMARY KEY, participants text[] NOT NULL",
  privileges = "SELECT, INSERT, DELETE", needed_by = "a write to several data sources",
}

-- The statements here assume that the search path is pg_catalog.
-- A copy of a database, from a template or a dump, would copy a row of ours. It does not copy these identifiers.
decisions.FACTS = [[
  SELECT location.*, (SELECT system_identifier FROM pg_control_system()) || '.' || d.oid,
    current_setting('max_prepared_transactions')
  FROM pg_database d, (]] .. metadata.locate_sql(TABLE) .. [[) location
  WHERE d.datname = current_database()]]

local function statements_on(name)
  return {
    insert = "INSERT INTO " .. name .. " (id, participants) VALUES ($1, $2) RETURNING tableoid",
    probe = "INSERT INTO " .. name .. " (id, participants) VALUES ($1, '{}') ON CONFLICT DO NOTHING",
    page = "SELECT id, array_to_string(participants, ' ') FROM " .. name .. " WHERE id > $1 ORDER BY id LIMIT $2",
    participants = "SELECT id, array_to_string(participants, ' ') FROM " .. name .. " WHERE id = $1",
    delete = "DELETE FROM " .. name .. " WHERE id = ANY ($1)",
  }
end

---@class moonshard.CommitFacts
---@field database string the server's system identifier and the database's OID
---@field identity? string the same and the decision table's OID, if there is one
---@field location moonshard.MetadataLocation
---@field can_prepare boolean
---@field sql table<string, string> the statements, for the schema where the table is or will be

---@param facts moonshard.CommitFacts
---@param table_oid string
---@return string
function decisions.identity(facts, table_oid)
  return facts.database .. "." .. table_oid
end

---@param row any[] the answer to `FACTS`
---@return moonshard.CommitFacts
function decisions.facts(row)
  local location = metadata.location(TABLE, row)
  local facts = {
    database = row[5], location = location, can_prepare = row[6] ~= "0", sql = statements_on(location.table),
  }
  facts.identity = location.oid and decisions.identity(facts, location.oid)
  return facts
end

---A data source's name as it is stored. Two names may get one label: at worst, recovery then waits longer.
---@param name string
---@return string
function decisions.label(name)
  return (name:sub(1, 63):gsub("[^A-Za-z0-9_]", "_"))
end

---@param id string the transaction's UUID
---@param branch integer
---@param identity string the decider's
---@param decider string its name in the rules
---@return string
function decisions.gid(id, branch, identity, decider)
  return ("moonshard:1:%s:%d:%s:%s"):format(id, branch, identity, decisions.label(decider))
end

---@param gid string
---@return string? id nil unless the gid is of this version
---@return string identity
---@return string label
function decisions.read_gid(gid)
  return gid:match(GID)
end

---@param facts moonshard.CommitFacts
---@param name string
---@return string
function decisions.participant(facts, name)
  return facts.database .. ":" .. decisions.label(name)
end

---@param participant string
---@return string? database
---@return string? label
function decisions.read_participant(participant)
  return participant:match "^([^:]+):(.*)$"
end

local function lacks_privilege(failure)
  return errors.is(failure) and failure.sqlstate == NO_PRIVILEGE
end

-- The same commit needs the gate next, so the administrator gets the SQL for both at once.
local function with_gate(failure, location)
  if lacks_privilege(failure) then failure.message = failure.message .. " " .. gate.setup_sql(location.schema) end
  return failure
end

---Adds the remedy to a failure for lack of a privilege.
---@param failure any
---@param source string
---@param facts moonshard.CommitFacts
---@return any failure
function decisions.explain(failure, source, facts)
  return with_gate(metadata.explain(failure, source, TABLE, facts.location), facts.location)
end

---@param control moonshard.ControlConnection
---@return moonshard.CommitFacts
function decisions.read_facts(control)
  return decisions.facts(control:query(decisions.FACTS).rows[1])
end

---Makes the table unless it is there. Others may be doing the same.
---@param control moonshard.ControlConnection
---@return moonshard.CommitFacts
function decisions.create(control)
  local ok, failure = pcall(metadata.create, control, TABLE)
  if ok then return decisions.read_facts(control) end
  error(lacks_privilege(failure) and with_gate(failure, metadata.find(control, TABLE)) or failure, 0)
end

---Whether a transaction that has prepared a branch is committed. The decider inserted its decision row before that,
---so we try to insert the same id. That waits while the decider is open, conflicts if it committed, and else succeeds.
---Raises 55P03 if the wait is too long.
---@param control moonshard.ControlConnection on the decider
---@param facts moonshard.CommitFacts
---@param id string
---@return boolean
function decisions.is_committed(control, facts, id)
  return control:query(facts.sql.probe, { id }, "ROLLBACK").count == 0
end

return decisions
