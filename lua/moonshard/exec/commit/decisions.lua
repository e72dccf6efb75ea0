-- What two-phase commit stores, in version 1 of its format: the gid and the decision table.
-- Other releases read both, so a change needs a new version. docs/recovery.md describes it.
local errors = require "moonshard.errors"
local quote = require "moonshard.sql.quote"

local decisions = {}

decisions.GID_PREFIX = "moonshard:"

local GID = "^moonshard:1:(" .. ("%x"):rep(8) .. ("%-%x%x%x%x"):rep(4) .. ("%x"):rep(8)
  .. "):%d+:(%-?%d+%.%d+%.%d+):([%w_]*)$"

local NO_PRIVILEGE = "42501"
local LOST_A_RACE = { ["23505"] = true, ["42P06"] = true, ["42P07"] = true, ["42710"] = true }
local CREATE_ATTEMPTS = 3

-- The statements here assume that the search path is pg_catalog.
-- A copy of a database, from a template or a dump, would copy a row of ours. It does not copy these identifiers.
decisions.FACTS = [[
  SELECT (SELECT system_identifier FROM pg_control_system()) || '.' || d.oid, home.table_oid, home.nspname,
    current_setting('max_prepared_transactions'), current_user, to_regrole('moonshard') IS NOT NULL
  FROM pg_database d LEFT JOIN (
    SELECT n.nspname, c.oid AS table_oid
    FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = 'decision_v1'
    WHERE n.nspname IN ('moonshard', 'moonshard_commit') ORDER BY c.oid, n.nspname LIMIT 1
  ) home ON true
  WHERE d.datname = current_database()]]

local function statements_in(schema)
  local name = schema .. ".decision_v1"
  return {
    schema = schema,
    table = name,
    create_schema = "CREATE SCHEMA " .. schema,
    create_table = "CREATE TABLE " .. name .. " (id uuid PRIMARY KEY, participants text[] NOT NULL)",
    insert = "INSERT INTO " .. name .. " (id, participants) VALUES ($1, $2) RETURNING tableoid",
    probe = "INSERT INTO " .. name .. " (id, participants) VALUES ($1, '{}') ON CONFLICT DO NOTHING",
    page = "SELECT id, array_to_string(participants, ' ') FROM " .. name .. " WHERE id > $1 ORDER BY id LIMIT $2",
    delete = "DELETE FROM " .. name .. " WHERE id = ANY ($1)",
  }
end

local STATEMENTS = { moonshard = statements_in "moonshard", moonshard_commit = statements_in "moonshard_commit" }

---@class moonshard.CommitFacts
---@field database string the server's system identifier and the database's OID
---@field identity? string the same and the decision table's OID, if there is one
---@field has_schema boolean
---@field can_prepare boolean
---@field user string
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
  local facts = { database = row[1], has_schema = type(row[3]) == "string", can_prepare = row[4] ~= "0", user = row[5] }
  facts.identity = type(row[2]) == "string" and decisions.identity(facts, row[2]) or nil
  -- By default a role's search path starts with the schema of its name, so making that would move its new tables.
  facts.sql = STATEMENTS[facts.has_schema and row[3] or row[6] == "t" and "moonshard_commit" or "moonshard"]
  return facts
end

---A data source's name as it is stored. It only ever makes recovery wait, so two may share one.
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

---Adds the remedy to a failure for lack of a privilege.
---@param failure any
---@param source string
---@param facts moonshard.CommitFacts
---@return any failure
function decisions.explain(failure, source, facts)
  if not errors.is(failure) or failure.sqlstate ~= NO_PRIVILEGE then return failure end
  local user, sql, steps = quote.name(facts.user), facts.sql, {}
  if not facts.has_schema then steps[#steps + 1] = sql.create_schema end
  if not facts.identity then steps[#steps + 1] = sql.create_table end
  steps[#steps + 1] = ("GRANT USAGE ON SCHEMA %s TO %s"):format(sql.schema, user)
  steps[#steps + 1] = ("GRANT SELECT, INSERT, DELETE ON %s TO %s"):format(sql.table, user)
  failure.message = ('data source "%s": %s; a write to several data sources needs the table %s, so have an '
    .. "administrator run this on each: %s;"):format(source, failure.message, sql.table, table.concat(steps, "; "))
  return failure
end

---@param errand moonshard.Errand
---@return moonshard.CommitFacts
function decisions.survey(errand)
  return decisions.facts(errand:query(decisions.FACTS).rows[1])
end

---Makes the table unless it is there. Others may be doing the same.
---@param errand moonshard.Errand
---@return moonshard.CommitFacts
function decisions.create(errand)
  local facts = decisions.survey(errand)
  for attempt = 1, CREATE_ATTEMPTS do
    if facts.identity then break end
    local ok, failure = pcall(errand.query, errand, facts.has_schema and facts.sql.create_table
      or facts.sql.create_schema .. " " .. facts.sql.create_table)
    if not ok and (attempt == CREATE_ATTEMPTS or not LOST_A_RACE[(failure --[[@as moonshard.Error]]).sqlstate]) then
      error(decisions.explain(failure, errand.source.name, facts), 0)
    end
    facts = decisions.survey(errand)
  end
  return facts
end

---Whether a transaction that has prepared a branch is committed. Its decision row went in before that, so the
---same key waits for a decider that is still open, conflicts if it committed, and goes in if it never will.
---Raises 55P03 if the wait is too long.
---@param errand moonshard.Errand on the decider
---@param facts moonshard.CommitFacts
---@param id string
---@return boolean
function decisions.is_committed(errand, facts, id)
  return errand:query(facts.sql.probe, { id }, "ROLLBACK").count == 0
end

return decisions
