-- Writes the Lock Rows operator: the columns that identify a candidate row, and the query that locks chosen ones.
local add = require("moonshard.util.collections").add
local any = require("moonshard.util.collections").any
local colocation = require "moonshard.plan.analysis.colocation"
local layout = require "moonshard.sql.layout"
local template = require "moonshard.rewrite.template"

local row_locks = {}

---What rules/lock_rows.lua decides.
---@class moonshard.RowLocks
---@field keys { item: moonshard.Item, name: string, stored: string }[] the columns that identify the locked rows
---@field by_version? boolean a table has no primary key, so an UPDATE gives its row another identity
---@field skips? boolean SKIP LOCKED
---@field waits? boolean neither that nor NOWAIT

---@class moonshard.LockedTable
---@field index integer of its item
---@field schema string
---@field columns string[] the stored names of its keys

---Its input gives the candidates: the query's columns, then the node's number, the identity, and each key.
---@class moonshard.LockRowsOperator: moonshard.Operator
---@field scatter moonshard.Scatter the candidates'
---@field template moonshard.Template locks some candidates of one node; it gives the query's columns and the identity
---@field arrays moonshard.Hole[] in the template: for their identities, and then for each key
---@field skip_locked? moonshard.Hole at its end
---@field row_count? moonshard.Hole in the candidates' LIMIT
---@field reads_unlocked? boolean the query also reads a table whose rows it does not lock
---@field followed? moonshard.LockedTable if the query locks one plain table, whose rows' versions form a chain
---@field by_version? boolean as in RowLocks, like the two below
---@field skips? boolean
---@field waits? boolean

local function column(context, key)
  return context:qualifier(key.item), "." .. context:quote_name(key.name)
end

local function identity(context, keys)
  local pieces = {}
  for i, key in ipairs(keys) do add(pieces, i == 1 and "ROW(" or ", ", column(context, key)) end
  return unpack(add(pieces, ")::pg_catalog.text"))
end

local function lock_query(context, query, keys, operator)
  local statement = context.statement
  local clauses = layout.clauses(statement, query)
  local pieces = { { first = layout.span(statement, query).first, last = clauses.select.last } }
  add(pieces, query.node.targetList and ", " or " ", identity(context, keys))
  add(pieces, " AS moonshard_row ", clauses.from, " WHERE ")
  if clauses.where then add(pieces, "(", { first = clauses.where.first + 1, last = clauses.where.last }, ") AND ") end
  -- The tests on the keys can use an index. With two keys they match too many pairs, so the identity decides.
  for i, key in ipairs(keys) do
    add(add(pieces, column(context, key)), " = ANY (", operator.arrays[i + 1], ") AND ")
  end
  add(add(pieces, identity(context, keys)), " = ANY (", operator.arrays[1], ")")
  if clauses.window then add(pieces, " ", clauses.window) end
  if clauses.order then add(pieces, " ", clauses.order) end
  return template.compose(context, add(pieces, " ", clauses.lock, operator.skip_locked))
end

---@return moonshard.LockedTable?
local function only_table(keys)
  local item, columns = keys[1].item, {}
  for i, key in ipairs(keys) do
    if key.item ~= item then return nil end
    columns[i] = key.stored
  end
  local relation = item.relation
  return relation and relation.kind == "r" and { index = item.index, schema = relation.schema, columns = columns }
    or nil
end

---@param context moonshard.Context
---@param node moonshard.LogicalMerge with `locks`
---@param overrides moonshard.Token[] gets the token that takes the locking clause out of the shards' query
---@return moonshard.LockRowsOperator operator to which the caller adds `scatter`, `row_count` and its input
---@return moonshard.Piece[] columns to add to the shards' select list
function row_locks.plan(context, node, overrides)
  local query, locks = node.query, assert(node.locks)
  local operator = { kind = "lock_rows", by_version = locks.by_version, skips = locks.skips, waits = locks.waits }
  operator.arrays, operator.followed = {}, only_table(locks.keys)
  operator.reads_unlocked = any(colocation.tables(query), function(item)
    return not any(locks.keys, function(key) return key.item == item end)
  end) or nil
  for i = 1, #locks.keys + 1 do operator.arrays[i] = { as = "parameter", placeholder = "{}" } end
  if locks.waits and not query.node.lockingClause[2] then operator.skip_locked = { as = "sql", placeholder = {} } end
  operator.template = lock_query(context, query, locks.keys, operator)
  table.insert(overrides, template.token("replace", layout.clauses(context.statement, query).lock, ""))

  local number = { as = "literal", fill = function(_, place) return place[operator.scatter.driver.index].index end }
  local columns = { query.node.targetList and ", " or " ", number, " AS moonshard_node, " }
  add(add(columns, identity(context, locks.keys)), " AS moonshard_row")
  for i, key in ipairs(locks.keys) do
    -- JSON's text of a value is the same whatever DateStyle says.
    add(add(columns, ", pg_catalog.to_json(", column(context, key)), ") #>> '{}' AS moonshard_key_" .. i)
  end
  return operator, columns
end

return row_locks
