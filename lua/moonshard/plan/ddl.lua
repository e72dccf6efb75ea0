-- Plans every statement that is not a query, transaction control or a setting.
local Draft = require "moonshard.plan.ddl.draft"
local errors = require "moonshard.util.errors"
local add_column = require "moonshard.plan.ddl.add_column"
local lock_modes = require "moonshard.plan.ddl.lock_modes"
local new_keys = require "moonshard.plan.ddl.new_keys"
local passes = require "moonshard.rewrite.passes"
local refusals = require "moonshard.plan.ddl.refusals"
local routines = require "moonshard.plan.analysis.routines"
local row_type = require "moonshard.sql.row_type"
local sequences = require "moonshard.plan.ddl.sequences"
local shell = require "moonshard.plan.ddl.shell"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local ddl = {}

---@class moonshard.DdlPlan: moonshard.Plan
---@field bytes? integer
---@field kind "ddl"
---@field template moonshard.Template
---@field places moonshard.Place[]
---@field transactional boolean false if PostgreSQL cannot run it in a transaction
---@field analyze_command? string of ANALYZE without a table: its text, which a list of tables could follow
---@field widened_keys? moonshard.WidenedKey[]
---@field changed_objects? moonshard.ChangedObjects no sharding column may depend on them
---@field writes boolean
---@field body_checked_on? string of CREATE FUNCTION: the only source that has the tables of its body
---@field changes_catalog boolean
---@field items moonshard.DdlItem[] the tables that it names
---@field creates? moonshard.DdlItem
---@field table_locks moonshard.TableLocks
---@field new_sequences? moonshard.DdlItem a table with no shell that gets a serial or identity column
---@field sequence_owner? moonshard.SequenceOwner a table that must have its one sequence before this runs
---@field dropped_sequences? { names: string[], owners: moonshard.SequenceOwner[] } of DROP SEQUENCE ... CASCADE
---@field relocation? moonshard.Relocation a sequence that then goes to the source of its new owner
---@field runs_code boolean it is DO or CALL
---@field new_keys? moonshard.NewKeys
---@field only_rebuilds boolean it is REINDEX or CLUSTER
---@field is_maintenance boolean it is one of those, VACUUM or ANALYZE, which a read-only session may run
---@field nowait? boolean
---@field drops_tables boolean
---@field fillings? moonshard.Filling[]
---@field shell? moonshard.ShellPlan

local PLANNERS = {}
for _, group in ipairs {
  (require "moonshard.plan.ddl.tables"),
  (require "moonshard.plan.ddl.indexes"),
  (require "moonshard.plan.ddl.objects"),
  (require "moonshard.plan.ddl.single"),
  (require "moonshard.plan.ddl.shared"),
  (require "moonshard.plan.ddl.maintenance"),
} do
  for tag, planner in pairs(group) do PLANNERS[tag] = planner end
end

-- A function's result may have such a type, which is then the shell's. An argument would not take a node's row.
local function refuse_row_types(context)
  tree.walk(context.statement.root, function(node)
    local type_name = node.typeName or node.argType
    local logical = type_name and type_name.names and row_type.table_of(context.rules, type_name)
    if logical and logical.kind == "sharded" then
      errors.refuse("each node of %s has a row type of its own: use a type made with CREATE TYPE", logical.name)
    end
  end)
end

---@param context moonshard.Context
---@return moonshard.DdlPlan
function ddl.plan(context)
  local draft, root = Draft.new(context), context.statement.root
  local planner = PLANNERS[root.tag] or refusals.statement
  planner(draft, root)
  routines.check_definition(draft, root)
  refuse_row_types(context)
  passes.last_pass(context, "decorate_definition")
  local new_sequences = sequences.plan(context, draft.items[1])
  local to_fill = add_column.plan(context)
  context:check_overlaps()
  return {
    kind = "ddl",
    template = template.whole(context),
    fillings = to_fill,
    places = draft.places,
    shell = shell.plan(draft, root),
    items = draft.items,
    creates = root.tag == "CreateStmt" and draft.items[1] or nil,
    table_locks = lock_modes.plan(draft, root),
    new_sequences = new_sequences,
    sequence_owner = context.facts.sequence_owner,
    dropped_sequences = context.facts.dropped_sequences,
    relocation = context.facts.relocation,
    runs_code = root.tag == "DoStmt" or root.tag == "CallStmt",
    advisory_locks = context.facts.advisory_locks,
    new_keys = new_keys.plan(draft, root),
    only_rebuilds = root.tag == "ReindexStmt" or root.tag == "ClusterStmt",
    is_maintenance = root.tag == "ReindexStmt" or root.tag == "ClusterStmt" or root.tag == "VacuumStmt",
    nowait = root.nowait,
    analyze_command = root.tag == "VacuumStmt" and not (root.rels or root.is_vacuumcmd)
      and context.statement:text_of(context.statement:whole()) or nil,
    widened_keys = context.facts.widened_keys,
    changed_objects = context.facts.changed_objects,
    drops_tables = root.removeType == "OBJECT_TABLE",
    transactional = draft.transactional,
    writes = draft.writes,
    body_checked_on = context.facts.body_checked_on,
    changes_catalog = draft.changes_catalog,
  }
end

return ddl
