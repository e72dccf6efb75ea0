-- The rewrite context: all that is known about one statement while it is planned, and the tokens (edits of its text)
-- that plugins and the planner have added. Plugins see it through rewrite/plugin_context.lua.
local constants = require "moonshard.rewrite.constants"
local errors = require "moonshard.util.errors"
local fragment = require "moonshard.ffi.fragment"
local pack = require "moonshard.util.pack"
local plugin_context = require "moonshard.rewrite.plugin_context"
local plugin_errors = require "moonshard.util.plugin_errors"
local quote = require "moonshard.sql.quote"
local registry = require "moonshard.registry"
local restriction = require "moonshard.rewrite.restriction"
local token_order = require "moonshard.rewrite.token_order"
local tree = require "moonshard.sql.tree"

---What a token writes: SQL text, a span of the original (with its own tokens), an expression, or a hole.
---@alias moonshard.Piece string|moonshard.Span|moonshard.Node|moonshard.Hole|moonshard.NestedPiece

---Pieces that are written under tokens of their own. See `template.nested`.
---@class moonshard.NestedPiece
---@field nested moonshard.Piece[]
---@field starting table<integer, moonshard.Token[]>

---One edit of the text, from SQL token `first` to `last`.
---@class moonshard.Token
---@field action "replace"|"prepend"|"append"
---@field first integer
---@field last integer
---@field pieces moonshard.Piece[]
---@field generator? string
---@field order? integer its place before sorting, which breaks ties
---@field overrides? boolean it belongs to one template, and wins over the others on its span

---@class moonshard.Context
---@field statement moonshard.Statement
---@field rules moonshard.Rules
---@field catalog moonshard.Catalog
---@field facts table what the planner has found out about the statement
---@field starting? table<integer, moonshard.Token[]> the first `indexed` tokens, by where they start
---@field indexed? integer
---@field tokens moonshard.Token[]
---@field transforms moonshard.Transform[]
---@field checks moonshard.Hole[]
---@field restrictions table<table, { pieces: moonshard.Piece[], tail: integer }> by query or item
---@field matches_by_text? boolean the statement has a GROUP BY or a DISTINCT
---@field derived table<moonshard.Item, true> tables that a subquery stands for
---@field reader table the router's functions that read a call's literals and parameters
---@field is_early? boolean the decorators before sharding are running
---@field reshaped_by? integer the first decorator that shows a table with other columns than it has
---@field sample? moonshard.Sample when the statement is one
---@field entered_list? boolean a plugin has named something inside one of the sample's lists
---@field private for_plugins? moonshard.PluginContext
---@field private edits table<integer, moonshard.ListEdit>
---@field author string the plugin that is running
local Context = {}
Context.__index = Context

---@param statement moonshard.Statement
---@param rules moonshard.Rules
---@param catalog moonshard.Catalog
---@param reader? table see `moonshard.PlanRequest`
---@return moonshard.Context
function Context.new(statement, rules, catalog, reader)
  local context = { statement = statement, rules = rules, catalog = catalog, facts = {}, tokens = {}, edits = {} }
  context.reader, context.transforms, context.checks, context.restrictions = reader, {}, {}, {}
  context.derived = {}
  return setmetatable(context, Context)
end

---Runs a function of a plugin, which is named in the tokens that it adds and if it fails.
---@param plugin moonshard.Rewriter
---@param method fun(ctx: moonshard.PluginContext, ...)
---@param ... any
---@return any result
function Context:run(plugin, method, ...)
  local outer = self.author
  self.author = plugin.name
  self.for_plugins = self.for_plugins or plugin_context(self)
  local ok, failure = pcall(method, self.for_plugins, ...)
  self.author = outer
  if ok then return failure end
  local is_too_deep = type(failure) == "string" and failure:find("stack overflow", 1, true)
  if is_too_deep and plugin.built_in then error(failure, 0) end
  plugin_errors.raised(registry.title(plugin), method, failure)
end

---@param decorator moonshard.Rewriter
---@param method "decorate"|"decorate_definition"
function Context:decorate(decorator, method)
  if decorator[method] then self:run(decorator, decorator[method]) end
  for _, generator in ipairs(method == "decorate" and decorator.generators or {}) do
    self:run(generator, generator.generate)
  end
end

---Runs a token generator or parameter rewriter on this statement.
---@param name string one that the plugin lists in `uses`
---@param ... any passed on to its `generate`
function Context:use(name, ...)
  local generator = self.rules.generators[name:lower()]
  if not generator then error(("no token generator or parameter rewriter is named %s"):format(name), 2) end
  if generator.standalone then error(('list "%s" in the plugin\'s `uses`'):format(name), 2) end
  self:run(generator, generator.generate, ...)
end

-- Notes that a plugin on trial has looked inside a list. See `enters_list` in rewrite/passes.lua.
local function note_use(context, span)
  local list_at = context.sample and context.sample.list_at
  if not list_at then return end
  local first, last = list_at[span.first], list_at[span.last]
  local starts_inside = first and (first == last or list_at[span.first - 1] == first)
  if starts_inside or (last and list_at[span.last + 1] == last) then context.entered_list = true end
