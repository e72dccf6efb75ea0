-- The logical plan: the tree that the rules rewrite. It says what runs where, and holds no templates.
-- emit.lua turns the finished tree into operators.
local logical = {}

---@class moonshard.Logical
---@field kind string
---@field inputs? moonshard.Logical[]

---Kind "query": a query of which nothing is decided yet.
---@class moonshard.LogicalQuery: moonshard.Logical
---@field query moonshard.Query
---@field with? moonshard.Piece[] a WITH clause to put before it
---@field target? moonshard.Item of a write: it stays in place, and all else that is not broadcast is fetched
---@field is_shared? boolean several nodes will run that write, and must all see the same rows
---@field for_shards? boolean the inputs may be sent to the shards, so single tables are fetched too
---@field fetches_copies? boolean broadcast tables are fetched too

---Kind "sharded": the shards can compute the rows of the query's FROM and WHERE.
---@class moonshard.LogicalSharded: moonshard.LogicalQuery
---@field branches moonshard.LogicalBranch[] the rows are those of all the branches together
---@field arms? moonshard.Query[] of the UNION ALL that the branches come from

---One share of a query's rows, for which each node of some tables gets the same SQL.
---@class moonshard.LogicalBranch
---@field tables moonshard.Item[] all that its SQL names
---@field distribution moonshard.Distribution
---@field overrides moonshard.Token[] what sets its SQL apart from that of the other branches

---Kind "merge": the shards run the query, and their rows are appended, merged or sorted.
---@class moonshard.LogicalMerge: moonshard.LogicalSharded
---@field order moonshard.SortKey[]
---@field hidden moonshard.Node[] the sort keys that the query does not select
---@field distinct? moonshard.SortKey[]
---@field has_runs? boolean
---@field locks? moonshard.RowLocks the shards give candidates without locking them, and these are then locked in order
---@field waits_on_shards? boolean without `locks`: the shards' query itself may wait for row locks
---@field tier "concat"|"ordered"|"finish"
---@field reason string

---Kind "aggregate": the shards compute partial aggregates, and one server combines them.
---@class moonshard.LogicalAggregate: moonshard.LogicalSharded
---@field selected moonshard.Piece[][] the shards' select list
---@field grouped integer[] the positions in it that they group by
---@field dependents string[] columns to add to the final GROUP BY
---@field type_holes table<integer, moonshard.Hole>
---@field overrides moonshard.Token[] turn the query's expressions into those over the partial rows

---Kind "gather": one server runs the query, with each input's text replaced by its rows.
---@class moonshard.LogicalGather: moonshard.LogicalQuery
---@field inputs (moonshard.LogicalFetch|moonshard.LogicalSubplan)[]
---@field queries moonshard.Query[] those whose text that server runs
---@field in_place table<moonshard.Item, true> the tables that it reads itself
---@field unfetched moonshard.LogicalFetch[] those and the tables around an IN subquery: they can give keys
---@field rewrites? moonshard.Token[] take out the tests that the shards apply; nil if other SQL will read the inputs
---@field first_match? { driver: moonshard.LogicalFetch, columns: moonshard.Column[] } it selects only these columns
---of that input, and may be run on the input's rows in parts
---@field source? string where it must run
---@field reason? string

---Kind "subplan": an input of a gather that is a query with a plan of its own, which is its one input.
---@class moonshard.LogicalSubplan: moonshard.LogicalQuery
---@field tables moonshard.Item[] all that it reads
---@field semi_joins? moonshard.LogicalSemiJoin[] the other inputs whose keys may filter it
---@field key_filter? moonshard.KeyFilter where its SQL takes those keys
---@field probed? boolean it is read again for each row of an outer query

---Kinds "table" and "subquery": an input of a gather that is a table, or a FROM subquery that each node can run.
---@class moonshard.LogicalFetch: moonshard.Logical
---@field item moonshard.Item
---@field tables moonshard.Item[] all that its SQL names
---@field distribution moonshard.Distribution
---@field conditions moonshard.Condition[] those in force at the item
---@field neighbours moonshard.Neighbour[] the items that are inner-joined with it
---@field semi_joins? moonshard.LogicalSemiJoin[] the other inputs whose keys may filter it
---@field key_filter? moonshard.KeyFilter where its SQL takes those keys
---@field where moonshard.Piece[][] the conditions that the shards apply; rules add to it
---@field overrides moonshard.Token[] those that `where` and `grouping` need
---@field grouping? moonshard.Grouping the shards group the rows, and the final query is rewritten to match
---@field keeps_rows? boolean they must not be grouped
---@field probed? boolean it is read again for each row of an outer query

---@class moonshard.Neighbour
---@field item moonshard.Item
---@field conditions moonshard.Condition[]

---What a file in rules/ returns.
---@class moonshard.Rule
---@field matches table<string, true> the kinds of node that it is tried on
---@field apply fun(context: moonshard.Context, node: any, planner: moonshard.RulePlanner): moonshard.Logical?
---gives the node to put in its place, or nothing if it does not apply or has changed the node itself

---Tries a rule on every node of a tree, inputs first. The tree below a "subplan" is finished, and is left alone.
---@param context moonshard.Context
---@param node moonshard.Logical
---@param rule moonshard.Rule
---@param planner moonshard.RulePlanner
---@return moonshard.Logical
function logical.rewrite(context, node, rule, planner)
  for i, input in ipairs(node.kind ~= "subplan" and node.inputs or {}) do
    node.inputs[i] = logical.rewrite(context, input, rule, planner)
  end
  return rule.matches[node.kind] and rule.apply(context, node, planner) or node
end

return logical
