-- Plans the parts of a table's definition that name a sequence. That is on the default source only, so the nodes get
-- a default that names it as text, which needs no sequence until it runs. It never runs: the engine draws the values.
--   DEFAULT nextval('ids')  ->  DEFAULT nextval('ids'::pg_catalog.text)
local bit = require "bit"
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local is_draw = require("moonshard.plan.analysis.sequences").is_draw
local owner_of = require("moonshard.plan.analysis.sequences").owner
local quote = require "moonshard.sql.quote"
local references = require "moonshard.sql.references"
local shell = require "moonshard.topology.shell"
local tree = require "moonshard.sql.tree"

local sequences = {}

local SERIALS = { smallserial = true, serial = true, bigserial = true, serial2 = true, serial4 = true, serial8 = true }

---@param definition moonshard.Node a ColumnDef
---@return boolean
function sequences.is_serial(definition)
  return definition.typeName ~= nil and SERIALS[tree.builtin_name(definition.typeName.names)] or false
end

local function bind_late(context, call, has_shell)
  local literal = tree.without_casts(call.args[1])
  if literal.tag ~= "A_Const" or not literal.sval then return end
  -- Without a shell, the node on the default source is the one that depends on the sequence.
  local function fill(_, place)
    return (has_shell or place.source ~= context.rules.default_source) and "text" or nil
  end
  context:append(literal, context:hole(fill, { as = "name", before = "::pg_catalog.", otherwise = {} }))
end

-- pg_dump writes GENERATED ... AS IDENTITY (SEQUENCE NAME s). Two nodes on one source cannot both have that name.
local function rename_for_nodes(context, subject, option)
  local statement = context.statement
  local last = statement.token_at[option.location] + 2 * #option.arg.items
  local function fill(_, place) return place[subject.index].table .. "_" .. option.arg.items[#option.arg.items].sval end
  context:replace({ first = last, last = last }, context:hole(fill, { as = "name" }))
end

-- A default is drawn on the default source, or on a single table's own. Elsewhere, that name is a shell's sequence.
local function check_reachable(context, subject, call)
  local written = references.constant(call.args[1])
  local owner = type(written) == "string" and owner_of(context, references.split_name(written))
  if not (owner and owner.table.kind == "single") then return end
  local source = subject.table.kind == "single" and subject.table.sources[1] or context.rules.default_source
  if source == owner.table.sources[1] then return end
  errors.refuse('"%s" cannot draw from sequence "%s", which is on data source "%s": give it one of its own',
    subject.name, written, owner.table.sources[1])
end

---The sequence of a single table on another source is found there by its name, which must start with the table's.
---@param rules moonshard.Rules
---@param subject moonshard.DdlItem the table
---@param name string
function sequences.check_findable(rules, subject, name)
  local logical = subject.table
  if logical.kind ~= "single" or logical.sources[1] == rules.default_source then return end
  if name:sub(1, #subject.name + 1) == subject.name .. "_" and name:find("_seq$", #subject.name + 2) then return end
  errors.refuse('sequence "%s" could not be found on data source "%s": call it %s_<column>_seq', name,
    logical.sources[1], subject.name)
end

---@param context moonshard.Context
---@param subject moonshard.DdlItem? the first table that the statement names
---@return moonshard.DdlItem? subject if it gets a new sequence that one of its nodes owns
function sequences.plan(context, subject)
  local tag = context.statement.root.tag
  if not subject or tag ~= "CreateStmt" and tag ~= "AlterTableStmt" then return nil end
  tree.walk(context.statement.root, function(node)
    if is_draw(node) then check_reachable(context, subject, node) end
    local path = node.defname == "sequence_name" and node.arg.items
    if path then sequences.check_findable(context.rules, subject, path[#path].sval) end
  end)
  local has_shell, is_new = shell.is_wanted(context.rules, subject.table), false
  if subject.table.kind == "single" or not (has_shell or subject.table.nodes[2]) then return nil end
  tree.walk(context.statement.root, function(node)
    if is_draw(node) then
      bind_late(context, node, has_shell)
    elseif node.defname == "sequence_name" and has_shell then
      rename_for_nodes(context, subject, node)
    end
    local changes_identity = node.subtype == "AT_SetIdentity" or node.subtype == "AT_DropIdentity"
    if changes_identity then context.facts.sequence_owner = subject end
    is_new = is_new or node.contype == "CONSTR_IDENTITY" or node.tag == "ColumnDef" and sequences.is_serial(node)
  end)
  return is_new and not has_shell and subject or nil
end

---Notes a sequence of DROP SEQUENCE ... CASCADE, for session/drop_sequence.lua.
---@param draft moonshard.Draft
---@param path string[] the sequence's name
function sequences.cascade(draft, path)
  local schema, name = path[#path - 1], path[#path]
  local owner = owner_of(draft, schema, name)
  if owner and owner.table.kind == "single" then owner = nil end
  local dropped = draft.facts.dropped_sequences or { names = {}, owners = {} }
  dropped.names[#dropped.names + 1], dropped.owners[#dropped.owners + 1] = quote.qualified(schema, name), owner
  draft.facts.dropped_sequences = dropped
end

---Refuses to rename the sequence of a single table on another source, which is found there by its name.
---@param draft moonshard.Draft
---@param range_var moonshard.Node
function sequences.check_rename(draft, range_var)
  local owner = owner_of(draft, range_var.schemaname, range_var.relname)
  if not (owner and owner.table.kind == "single") then return end
  errors.refuse('cannot rename sequence "%s": its name places it with the table "%s"', range_var.relname, owner.name)
end

local LIKE_DEFAULTS = 8

---Refuses a single table that would copy a node's default, and so draw from that node's unused sequence.
---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param clause moonshard.Node a TableLikeClause
function sequences.check_like(draft, subject, clause)
  local schema, name = clause.relation.schemaname, clause.relation.relname
  local model, copies_defaults = draft.rules:table(schema, name), bit.band(clause.options or 0, LIKE_DEFAULTS) ~= 0
  if not copies_defaults or subject.table.kind ~= "single" or model.kind == "single" then return end
  local has_one_sequence = not shell.is_wanted(draft.rules, model)
    and subject.table.sources[1] == draft.rules.default_source
  local relation = not has_one_sequence and draft.catalog:get(schema, name)
  for _, column in ipairs(relation and relation.columns or {}) do
    if defaults.is_serial(column) and not column.identity then
      errors.refuse('LIKE cannot copy the default of %s.%s to a single table: add EXCLUDING DEFAULTS', name,
        column.name)
    end
  end
end

return sequences
