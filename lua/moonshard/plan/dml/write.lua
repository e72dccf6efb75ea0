-- Builds the operators of a write that spans nodes. At the bottom is the one that writes: Insert, Modify or Broadcast.
-- Every other is wrapped around it, and works before it, after it, or both. For a child table's upsert:
--   Evaluate <- Lookup <- Stored Keys <- Parent Check <- Shard Key Check <- Insert <- the Spools that its SQL reads
local layout = require "moonshard.sql.layout"
local template = require "moonshard.rewrite.template"

---Columns that an operator can have the write add to RETURNING, on the calls where it needs them.
---@class moonshard.ExtraColumns
---@field width integer how many
---@field separator moonshard.Hole RETURNING or a comma
---@field list moonshard.Hole

---@class moonshard.Write: moonshard.Operator
---@field table moonshard.Table the one that it writes
---@field template moonshard.Template
---@field has_returning boolean the user's statement has RETURNING
---@field extra_columns moonshard.ExtraColumns[]

---@class moonshard.BroadcastOperator: moonshard.Write
---@field tables moonshard.Conditions[] every table in the template
---@field depends_on_rows? boolean what it writes depends on the rows that it finds, so another writer can change that
---@field effect? moonshard.ExtraColumns tells which rows it wrote, and how; nil if no column does
---@field overwrite? moonshard.Overwrite

---@class moonshard.WriteBuilder
---@field context moonshard.Context
---@field query moonshard.Query
---@field overrides moonshard.Token[] which replace what the write reads on other nodes
---@field qualifier moonshard.Piece of the target's columns, in the rewritten statement
---@field write table the operator that writes
---@field private root moonshard.Operator
local Builder = {}
Builder.__index = Builder

---@param context moonshard.Context
---@param overrides moonshard.Token[]
---@param write table the writing operator's kind, tier, reason and own fields. A broadcast table gets a Broadcast.
---@param tables moonshard.Conditions[]
---@return moonshard.WriteBuilder
function Builder.new(context, overrides, write, tables)
  local query = context.statement.query --[[@as moonshard.Query]]
  local target = assert(query.target)
  if target.table.kind == "broadcast" then
    write = { kind = "broadcast", tier = "copies", reason = "every copy gets the same write", tables = tables }
  end
  write.table, write.has_returning, write.extra_columns = target.table, query.node.returningList ~= nil, {}
  local qualifier = context:qualifier(target)
  return setmetatable({
    context = context, query = query, overrides = overrides, qualifier = qualifier, write = write, root = write,
  }, Builder)
end

---A column of the written row, as text that is the same whatever DateStyle says.
---@param name string
---@param qualifier? moonshard.Piece of another row
---@return moonshard.Piece[]
function Builder:text_of(name, qualifier)
  return { "pg_catalog.to_json(", qualifier or self.qualifier, "." .. self.context:quote_name(name) .. ") #>> '{}'" }
end

---Makes room in RETURNING. The operator asks for the columns with `ask_for` in exec/write.lua, before the write runs.
---@param columns moonshard.Piece[][] an expression for each
---@return moonshard.ExtraColumns
function Builder:extra_columns(columns)
  local pieces = {}
  for i, column in ipairs(columns) do
    pieces[#pieces + 1] = i > 1 and ", " or nil
    table.move(column, 1, #column, #pieces + 1, pieces)
  end
  local extra = { width = #columns, separator = { as = "sql" }, list = { as = "sql", otherwise = pieces } }
  table.insert(self.write.extra_columns, extra)
  return extra
end

---@return moonshard.Piece[] pieces the holes for all the extra columns, which follow the statement's text
function Builder:ending()
  local pieces = {}
  for i, extra in ipairs(self.write.extra_columns) do pieces[2 * i - 1], pieces[2 * i] = extra.separator, extra.list end
  return pieces
end

---Puts an operator around all that is built so far.
---@param operator table its kind and own fields
function Builder:wrap(operator)
  local input = self.root
  operator.inputs, operator.tier, operator.reason = { input }, operator.tier or input.tier,
    operator.reason or input.reason
  self.root = operator
end

---@return moonshard.Operator root
function Builder:finish()
  local write, overrides = self.write, table.move(self.overrides, 1, #self.overrides, 1, {})
  local token = template.token("append", layout.span(self.context.statement, self.query), unpack(self:ending()))
  overrides[#overrides + 1] = token.pieces[1] and token or nil
  write.template = template.whole(self.context, overrides[1] and overrides)
  write.inputs = write.template.inputs or {}
  return self.root
end

return Builder