end

-- A fault is raised at the line that called the context's method.
local function span_of(context, where, level)
  local statement = context.statement
  local span = type(where) == "table" and (where.first and where or where.at and statement:span(where))
  local first, last = span and span.first, span and span.last
  if type(first) ~= "number" or type(last) ~= "number" or not (statement.depth[first] and statement.depth[last]) then
    error("expected a span or an expression of this statement", level)
  end
  note_use(context, span)
  return span --[[@as moonshard.Span]]
end

-- Quoting protects a value only outside comments and quotes, so a plugin's text must close those that it opens.
---@return string ending a line break, if the text needs one
local function ending_of(text, is_last, level)
  local open = fragment.left_open(text)
  if not open then return "" end
  if open == "line" and is_last then return "\n" end
  error(("the text %q leaves a comment, a string or a quoted name open"):format(text), level)
end

local function pieces_of(context, pieces)
  local count, text_from = pieces.n or #pieces, 1
  for i = 1, count do
    local piece = pieces[i]
    if type(piece) ~= "string" and type(piece) ~= "table" then
      error(("a piece is SQL text, a span, an expression or a hole, not %s"):format(type(piece)), 3)
    end
    if type(piece) == "table" and not piece.as and not piece.nested then pieces[i] = span_of(context, piece, 4) end
    if type(piece) ~= "string" then
      text_from = i + 1
    elseif i == count or type(pieces[i + 1]) ~= "string" then
      pieces[i] = piece .. ending_of(table.concat(pieces, "", text_from, i), i == count, 4)
    end
  end
  return pieces
end

---@param action "replace"|"prepend"|"append"
---@param where moonshard.Span|moonshard.Node
---@param pieces moonshard.Piece[]
function Context:add(action, where, pieces)
  local span = span_of(self, where, 4)
  local token = { action = action, first = span.first, last = span.last, pieces = pieces, generator = self.author }
  table.insert(self.tokens, token)
end

---Writes the pieces in place of a span or an expression. Strings are SQL, written as they are.
---@param where moonshard.Span|moonshard.Node
---@param ... moonshard.Piece
function Context:replace(where, ...)
  self:add("replace", where, pieces_of(self, pack(...)))
end

---@param where moonshard.Span|moonshard.Node
---@param ... moonshard.Piece
function Context:prepend(where, ...)
  self:add("prepend", where, pieces_of(self, pack(...)))
end

---@param where moonshard.Span|moonshard.Node
---@param ... moonshard.Piece
function Context:append(where, ...)
  self:add("append", where, pieces_of(self, pack(...)))
end

local function require_early(context, method)
  if not context.is_early then error(("ctx:%s works only before sharding"):format(method), 3) end
end

local function require_function(fn)
  if type(fn) ~= "function" then error(("expected a function, not %s"):format(type(fn)), 3) end
end

---Confines one reference to a table to the rows that pass a predicate. For decorators before sharding.
---@param item moonshard.Item one of `ctx.statement.tables`
---@param ... moonshard.Piece the predicate, with columns from `ctx:column`
function Context:restrict(item, ...)
  require_early(self, "restrict")
  if type(item) ~= "table" or item.kind ~= "table" or not ... then error("expected a table and a predicate", 2) end
  restriction.add(self, item, pieces_of(self, pack(...)))
end

---Notes that a plugin has put a subquery in a table's place. See rewrite/derived_table.lua.
---@param item moonshard.Item one of `ctx.statement.tables`
function Context:mark_derived(item)
  require_early(self, "mark_derived")
  if type(item) ~= "table" or item.kind ~= "table" then error("expected a table", 2) end
  self.derived[item] = true
end

---@param item moonshard.Item one of `ctx.statement.tables`
---@param name string
---@return string sql that column of that reference, for the predicate of `restrict`
function Context.column(_, item, name)
  return quote.name(item.name) .. "." .. quote.name(name)
end

---Calls `check` on every call, before anything is sent, so that it may refuse. For decorators before sharding.
---@param check fun(call: moonshard.Execution)
function Context:check(check)
  require_early(self, "check")
  require_function(check)
  table.insert(self.checks, { as = "check", fill = check, otherwise = {}, author = self.author })
end

---@alias moonshard.Fill fun(call: moonshard.Execution, place: moonshard.Place): any

---A place in a template that is filled on every call.
---@class moonshard.Hole
---@field as "parameter"|"literal"|"name"|"table"|"list"|"sql"|"check" the last four are the engine's own
---@field fill? moonshard.Fill without it, an operator puts the value in `call.state[hole]`
---@field placeholder? any is written when no operator has done so
---@field before? string SQL written before the value
---@field after? string SQL written after the value
---@field otherwise? moonshard.Piece[] written in place of all that when `fill` returns nil
---@field author? string
---@field use? string holes with the same `use` share a parameter when their values are equal
---@field checks_across_nodes? boolean it writes nothing, and a statement that runs alone may skip it
---@field index? integer of a "table" hole: the table's key in a place
---@field input? moonshard.SpoolOperator of a hole for fetched rows: where they come from

