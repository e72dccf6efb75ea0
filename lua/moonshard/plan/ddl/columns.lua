-- Refuses the column changes that would misplace rows, or fill the nodes with different or repeated values.
local clock = require "moonshard.sql.clock"
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local placement = require "moonshard.topology.placement"
local quote = require "moonshard.sql.quote"
local sequences = require "moonshard.plan.ddl.sequences"
local tree = require "moonshard.sql.tree"

local columns = {}

---@param subject moonshard.DdlItem
---@param name string
---@param verb "drop"|"rename"|"retype"
function columns.check_change(subject, name, verb)
  if index_of(placement.of(subject.table).columns, name) then
    local why = verb == "retype"
      and ", and with that type a key might belong on another node: copy the rows to a new table"
    errors.refuse('cannot %s "%s": it is a sharding column of "%s"%s', verb, name, subject.name, why or "")
  end
  for _, link in ipairs(subject.table.child_links or {}) do
    if name == link.parent_key then
      errors.refuse('cannot %s "%s": it is the parent key of "%s"', verb, name, link.child.name)
    end
  end
  local key = subject.table.key
  if key and key.column == name and verb ~= "retype" then
    errors.refuse('cannot %s "%s": the rules generate it as the key of "%s"', verb, name, subject.name)
  end
end

---Refuses to drop a domain or a collation together with a sharding column that uses it. This needs no server, so a
---preview refuses too. exec/key_dependencies.lua finds the uses that the catalog does not show.
---@param draft moonshard.Draft
---@param field "type_sql"|"collation"
---@param name string without its schema
function columns.check_cascade(draft, field, name)
  local ending = "." .. quote.name(name)
  for _, logical in ipairs(draft.rules.spellings) do
    local keys = placement.of(logical).columns
    local relation = keys[1] and draft.catalog:get(logical.schema, logical.name)
    for _, key in ipairs(keys) do
      local column = relation and relation.column_named[key]
      if column and column[field] and ("." .. column[field]):sub(-#ending) == ending then
        errors.refuse('CASCADE would drop "%s": it is a sharding column of "%s"', key, logical.name)
      end
    end
  end
end

---@param subject moonshard.DdlItem
---@param defined table<string, true> every column of a new table
function columns.check_present(subject, defined)
  for _, name in ipairs(placement.of(subject.table).columns) do
    if not defined[name] then errors.refuse('table "%s" lacks its sharding column "%s"', subject.name, name) end
  end
  for _, link in ipairs(subject.table.child_links or {}) do
    if not defined[link.parent_key] then
      errors.refuse('table "%s" lacks "%s", the parent key of "%s"', subject.name, link.parent_key, link.child.name)
    end
  end
end

local function routine_of(draft, node)
  return node.tag == "FuncCall" and draft.catalog:routine(node.funcname[#node.funcname].sval) or {}
end

local function is_stable(draft, node)
  return routine_of(draft, node).stable or node.tag == "SQLValueFunction"
end

local function is_volatile(draft, node)
  return routine_of(draft, node).volatile
end

-- DEFAULT 'now' is a literal, but each server converts it with its own clock.
local function is_now(_, node)
  return node.tag == "A_Const" and node.sval and (node.sval.sval or ""):lower():find "^%s*now%s*$"
end

local function reads_clock(draft, node)
  return clock.call_of(node) or is_now(draft, node)
end

local function varies(draft, node)
  return is_volatile(draft, node) or is_stable(draft, node) or is_now(draft, node)
end

local function has(draft, expression, test)
  return tree.find(expression, function(node) return test(draft, node) end)
end

-- A user's volatile function may draw on a sequence.
local function may_count(draft, node)
  local routine = routine_of(draft, node)
  return routine.volatile and (not routine.builtin or node.funcname[#node.funcname].sval == "nextval")
end

local function refuse_filling(subject, name)
  local outcome = subject.table.kind == "broadcast" and "differ between the copies" or "repeat across the nodes"
  errors.refuse('the values of column "%s" would %s of "%s": fill it with UPDATE', name, outcome, subject.name)
end

---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param name string
---@param expression moonshard.Node? what each node evaluates for the rows that it has
function columns.check_filling(draft, subject, name, expression)
  if not expression or not subject.table.nodes[2] then return end
  local test = subject.table.kind == "broadcast" and varies or may_count
  if has(draft, expression, test) then refuse_filling(subject, name) end
  if has(draft, expression, reads_clock) then
    errors.refuse('column "%s" would get another time on each node of "%s": fill it with UPDATE', name, subject.name)
  end
end

-- PostgreSQL itself rejects a default with a column or a subquery.
local function cannot_run_first(draft, node)
  return is_volatile(draft, node) or is_now(draft, node) or node.tag == "ColumnRef" or node.tag == "SubLink"
end

---@param draft moonshard.Draft
---@param subject moonshard.DdlItem
---@param definition moonshard.Node a ColumnDef
function columns.check_added(draft, subject, definition)
  local added = { subject = subject, definition = definition, has_default = false }
  local counts, has_options = sequences.is_serial(definition), false
  for _, constraint in ipairs(definition.constraints or {}) do
    if constraint.contype == "CONSTR_IDENTITY" then counts, has_options = true, constraint.options ~= nil end
    local default = constraint.contype == "CONSTR_DEFAULT" and constraint.raw_expr
    added.has_default = added.has_default or constraint.raw_expr ~= nil and constraint.contype ~= "CONSTR_CHECK"
    if default and has(draft, default, is_stable) and not has(draft, default, cannot_run_first) then
      added.stable_default = default
    elseif default then
      columns.check_filling(draft, subject, definition.colname, default)
    end
  end
  if not subject.table.nodes[2] then return end
  if has_options or counts and subject.table.kind == "broadcast" then refuse_filling(subject, definition.colname) end
  added.is_serial = counts
  draft.facts.added_columns = draft.facts.added_columns or {}
  table.insert(draft.facts.added_columns, added)
end

return columns
