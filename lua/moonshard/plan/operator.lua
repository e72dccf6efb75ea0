-- The operators of a read that spans nodes, as plain data. exec/operators/ has the file that runs each kind.
--
--   SELECT id FROM t_order ORDER BY created LIMIT 3     Limit <- MergeSort <- Scatter
--   SELECT count(*) FROM t_order                        Finish <- Spool <- Append <- Scatter
local operator = {}

---One step of a plan. It is cached with the plan, so nothing writes to it once planning is over.
---@class moonshard.Operator
---@field kind string the name of its file in exec/operators/
---@field inputs moonshard.Operator[] the operators whose rows it needs
---@field tier? string on the root of a query, like `reason`: what `engine:plan` reports
---@field reason? string

---Sends SQL to the shards. Its inputs are the Spools whose rows that SQL holds.
---@class moonshard.ScatterOperator: moonshard.Operator
---@field scatters moonshard.Scatter[] one, or one for each arm of a UNION ALL; all give the same columns
---@field targets? moonshard.TargetRows of a plain FOR UPDATE
---@field reads_latest? boolean it serves FOR UPDATE or its kin, which want a row's latest version, not a snapshot's
---@field skips? boolean it serves SKIP LOCKED, whose rows need not be those of one moment
---@field locks? boolean its SQL may wait for row locks, so the nodes take their turns as they do for a write

---@class moonshard.SortKey
---@field output? integer its place among the selected columns
---@field hidden? integer its place among the columns that were added for sorting
---@field suffix string its direction and place for NULL, as SQL
---@field descending? boolean
---@field nulls_first? boolean
---@field bytewise? boolean it is text in the C collation
---@field native? boolean the C core can compare it

---A Sort or a MergeSort.
---@class moonshard.SortOperator: moonshard.Operator
---@field order moonshard.SortKey[]
---@field hidden integer how many columns were added for sorting; it drops them
---@field label string the table that it reads, for messages
---@field distinct? moonshard.SortKey[] the keys of DISTINCT ON; empty for plain DISTINCT
---@field has_runs? boolean rows with equal keys come from one set-returning call, and keep their order

---@class moonshard.LimitBound
---@field fixed? integer
---@field value? moonshard.Value
---@field template? moonshard.Template has PostgreSQL evaluate it, when the engine cannot

---Its first input gives the rows. Any others are the Spools of subqueries in LIMIT or OFFSET.
---@class moonshard.LimitOperator: moonshard.Operator
---@field limit? moonshard.LimitBound
---@field offset? moonshard.LimitBound
---@field with_ties boolean
---@field row_count? moonshard.Hole in the shards' LIMIT; it gets offset + limit

---Keeps its input's rows in memory, and supplies them as a SELECT to the SQL that has its hole.
---@class moonshard.SpoolOperator: moonshard.Operator
---@field hole moonshard.Hole
---@field label string the tables that it reads, for messages
---@field names? string[] for its columns, if not their own
---@field type_holes? table<integer, moonshard.Hole> by column: gets the name of its type
---@field reduction? string for EXPLAIN: how the shards have grouped its rows
---@field indexes? integer[][] the table's indexes, by column position
---@field probed? boolean it is read again for each row of an outer query
---@field correlation? moonshard.Correlation
---@field key_filter? moonshard.KeyFilter lets the keys of other Spools filter its input
---@field is_filtered? boolean its input may give only some of a table's rows
---@field key_limit? integer it is read only for its keys, which are incomplete if it has this many rows
---@field apart? boolean the statement joins it with nothing
---@field meets_tables? boolean it may be joined with tables that are read in place

---Has one server run SQL over the rows of its inputs, which are Spools.
---@class moonshard.FinishOperator: moonshard.Operator
---@field inputs moonshard.SpoolOperator[]
---@field template moonshard.Template
---@field source? string where it must run, if that matters

---Runs its input, a Finish, on some rows of one Spool, and then on those others that can still add to the answer.
---@class moonshard.FirstMatchOperator: moonshard.Operator
---@field driver moonshard.SpoolOperator that Spool
---@field positions integer[] its columns that the Finish selects

---Adds to a list of inputs the Spools that a template quotes.
---@param inputs moonshard.Operator[]
---@param template moonshard.Template?
function operator.add_inputs(inputs, template)
  for _, input in ipairs(template and template.inputs or {}) do inputs[#inputs + 1] = input end
end

---@param scatters moonshard.Scatter[]
---@return moonshard.ScatterOperator
function operator.scatter(scatters)
  local inputs, locks = {}, nil
  for _, scatter in ipairs(scatters) do
    operator.add_inputs(inputs, scatter.template)
    locks = locks or scatter.waits
  end
  return { kind = "scatter", inputs = inputs, scatters = scatters, locks = locks }
end

---@param scatters moonshard.Scatter[]
---@return moonshard.Operator append gives the units' rows as they are
function operator.append(scatters)
  return { kind = "append", inputs = { operator.scatter(scatters) } }
end

---@param template moonshard.Template
---@param source? string
---@return moonshard.FinishOperator
function operator.finish(template, source)
  return { kind = "finish", inputs = template.inputs or {}, template = template, source = source }
end

---@param root moonshard.Operator
---@param seen? table<moonshard.Operator, true>
---@return integer count of the Scatters in its tree
function operator.count_scatters(root, seen)
  seen = seen or {}
  if seen[root] then return 0 end
  seen[root] = true
  local count = root.kind == "scatter" and 1 or 0
  for _, input in ipairs(root.inputs) do count = count + operator.count_scatters(input, seen) end
  return count
end

return operator