---@class moonshard.HoleOptions
---@field as? "parameter"|"literal"|"name"
---@field before? string
---@field after? string
---@field otherwise? moonshard.Piece[]
---@field share? string
---@field checks_across_nodes? boolean

local FORMS = { parameter = true, literal = true, name = true }

---Makes a hole. What `fill` returns is bound as a parameter, or quoted as a literal or a name.
---@param fill moonshard.Fill
---@param options? moonshard.HoleOptions
---@return moonshard.Hole
function Context:hole(fill, options)
  require_function(fill)
  options = options or {}
  local hole = { as = options.as or "parameter", fill = fill, author = self.author }
  if not FORMS[hole.as] then error("a hole is written as a parameter, a literal or a name", 2) end
  if type(options.before or "") ~= "string" or type(options.after or "") ~= "string" then
    error("a hole's before and after are SQL text", 2)
  end
  hole.before = options.before and options.before .. ending_of(options.before, false, 3)
  hole.after = options.after and options.after .. ending_of(options.after, true, 3)
  hole.otherwise = options.otherwise and pieces_of(self, options.otherwise)
  hole.use = options.share and ("%s:%s"):format(self.author, options.share)
  hole.checks_across_nodes = options.checks_across_nodes
  return hole
end

---@param name string
---@return string sql the name as an identifier
function Context.quote_name(_, name)
  return quote.name(name)
end

---Makes a hole for the physical name of one of the statement's tables.
---@param item moonshard.Item|moonshard.DdlItem
---@return moonshard.Hole
function Context.physical_name(_, item)
  return { as = "table", index = item.index }
end

---What qualifies a table's columns in the SQL that a node gets: its alias if it has one there, or its physical name.
---@param item moonshard.Item
---@return moonshard.Piece
function Context:qualifier(item)
  return (item.node.alias or item.named) and quote.name(item.name) or self:physical_name(item)
end

---Gives the one record of changes that all generators share for a list.
---@param list moonshard.List
---@return moonshard.ListEdit
function Context:edit(list)
  local edit = self.edits[list.span.first]
  if not edit then
    edit = { as = "list", list = list, cells = {}, extra = {}, otherwise = { list.span }, author = self.author }
    self.edits[list.span.first] = edit
    -- An edit covers a list of any length, so it is no reason to plan each length by itself.
    local entered = self.entered_list
    self:replace(list.span, edit)
    self.entered_list = entered
  end
  return edit
end

---@class moonshard.Transform
---@field position integer
---@field apply fun(text: string): string
---@field typmod? fun(typmod: integer): integer the modifier that a varchar column is to report
---@field author string

---Changes each value of a result column that is not NULL. The column becomes text. For decorators before sharding.
---@param position integer
---@param apply fun(text: string): string
---@param typmod? fun(typmod: integer): integer
function Context:transform(position, apply, typmod)
  require_early(self, "transform")
  require_function(apply)
  if typmod ~= nil then require_function(typmod) end
  local query = self.statement.query
  if not (query and query.outputs[position]) then error(("the result has no column %s"):format(position), 2) end
  table.insert(self.transforms, { position = position, apply = apply, typmod = typmod, author = self.author })
end

---@return moonshard.Node[] names every RangeVar of the statement, which a definition has in place of `tables`
function Context:relations_named()
  local found = {}
  tree.walk(self.statement.root, function(node)
    if node.relname then found[#found + 1] = node end
  end)
  return found
end

---@param node moonshard.Node
---@return (fun(call: moonshard.Execution): string|lightuserdata|nil)? read nil unless a literal or parameter
function Context:constant(node)
  local read = constants.constant(self, node)
  if read and self.sample then note_use(self, self.statement:span(node)) end
  return read
end

---The name of a table's row type on the unit's data source. The node that the unit reads is preferred, so that the
---type is that of its whole rows.
---@param logical moonshard.Table
---@param written moonshard.Piece the logical name, for text that is planned again
---@return moonshard.Hole
function Context:row_type(logical, written)
  local index
  for _, item in ipairs(self.statement.tables) do
    index = index or item.table == logical and item.index or nil
  end
  local function fill(_, place)
    if not place.source then return nil end
    local node = index and place[index] or (logical.nodes_on[place.source] or {})[1]
    if not node then
      errors.refuse('the row type of %s is needed on data source "%s", which lacks it', logical.name, place.source)
    end
    return node.table
  end
  return { as = "name", fill = fill, otherwise = { written }, author = self.author }
end

---Fails if one token would swallow another's work.
function Context:check_overlaps()
  token_order.check(self.tokens, self.statement)
end

return Context
