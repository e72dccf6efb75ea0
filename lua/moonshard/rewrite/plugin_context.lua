-- The `ctx` that every plugin gets, built-in or not. It has what docs/plugin-api.md describes and nothing else, so
-- the planner's own context, which stands behind it, is free to change.
local assigned = require "moonshard.rewrite.assigned"
local constants = require "moonshard.rewrite.constants"
local list_edits = require "moonshard.rewrite.list_edits"
local physical = require "moonshard.rewrite.physical"

---@alias moonshard.Where moonshard.Span|moonshard.Node
---@alias moonshard.ReadValue fun(call: moonshard.Execution): any

---@class moonshard.PluginContext
---@field statement moonshard.Statement
---@field replace fun(self, where: moonshard.Where, ...: moonshard.Piece)
---@field prepend fun(self, where: moonshard.Where, ...: moonshard.Piece)
---@field append fun(self, where: moonshard.Where, ...: moonshard.Piece)
---@field hole fun(self, fill: moonshard.Fill, options?: moonshard.HoleOptions): moonshard.Hole
---@field restrict fun(self, item: moonshard.Item, ...: moonshard.Piece)
---@field column fun(self, item: moonshard.Item, name: string): string
---@field check fun(self, check: fun(call: moonshard.Execution))
---@field constant fun(self, node: moonshard.Node): moonshard.ReadValue?
---@field transform fun(self, position: integer, apply: (fun(text: string): string), typmod?: function)
---@field mark_derived fun(self, item: moonshard.Item)
---@field use fun(self, name: string, ...: any)
---@field quote_name fun(self, name: string): string
---@field relations_named fun(self): moonshard.Node[]
---@field assigned fun(self, query: moonshard.Query, column: string): moonshard.ReadValue|false|nil
---@field list fun(self, node: moonshard.Node): moonshard.List?
---@field cells fun(self, list: moonshard.List, column: integer): moonshard.CellValue?
---@field elements fun(self, list: moonshard.List): moonshard.ReadValue?
---@field is_retyped fun(self, node: moonshard.Node): boolean
---@field keep_items fun(self, list: moonshard.List, keep: moonshard.KeepItems)
---@field replace_cells fun(self, list: moonshard.List, column: integer, value: moonshard.CellValue)
---@field add_cells fun(self, list: moonshard.List, value: moonshard.CellValue)
---@field keep_name fun(self, output: moonshard.Column)
local PluginContext = {}
local METATABLE = { __index = PluginContext }

-- The key of the planner's context. No plugin has it.
local INNER = {}

---@return moonshard.Context
local function inner(ctx)
  if type(ctx) ~= "table" or not ctx[INNER] then error("a method of the context is called with a colon", 3) end
  return ctx[INNER]
end

-- These are tail calls, so a method that blames its caller names the plugin's line.
for _, name in ipairs {
  "replace", "prepend", "append", "hole", "restrict", "column", "check", "constant", "transform", "use", "quote_name",
  "relations_named", "mark_derived",
} do
  PluginContext[name] = function(ctx, ...)
    local context = inner(ctx)
    return context[name](context, ...)
  end
end

for name, method in pairs {
  assigned = assigned, list = constants.list, cells = constants.cells, elements = constants.elements,
  is_retyped = constants.is_retyped, keep_items = list_edits.keep_items, replace_cells = list_edits.replace_cells,
  add_cells = list_edits.add_cells, keep_name = physical.keep_name,
} do
  PluginContext[name] = function(ctx, ...)
    return method(inner(ctx), ...)
  end
end

---@param i integer
---@return string text that of the token. If it is a literal, the plan is reused only for that literal.
function PluginContext:literal(i)
  local statement = inner(self).statement
  local slot = statement.tokens.slot[i]
  return slot and statement:pin(slot) or statement:token_text(i)
end

-- Before sharding there are no units, and the statement's keys have not been found.
---@return moonshard.Context
local function sharded(ctx, method)
  local context = inner(ctx)
  if context.is_early then error(('ctx:%s works only with after = "sharding"'):format(method), 3) end
  return context
end

---@param item moonshard.Item|moonshard.DdlItem
---@return moonshard.Hole name that of the physical table which the unit uses
function PluginContext:physical_name(item)
  local context = sharded(self, "physical_name")
  if type(item) ~= "table" or not (item.table and item.table.kind == "sharded") then
    error("expected a sharded table of this statement", 2)
  end
  return context:physical_name(item)
end

---@return moonshard.RowType[]
function PluginContext:row_types()
  return physical.row_types(sharded(self, "row_types"))
end

---@param kind "table"|"index"|"constraint"
---@return moonshard.ObjectName[]
function PluginContext:object_names(kind)
  return physical.object_names(sharded(self, "object_names"), kind)
end

---@return moonshard.ListedObject[]
function PluginContext:listed_objects()
  return physical.listed_objects(sharded(self, "listed_objects"))
end

---@return moonshard.KeyList[] lists those that are compared with a sharding column
function PluginContext:key_lists()
  return sharded(self, "key_lists").facts.lists or {}
end

local function generated_key(call, row)
  return call.row_keys[row]
end

---@class moonshard.InsertedRows
---@field rows? moonshard.List nil for DEFAULT VALUES
---@field names? string[] the column of each cell
---@field key? { column: string, cell: integer?, value: moonshard.CellValue } the key to generate

---@return moonshard.InsertedRows? insert nil unless the engine deals the rows of an INSERT out to the units
function PluginContext:insert()
  local insert = sharded(self, "insert").facts.insert
  if not insert or insert.from_query or insert.target.table.kind == "single" then return nil end
  local key = insert.generated
  return { rows = insert.rows, names = insert.names,
    key = key and { column = key.column, cell = key.cell, value = generated_key } }
end

---@param schema string|nil
---@param name string
function PluginContext:encrypted_columns(schema, name)
  return inner(self).rules:encrypted_columns(schema, name)
end

---@param schema string|nil
---@param name string
function PluginContext:masked_columns(schema, name)
  return inner(self).rules:masked_columns(schema, name)
end

---@param context moonshard.Context
---@return moonshard.PluginContext
return function(context)
  return setmetatable({ statement = context.statement, [INNER] = context }, METATABLE)
end
