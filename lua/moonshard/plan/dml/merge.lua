-- Plans MERGE into a sharded table as ordinary statements, so that all that guards those guards it too.
--
--   MERGE INTO stock s USING delivery d ON s.id = d.id
--   WHEN MATCHED THEN UPDATE SET n = s.n + d.n  WHEN NOT MATCHED THEN INSERT VALUES (d.id, d.n)
--
--   decide:  SELECT CASE WHEN <matched> THEN ARRAY['1', <identity of s>, s.id, s.n + d.n]
--            WHEN <not matched> THEN ARRAY['2', d.id, d.n] END FROM delivery d LEFT JOIN stock s ON s.id = d.id
--   then lock the matched rows, and run one DELETE, one UPDATE, and an INSERT for each clause that has rows.
--
-- A row's identity is the text of its key and of every column that the statement reads. If a row still has it once it
-- is locked, the decision about it still holds.
local Context = require "moonshard.rewrite.context"
local add = require("moonshard.util.collections").add
local catalog = require "moonshard.catalog"
local colocation = require "moonshard.plan.analysis.colocation"
local defaults = require "moonshard.plan.dml.defaults"
local derived_table = require "moonshard.plan.distributed.derived_table"
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local inputs = require "moonshard.plan.distributed.inputs"
local map = require("moonshard.util.collections").map
local placement = require "moonshard.topology.placement"
local query_properties = require "moonshard.sql.query_properties"
local quote = require "moonshard.sql.quote"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local merge = {}

---A Substatement that locks or changes matched rows.
---@class moonshard.MergeStep: moonshard.Substatement
---@field arrays moonshard.Hole[] one for each of the first cells of a decision, with that cell of every row
---@field keys moonshard.Hole[] one for each key column

---@class moonshard.MergeInsert: moonshard.Substatement
---@field values moonshard.Hole for the VALUES list
---@field cells (integer|false)[] for each column, its place in a decision; false for DEFAULT

---A decision is an array of text: the clause's number, and then for a matched row its identity, its keys and the new
---values, or for an unmatched row the values to insert.
---@class moonshard.MergeOperator: moonshard.Operator
---@field table moonshard.Table
---@field check moonshard.Template the statement for one node, which is only described, to get its errors
---@field check_place moonshard.Place
---@field may_write string SQL for that node: whether the transaction, and then the role, may do what the clauses say
---@field decide moonshard.Substatement
---@field lock? moonshard.MergeStep
---@field steps (moonshard.MergeStep|moonshard.MergeInsert)[] the writes, in order
---@field step_of table<string, moonshard.MergeStep|moonshard.MergeInsert> by the clause's number
---@field is_volatile? boolean equal rows might be treated differently
---@field needs_exact_text? boolean it passes a value, such as a float, whose text some settings make inexact

---@class moonshard.MergeDraft
---@field context moonshard.Context with no tokens, so that its SQL names logical tables
---@field statement moonshard.Statement
---@field query moonshard.Query
---@field target moonshard.Item
---@field relation moonshard.Relation
---@field alias string SQL that qualifies the target's columns
---@field keys string[] the columns that narrow the search for a row
---@field read string[] the columns of a row's identity
---@field assigned string[] the columns that some clause sets to a value
---@field needs_exact_text? boolean

local NONE = {}
local AS_TEXT = "::pg_catalog.text"
local ALWAYS_EXACT = word_set "bool bpchar bytea date int2 int4 int8 json jsonb numeric text timestamp uuid varchar"

