-- Compiles pieces and tokens into a template: ranges of the statement's text, fixed text, and holes.
local clone = require "table.clone"
local shape = require "moonshard.ffi.shape"
local token_order = require "moonshard.rewrite.token_order"

local NONE = {}

local template = {}

---@class moonshard.Step
---@field as string "copy", "text", or a hole's form
---@field from_slot? integer a copy's start and end, each as an offset from the end of a slot
---@field from? integer
---@field to_slot? integer
---@field to? integer
---@field text? string
---@field hole? moonshard.Hole
---@field index? integer of a table's name: the table's place in the statement
---@field otherwise? moonshard.Step[] the hole's, compiled
---@field by_cell? boolean of a list: it is written cell by cell
---@field items? moonshard.Step[][][] of a list that is no slot: by item and cell

---@class moonshard.Template
---@field [integer] moonshard.Step
---@field open moonshard.Step[] one for each hole that must be filled before the text is written
---@field inputs? moonshard.SpoolOperator[] the operators whose rows it holds
---@field renumbers boolean it may drop, move or add parameters

local Compiler = {}
Compiler.__index = Compiler

function Compiler:copy(steps, from, to)
  if from >= to then return end
  local step = { as = "copy" }
  step.from_slot, step.from = self.statement:anchor(from)
  step.to_slot, step.to = self.statement:anchor(to)
  steps[#steps + 1] = step
end

function Compiler:list(step, edit)
  local list = edit.list
  step.by_cell = next(edit.cells) ~= nil or edit.extra[1] ~= nil or edit.only ~= nil
  if list.slot then return end
  step.items = {}
  for i, item in ipairs(list.items) do
    step.items[i] = {}
    for j, span in ipairs(step.by_cell and item.cells or { item.span }) do
      step.items[i][j] = self:pieces({}, { span })
    end
  end
end

function Compiler:hole(steps, hole)
  local step = { as = hole.as, hole = hole, index = hole.index }
  if hole.otherwise then step.otherwise = self:pieces({}, hole.otherwise) end
  if hole.as == "list" then self:list(step, hole) end
  if hole.as ~= "table" and not self.seen[hole] then
    self.seen[hole] = true
    table.insert(self.open, step)
    if hole.input then
      self.inputs = self.inputs or {}
      table.insert(self.inputs, hole.input)
    end
  end
  steps[#steps + 1] = step
end

function Compiler:pieces(steps, pieces)
  for _, piece in ipairs(pieces) do
    local last = steps[#steps]
    if type(piece) == "string" and last and last.as == "text" then
      last.text = last.text .. piece
    elseif type(piece) == "string" then
      steps[#steps + 1] = { as = "text", text = piece }
    elseif piece.nested then
      self:nested(steps, piece)
    elseif piece.first then
      self:span(steps, piece, self.statement:start_of(piece.first), self.statement:stop_of(piece.last))
    else
      self:hole(steps, piece)
    end
  end
  return steps
end

-- A token is active while its span is written, so that its pieces can hold that span without looping.
function Compiler:span(steps, span, from, to)
  local statement, closing, i = self.statement, {}, span.first
  while i <= span.last do
    local stop = i
    statement:spend(1)
    for _, token in ipairs(self.starting[i] or NONE) do
      if token.last <= span.last and not self.active[token] then
        self.active[token] = true
        closing[token.last] = closing[token.last] or {}
        table.insert(closing[token.last], 1, token)
        if token.action ~= "append" then
          self:copy(steps, from, statement:start_of(i))
          from = statement:start_of(i)
          self:pieces(steps, token.pieces)
        end
        if token.action == "replace" then
          stop, from = token.last, statement:stop_of(token.last)
          break
        end
      end
    end
    for _, token in ipairs(closing[stop] or NONE) do
      if token.action == "append" then
        self:copy(steps, from, statement:stop_of(stop))
        from = statement:stop_of(stop)
        self:pieces(steps, token.pieces)
      end
      self.active[token] = nil
    end
    i = stop + 1
  end
  self:copy(steps, from, to)
end

-- Replaces the lists that it adds to, since other indexes may share them.
local function index_tokens(starting, tokens, from, are_overrides)
  local added = {}
  for i = from, #tokens do
    local token = tokens[i]
    added[token.first] = added[token.first] or clone(starting[token.first] or NONE)
    table.insert(added[token.first], token)
    token.overrides = are_overrides
  end
  for first, list in pairs(added) do
    token_order.sort(list)
    starting[first] = list
  end
  return starting
end

-- A statement may need a template for each of its subqueries, so the context's own tokens are indexed only once.
local function own_tokens(context)
  context.starting = index_tokens(context.starting or {}, context.tokens, (context.indexed or 0) + 1, false)
  context.indexed = #context.tokens
  return context.starting
end

function Compiler:nested(steps, piece)
  local outer = self.starting
  self.starting = piece.starting
  self:pieces(steps, piece.nested)
  self.starting = outer
end

---A piece that is written under overrides of its own, in place of the template's.
---@param context moonshard.Context
---@param pieces moonshard.Piece[]
---@param overrides moonshard.Token[]
---@return moonshard.Piece
function template.nested(context, pieces, overrides)
  context.statement:spend(#context.tokens)
  return { nested = pieces, starting = index_tokens(clone(own_tokens(context)), overrides, 1, true) }
end

local function new_compiler(context, overrides)
  local starting = index_tokens(setmetatable({}, { __index = own_tokens(context) }), overrides or NONE, 1, true)
  return setmetatable({ statement = context.statement, starting = starting, active = {}, open = {}, seen = {} },
    Compiler)
end

---A template for new SQL that may quote spans of the statement.
---@param context moonshard.Context
---@param pieces moonshard.Piece[]
---@param overrides? moonshard.Token[] tokens for this template alone; they win over the context's
---@return moonshard.Template
function template.compose(context, pieces, overrides)
  local compiler = new_compiler(context, overrides)
  local steps = compiler:pieces({ open = compiler.open, renumbers = true }, pieces)
  if compiler.inputs then steps.inputs = compiler.inputs end
  return steps
end

---@param steps moonshard.Template
---@param before string SQL to put around it
---@param after string
function template.enclose(steps, before, after)
  table.insert(steps, 1, { as = "text", text = before })
  table.insert(steps, { as = "text", text = after })
end

-- A hole that falls back on the original text asks for renumbering itself, on the calls that fill it.
local function may_drop_slots(statement, token)
  local only = #token.pieces == 1 and token.pieces[1]
  if token.action ~= "replace" or (type(only) == "table" and only.otherwise) then return false end
  for i = token.first, token.last do
    if statement.tokens.slot[i] then return true end
  end
  return false
end

---A template for the whole text, in which all that no token touches stays as typed.
---@param context moonshard.Context
---@param overrides? moonshard.Token[]
---@return moonshard.Template
function template.whole(context, overrides)
  local compiler, statement = new_compiler(context, overrides), context.statement
  local steps = { open = compiler.open, renumbers = overrides ~= nil }
  local from = statement.text:sub(1, 1) == shape.OPEN_LISTS and 1 or 0
  compiler:span(steps, { first = 1, last = statement.tokens.n }, from, #statement.text)
  if compiler.inputs then steps.inputs = compiler.inputs end
  for _, token in ipairs(context.tokens) do
    steps.renumbers = steps.renumbers or may_drop_slots(statement, token)
  end
  return steps
end

---A template for the whole text, marked so that the next pass sees every item of its lists.
---@param context moonshard.Context
---@return moonshard.Template
function template.with_open_lists(context)
  local steps = template.whole(context)
  table.insert(steps, 1, { as = "text", text = shape.OPEN_LISTS })
  return steps
end

---@param action "replace"|"prepend"|"append"
---@param span moonshard.Span
---@param ... moonshard.Piece
---@return moonshard.Token
function template.token(action, span, ...)
  return { action = action, first = span.first, last = span.last, pieces = { ... } }
end

return template
