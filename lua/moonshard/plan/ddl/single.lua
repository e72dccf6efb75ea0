-- Plans the objects that live whole on a data source: views, sequences, rules and tables made from a query.
local check_findable = require("moonshard.plan.ddl.sequences").check_findable
local errors = require "moonshard.util.errors"
local from_query = require "moonshard.plan.ddl.from_query"
local neighbours = require "moonshard.plan.ddl.neighbours"
local quote = require "moonshard.sql.quote"
local refusals = require "moonshard.plan.ddl.refusals"
local sequences = require "moonshard.plan.analysis.sequences"

local single = {}

local function on_its_source(draft, range_var, what)
  refusals.check_lasting(range_var)
  local subject = draft:on_table(range_var)
  if subject.table.kind ~= "single" then
    errors.refuse('%s cannot apply to "%s", which the rules make a %s table', what, subject.name, subject.table.kind)
  end
end

function single.ViewStmt(draft, node)
  on_its_source(draft, node.view, "CREATE VIEW")
  if from_query.view(draft, node) then return end
  neighbours.check_queries(draft, node.query, ('view "%s"'):format(node.view.relname))
end

function single.CreateTableAsStmt(draft, node)
  if node.query.tag == "ExecuteStmt" then refusals.statement(draft, node.query) end
  local is_view = node.objtype == "OBJECT_MATVIEW"
  on_its_source(draft, node.into.rel, is_view and "CREATE MATERIALIZED VIEW" or "CREATE TABLE AS")
  if from_query.copy(draft, node) then return end
  neighbours.check_queries(draft, node.query, ('%s "%s"'):format(is_view and "view" or "table", node.into.rel.relname))
end

function single.SelectStmt(draft, node)
  local name = node.intoClause.rel
  on_its_source(draft, name, "SELECT INTO")
  if from_query.copy(draft, node) then return end
  neighbours.check_queries(draft, node, ('table "%s"'):format(name.relname))
end

function single.RefreshMatViewStmt(draft, node)
  draft.changes_catalog = false
  on_its_source(draft, node.relation, "REFRESH")
  from_query.refresh(draft, node)
end

function single.RuleStmt(draft, node)
  on_its_source(draft, node.relation, "CREATE RULE")
  neighbours.check_queries(draft, node, ('rule "%s"'):format(node.rulename))
end

local function give_to_shell(draft, sequence, owner)
  draft.facts.sequence_owner = owner
  if owner.table.kind ~= "single" then return end
  check_findable(draft.rules, owner, sequence.relname)
  draft.facts.relocation = { sequence = quote.qualified(sequence.schemaname, sequence.relname), item = owner }
end

-- Without its owner, a name would stand for the unused twin on the default source.
local function check_owner_stays(sequence, present, new_owner)
  if present.table.kind ~= "single" or new_owner and new_owner.sval == present.name then return end
  errors.refuse('sequence "%s" must stay with the table "%s", which places it', sequence.relname, present.name)
end

function single.CreateSeqStmt(draft, node)
  on_its_source(draft, node.sequence, "a sequence statement")
  local present = sequences.owner(draft, node.sequence.schemaname, node.sequence.relname)
  if node.tag == "AlterSeqStmt" and present and present.table.kind ~= "single" then
    draft.facts.sequence_owner = present
  end
  for _, option in ipairs(node.options or {}) do
    local path = option.defname == "owned_by" and option.arg.items or {}
    if path[1] and present then check_owner_stays(node.sequence, present, path[#path - 1]) end
    if path[2] then
      local owner = { relname = path[#path - 1].sval, schemaname = path[3] and path[#path - 2].sval }
      -- On the default source, a table that is not there whole has a shell, which can own the sequence.
      local logical, home = draft.rules:table(owner.schemaname, owner.relname), draft.rules.default_source
      if draft.places[1].source == home and not (logical.kind == "single" and logical.sources[1] == home) then
        give_to_shell(draft, node.sequence, draft:item(owner.schemaname, owner.relname))
      else
        neighbours.check_whole(draft, owner, ('sequence "%s"'):format(node.sequence.relname))
      end
    end
  end
end

single.AlterSeqStmt = single.CreateSeqStmt

return single
