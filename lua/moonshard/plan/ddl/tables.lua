-- Plans CREATE TABLE and ALTER TABLE, and the triggers and policies of a table.
local columns = require "moonshard.plan.ddl.columns"
local ddl_spans = require "moonshard.sql.ddl_spans"
local errors = require "moonshard.util.errors"
local exclusion = require "moonshard.plan.ddl.exclusion"
local foreign_keys = require "moonshard.plan.ddl.foreign_keys"
local index_uses = require "moonshard.plan.ddl.index_uses"
local neighbours = require "moonshard.plan.ddl.neighbours"
local refusals = require "moonshard.plan.ddl.refusals"
local sequences = require "moonshard.plan.ddl.sequences"
local widening = require "moonshard.plan.ddl.widening"

local tables = {}

local HAS_INDEX = { CONSTR_PRIMARY = true, CONSTR_UNIQUE = true, CONSTR_EXCLUSION = true }

local function plan_constraint(draft, subject, constraint, column)
  local name_token, index_token = ddl_spans.constraint(draft.statement, constraint)
  if constraint.conname then
    if HAS_INDEX[constraint.contype] then index_uses.check_free(draft, subject, constraint.conname) end
    draft:constraint_name(subject, name_token, constraint.conname, true)
  end
  if index_token then draft:index_name(subject, index_token, constraint.indexname) end
  if constraint.exclusions then exclusion.check(subject, constraint) end
  if constraint.pktable then foreign_keys.plan(draft, subject, constraint, column) end
end

local function plan_column(draft, subject, definition)
  for _, constraint in ipairs(definition.constraints or {}) do
    plan_constraint(draft, subject, constraint, definition.colname)
  end
end

function tables.CreateStmt(draft, node)
  refusals.check_lasting(node.relation)
  local subject, defined, is_complete = draft:on_table(node.relation), {}, not node.ofTypename
  if node.partspec and subject.table.kind == "sharded" then
    errors.refuse('the sharded table "%s" cannot be partitioned: keep it whole by taking it out of the rules, or leave '
      .. "out PARTITION BY and its partitions; pg_dump --load-via-partition-root then gives it their rows",
      subject.name)
  end
  for _, parent in ipairs(node.inhRelations or {}) do neighbours.relative(draft, subject, parent) end
  for _, element in ipairs(node.tableElts or {}) do
    if element.tag == "ColumnDef" then
      defined[element.colname] = true
      plan_column(draft, subject, element)
    elseif element.tag == "Constraint" then
      plan_constraint(draft, subject, element)
    else
      is_complete = false
      neighbours.pair(draft, subject, draft:rewrite(draft:table_use(element.relation)), "the LIKE clause")
      sequences.check_like(draft, subject, element)
    end
  end
  if is_complete then columns.check_present(subject, defined) end
  neighbours.expressions(draft, subject, node)
end

-- Each takes the draft, the table, an AlterTableCmd and the token of the constraint or index that it names.
local COMMANDS = {}

function COMMANDS.AT_AddColumn(draft, subject, command)
  columns.check_added(draft, subject, command.def)
  plan_column(draft, subject, command.def)
end

function COMMANDS.AT_DropColumn(_, subject, command)
  columns.check_change(subject, command.name, "drop")
end

function COMMANDS.AT_AlterColumnType(draft, subject, command)
  if not widening.moves_no_row(draft, subject, command) then columns.check_change(subject, command.name, "retype") end
  columns.check_filling(draft, subject, command.name, command.def.raw_default)
end

function COMMANDS.AT_AddConstraint(draft, subject, command)
  plan_constraint(draft, subject, command.def)
end

function COMMANDS.AT_DropConstraint(draft, subject, command, token)
  draft:constraint_name(subject, token, command.name or command.def.conname)
end

COMMANDS.AT_AlterConstraint = COMMANDS.AT_DropConstraint
COMMANDS.AT_ValidateConstraint = COMMANDS.AT_DropConstraint

function COMMANDS.AT_ClusterOn(draft, subject, command, token)
  draft:index_name(subject, token, command.name)
end

function COMMANDS.AT_ReplicaIdentity(draft, subject, command, token)
  if command.def.name then draft:index_name(subject, token, command.def.name) end
end

function COMMANDS.AT_AddInherit(draft, subject, command)
  neighbours.relative(draft, subject, command.def)
end

function COMMANDS.AT_AttachPartition(draft, subject, command)
  neighbours.relative(draft, subject, command.def.name)
  draft.transactional = not command.def.concurrent
end

COMMANDS.AT_DropInherit = COMMANDS.AT_AddInherit
COMMANDS.AT_DetachPartition = COMMANDS.AT_AttachPartition
COMMANDS.AT_DetachPartitionFinalize = COMMANDS.AT_AttachPartition

function tables.AlterTableStmt(draft, node)
  if node.objtype == "OBJECT_TYPE" then return draft:on_every_source() end
  if node.objtype == "OBJECT_INDEX" then return draft:on_nodes(index_uses.of(draft, node.relation)) end
  local subject, tokens = draft:on_table(node.relation), ddl_spans.command_names(draft.statement, node)
  for i, command in ipairs(node.cmds) do
    local plan = COMMANDS[command.subtype]
    if plan then plan(draft, subject, command, tokens[i]) end
  end
  neighbours.expressions(draft, subject, node)
end

function tables.CreateTrigStmt(draft, node)
  local subject = draft:on_table(node.relation)
  if not node.row and subject.table.kind == "sharded" and subject.table.nodes[2] then
    errors.refuse('a statement trigger on the sharded table "%s" would fire once on each node', subject.name)
  end
  if node.constrrel then
    neighbours.pair(draft, subject, draft:rewrite(draft:table_use(node.constrrel)), "a constraint trigger")
  end
end

function tables.CreatePolicyStmt(draft, node)
  neighbours.expressions(draft, draft:on_table(node.table), node)
end

tables.AlterPolicyStmt = tables.CreatePolicyStmt

return tables