local function add_once(list, name)
  if not index_of(list, name) then list[#list + 1] = name end
end

local function refuse(target, reason, ...)
  errors.refuse("MERGE into %s, which has several nodes, " .. reason, target.table.name, ...)
end

---Refuses a MERGE into several nodes that cannot be split into ordinary statements.
---@param statement moonshard.Statement
---@param query moonshard.Query
function merge.check(statement, query)
  local target = assert(query.target)
  if query ~= statement.query then refuse(target, "cannot stand inside WITH") end
  if target.table.kind == "broadcast" then refuse(target, "needs a sharded table: use INSERT ... ON CONFLICT") end
  if not target.relation then refuse(target, "cannot be planned without the table's definition") end
  -- MERGE fails on a row that a policy lets it see but not change, where UPDATE would skip that row.
  if target.relation.row_security then refuse(target, "cannot keep row-level security: use INSERT ... ON CONFLICT") end
  for _, item in ipairs(statement.tables) do
    if item.system_column then refuse(target, "cannot read the system column %s", item.system_column) end
  end
  for _, reference in ipairs(statement.references) do
    if reference.item == target and reference.fields[3] then refuse(target, "cannot name a column with its schema") end
  end
end

local function definition_of(draft, name)
  local definition = draft.relation.column_named[name]
  if not definition then
    errors.raise("undefined_column", 'column "%s" of relation "%s" does not exist', name, draft.target.table.name)
  end
  return definition
end

local function note_passed(draft, definition)
  draft.needs_exact_text = draft.needs_exact_text or not ALWAYS_EXACT[definition.type:match "^_?(.*)"]
end

local function column_sql(draft, name)
  return draft.alias .. "." .. quote.name(name)
end

local function columns_sql(draft, names)
  return table.concat(map(names, function(name) return column_sql(draft, name) end), ", ")
end

local function identity_sql(draft)
  return "ROW(" .. columns_sql(draft, draft.read) .. ")" .. AS_TEXT
end

local function find_identity(draft)
  local logical = draft.target.table
  local placing, primary = placement.of(logical).columns, draft.relation.primary_key or NONE
  for _, column in ipairs(draft.target.columns) do
    local name, definition = column.name, assert(column.definition)
    local is_key = index_of(placing, name) or index_of(primary, name)
    if is_key or column.used then
      add(draft.read, name)
      note_passed(draft, definition)
    end
    -- `= ANY` finds no NULL, and takes only simple types.
    if is_key and (definition.not_null or not logical.parent_link) and not definition.type:find "^_"
      and (definition.type_oid or 0) < catalog.FIRST_USER_OID then
      add(draft.keys, name)
    end
  end
end

-- The value of each column that an UPDATE clause sets.
local function assignments_of(draft, clause)
  local values = {}
  for _, assignment in ipairs(clause.targetList) do
    values[assignment.name] = tree.assigned(assignment) or refuse(draft.target, "needs a value for each column in SET")
  end
  return values
end

local function value_pieces(draft, node, name)
  local definition = definition_of(draft, name)
  note_passed(draft, definition)
  return ", CAST(", draft.statement:span(node), (" AS %s)"):format(defaults.cast_type(definition)) .. AS_TEXT
end

local function substatement(draft, step, pieces)
  step.kind, step.inputs, step.template = "substatement", {}, template.compose(draft.context, pieces)
  return step
end

local function new_array()
  return { as = "parameter", placeholder = "{}" }
end

-- Finishes a statement on matched rows with its conditions on their keys, which choose the nodes and the indexes.
local function matched_step(draft, step, pieces, ending)
  step.keys = {}
  for i, name in ipairs(draft.keys) do
    step.keys[i] = new_array()
    add(pieces, " AND " .. column_sql(draft, name) .. " = ANY (", step.keys[i], ")")
  end
  return substatement(draft, step, add(pieces, ending))
end

local function target_pieces(draft)
  return draft.target.span, " AS " .. draft.alias
end

-- A row is locked by its key alone where that is unique. It is then held even if someone has just changed it, so the
-- next decision about it is final.
local function lock_step(draft)
  local step, identity = { arrays = { new_array(), new_array() } }, identity_sql(draft)
  local pieces = add({ "SELECT " .. identity .. " FROM " }, target_pieces(draft))
  if draft.relation.primary_key and draft.keys[1] then
    add(pieces, " WHERE true")
  else
    add(pieces, " WHERE " .. identity .. " = ANY (", step.arrays[2], ")")
  end
  return matched_step(draft, step, pieces, " FOR NO KEY UPDATE")
end

local function delete_step(draft)
  local step = { arrays = { new_array(), new_array() } }
  local pieces = add({ "DELETE FROM " }, target_pieces(draft))
  return matched_step(draft, step, add(pieces, " WHERE " .. identity_sql(draft) .. " = ANY (", step.arrays[2], ")"))
end

-- One UPDATE serves all clauses. With one for each, a row that the first had changed could match the second.
local function update_step(draft, updates, defaulted)
  local step, first_value, list = { arrays = {} }, 2 + #draft.keys, {}
  for i, name in ipairs(draft.assigned) do
    local numbers = {}
    for _, update in ipairs(updates) do
      if update.values[name] then add(numbers, ("'%d'"):format(update.number)) end
    end
    local value = ("CAST(moonshard.c%d AS %s)"):format(first_value + i, defaults.cast_type(definition_of(draft, name)))
    if #numbers < #updates then
      value = ("CASE WHEN moonshard.c1 IN (%s) THEN %s ELSE %s END"):format(table.concat(numbers, ", "), value,
        column_sql(draft, name))
    end
    add(list, quote.name(name) .. " = " .. value)
  end
  for _, name in ipairs(defaulted) do add(list, quote.name(name) .. " = DEFAULT") end
  local pieces, names = add({ "UPDATE " }, target_pieces(draft)), {}
  add(pieces, " SET " .. table.concat(list, ", ") .. " FROM unnest(")
  for i = 1, first_value + #draft.assigned do
    step.arrays[i], names[i] = new_array(), "c" .. i
    add(pieces, i > 1 and ", " or "", step.arrays[i], AS_TEXT .. "[]")
  end
  add(pieces, (") AS moonshard (%s) WHERE %s = moonshard.c2"):format(table.concat(names, ", "), identity_sql(draft)))
  return matched_step(draft, step, pieces)
end

local function plan_updates(draft, clauses)
  local updates, defaulted = {}, {}
  for number, clause in ipairs(clauses) do
    if clause.commandType == "CMD_UPDATE" then
      add(updates, { number = number, values = assignments_of(draft, clause) })
      for _, assignment in ipairs(clause.targetList) do
        local name = assignment.name
        add_once(updates[#updates].values[name].tag == "SetToDefault" and defaulted or draft.assigned, name)
      end
    end
  end
  for _, name in ipairs(defaulted) do
    for _, update in ipairs(updates) do
      if (update.values[name] or NONE).tag ~= "SetToDefault" then
        refuse(draft.target, "can set %s to DEFAULT only if every UPDATE clause does", name)
      end
    end
  end
  return updates[1] and update_step(draft, updates, defaulted)
end

local function add_matched_cells(draft, clause, decision)
  add(decision, ", " .. identity_sql(draft))
  for _, name in ipairs(draft.keys) do add(decision, ", " .. column_sql(draft, name) .. AS_TEXT) end
  if clause.commandType ~= "CMD_UPDATE" then return end
  local values = assignments_of(draft, clause)
  for _, name in ipairs(draft.assigned or NONE) do
    if values[name] then add(decision, value_pieces(draft, values[name], name)) else add(decision, ", NULL") end
  end
end

local OVERRIDING = {
  OVERRIDING_USER_VALUE = " OVERRIDING USER VALUE", OVERRIDING_SYSTEM_VALUE = " OVERRIDING SYSTEM VALUE",
}

local function insert_step(draft, clause, decision)
  local step, names, width = { values = { as = "sql", placeholder = {} }, cells = {} }, {}, 1
  -- DEFAULT VALUES is the same as a DEFAULT for the first column alone.
  for i, node in ipairs(clause.values or { { tag = "SetToDefault" } }) do
    local column = (clause.targetList or draft.relation.columns)[i]
    if not column then errors.raise("syntax", "INSERT has more expressions than target columns") end
    if tree.is_star(node) then refuse(draft.target, "cannot insert a *: list the columns") end
    names[i], step.cells[i] = quote.name(column.name), false
    if node.tag ~= "SetToDefault" then
      width = width + 1
      step.cells[i] = width
      add(decision, value_pieces(draft, node, column.name))
    end
  end
  local list = (" (%s)%s VALUES "):format(table.concat(names, ", "), OVERRIDING[clause.override] or "")
  return substatement(draft, step, { "INSERT INTO ", draft.target.name_span, list, step.values })
end

-- WHEN NOT MATCHED sees only the source, so there `id` is the source's. In our join it would be ambiguous.
local function qualify_source_columns(draft, clause, overrides)
  local source = draft.query.from[2]
  tree.walk(clause, function(node)
    if node.tag ~= "ColumnRef" or node.fields[2] or not draft.relation.column_named[node.fields[1].sval] then return end
    local column = node.column
    while column and not column.item.name and column.from do column = column.from end
    local item = column and column.item or source
    if item.query ~= draft.query then return end
    local is_certain = column or not tree.find(clause, function(other) return other.tag == "SubLink" end)
    if not (item.name and is_certain) then
      refuse(draft.target, "needs a table's name before %s in WHEN NOT MATCHED", node.fields[1].sval)
    end
    add(overrides, template.token("prepend", draft.statement:span(node), quote.name(item.name) .. "."))
  end)
end

-- The source, and the condition after ON.
local function join_spans(draft)
  local statement, using = draft.statement, draft.target.span.last + 1
  while statement:word(using) ~= "using" do using = using + 1 end
  local condition = statement:span(draft.query.node.joinCondition)
  local on = condition.first - 1
  while statement.tokens.kind[on] == "(" do on = on - 1 end
  return { first = using + 1, last = on - 1 }, condition
end

-- Whether the source is on every node, and gives the same rows each time, as a VALUES list does.
local function is_repeatable_source(draft)
  local query = draft.query
  if query.properties.volatile or query.ctes[1] then return false end
  for _, other in ipairs(draft.statement.queries) do
    if other.node.limitCount or other.node.limitOffset or other.node.distinctClause then return false end
  end
  return not colocation.tables(query)[2]
end

-- Returns the FROM clause of the query that decides, and SQL that is NULL in it only where no row has matched.
local function joined(draft, is_outer)
  local source, condition = join_spans(draft)
  local pieces, marker = { " FROM ", source, is_outer and " LEFT JOIN " or " JOIN " }, nil
  for _, name in ipairs(draft.read) do
    if definition_of(draft, name).not_null then marker = column_sql(draft, name) end
  end
  -- An outer join cannot run on the nodes, so they are asked only for the rows that match.
  local narrows = is_repeatable_source(draft) and not draft.target.whole_row
  if not is_outer or marker and not narrows then
    add(pieces, target_pieces(draft))
  else
    if draft.target.whole_row then refuse(draft.target, "can use its whole row only if a column is NOT NULL") end
    add(pieces, "(SELECT " .. columns_sql(draft, draft.read), draft.read[1] and ", " or "")
    add(pieces, "true AS moonshard_found FROM ", target_pieces(draft))
    if narrows then add(pieces, " WHERE EXISTS (SELECT FROM ", source, " WHERE ", condition, ")") end
    add(pieces, ") AS " .. draft.alias)
    marker = draft.alias .. ".moonshard_found"
  end
  return add(pieces, " ON ", condition), marker or "true"
end

local function plan_clauses(draft, operator)
  local statement, clauses, overrides, inserts = draft.statement, draft.query.node.mergeWhenClauses, {}, {}
  local is_outer = false
  for _, clause in ipairs(clauses) do
    is_outer = is_outer or not clause.matched
    for _, column in ipairs(clause.targetList or NONE) do
      if column.indirection then refuse(draft.target, "cannot set a part of the column %s", column.name) end
    end
  end
  local from, marker = joined(draft, is_outer)
  local update, delete = plan_updates(draft, clauses), nil
  local with = draft.query.ctes[1] and { first = statement:whole().first, last = draft.target.span.first - 3 }
  local decision = { with or "", " SELECT CASE" }
  for number, clause in ipairs(clauses) do
    local command, step = clause.commandType, nil
    add(decision, (" WHEN %s IS %sDISTINCT FROM NULL"):format(marker, clause.matched and "" or "NOT "))
    if clause.condition then add(decision, " AND (", statement:span(clause.condition), ")") end
    add(decision, (" THEN ARRAY['%d'"):format(number))
    if command == "CMD_INSERT" then
      step = insert_step(draft, clause, decision)
      add(inserts, step)
    elseif command ~= "CMD_NOTHING" then
      delete = delete or command == "CMD_DELETE" and delete_step(draft) or nil
      step = command == "CMD_DELETE" and delete or update
      add_matched_cells(draft, clause, decision)
    end
    add(decision, "]")
    if not clause.matched then qualify_source_columns(draft, clause, overrides) end
    operator.step_of[tostring(number)] = step
  end
  add(decision, " END", unpack(from))
  operator.decide = { kind = "substatement", inputs = {}, is_first = true,
    template = template.compose(draft.context, decision, overrides) }
  operator.lock = (update or delete) and lock_step(draft) or nil
  -- Deletes come first and inserts last, so that a row can take a unique value that another gives up.
  add(add(add(operator.steps, delete), update), unpack(inserts))
  add(add(add(operator.inputs, operator.decide), operator.lock), unpack(operator.steps))
end

local function may_write_sql(draft, node)
  local name, tests = quote.string(quote.qualified(draft.relation.schema, node.table)), { "true" }
  for _, clause in ipairs(draft.query.node.mergeWhenClauses) do
    local privilege = clause.commandType:match "^CMD_(.*)"
    if privilege == "DELETE" then
      add(tests, ("pg_catalog.has_table_privilege(%s, 'DELETE')"):format(name))
    elseif privilege ~= "NOTHING" then
      add(tests, ("pg_catalog.has_any_column_privilege(%s, '%s')"):format(name, privilege))
      for i in ipairs(clause.targetList or clause.values or NONE) do
        local column = quote.string((clause.targetList or draft.relation.columns)[i].name)
        add(tests, ("pg_catalog.has_column_privilege(%s, %s, '%s')"):format(name, column, privilege))
      end
    end
  end
  return "SELECT pg_catalog.current_setting('transaction_read_only') = 'off', " .. table.concat(tests, " AND ")
end

---@param context moonshard.Context
---@return moonshard.DistributedPlan
function merge.plan(context)
  local statement = context.statement
  local query = statement.query --[[@as moonshard.Query]]
  local target = assert(query.target)
  query_properties.find(statement, context.catalog)
  if inputs.locks_rows(query) then refuse(target, "cannot have FOR UPDATE or FOR SHARE") end
  ---@type moonshard.MergeDraft
  local draft = {
    context = Context.new(statement, context.rules, context.catalog), statement = statement, query = query,
    target = target, relation = assert(target.relation), alias = quote.name(target.name), keys = {}, read = {},
    assigned = {},
  }
  find_identity(draft)
  local node = target.table.nodes[1]
  local operator = {
    kind = "merge", table = target.table, inputs = {}, steps = {}, step_of = {},
    check = derived_table.probe(context) or refuse(target, "cannot be planned without its tables' definitions"),
    check_place = { source = node.source, [target.index] = node }, is_volatile = query.properties.volatile,
    tier = "gather", reason = "a query decides what to do with each row, and then ordinary writes do it",
  }
  plan_clauses(draft, operator)
  operator.needs_exact_text, operator.may_write = draft.needs_exact_text, may_write_sql(draft, node)
  return { kind = "distributed", operator = operator, probe = statement.has_params and operator.check or nil,
    probe_place = operator.check_place }
end

return merge
