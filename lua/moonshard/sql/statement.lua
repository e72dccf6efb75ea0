-- One parsed statement: its tree, its tokens, and positions that hold for every text of its shape.
local errors = require "moonshard.util.errors"
local new_table = require "table.new"
local parse = require "moonshard.ffi.parse"
local shape = require "moonshard.ffi.shape"
local spans = require "moonshard.sql.spans"
local tree = require "moonshard.sql.tree"

---A run of tokens, both ends included.
---@class moonshard.Span
---@field first integer
---@field last integer

---@class moonshard.Slot
---@field start integer
---@field stop integer
---@field kind integer
---@field arity integer
---@field pinned? string its text
---@field param? integer the `$n` number in this text

---@class moonshard.Statement
---@field text string
---@field root moonshard.Node
---@field tokens { n: integer, start: integer[], stop: integer[], kind: string[], slot: (integer|false)[] }
---@field token_at table<integer, integer> byte offset -> token
---@field partner table<integer, integer> each bracket's other half
---@field enclosing integer[] the opening bracket around each token, 0 at the top
---@field depth integer[]
---@field slots table<integer, moonshard.Slot>
---@field has_params boolean
---@field params_repeat boolean
---@field pins integer[] the slots whose text planning has looked at
---@field steps integer see `spend`
---@field not_colocated table<moonshard.Query, true> remembers where `colocation.distribution` gave nil
---@field fetched table<moonshard.Node, true> the parts of a write that run once ahead of it, and not on each node
---@field fetches_all? boolean a write is being planned so that it reads no table but its target on the nodes
---@field aggregates_early? boolean the shards aggregate rows that a join may then drop
---@field unpushed? boolean it is being planned so that only stored columns are fetched ahead of the last step
---@field query? moonshard.Query set by name resolution, like the lists below
---@field queries moonshard.Query[]
---@field tables moonshard.Item[]
---@field references moonshard.Node[] every ColumnRef
local Statement = {}
Statement.__index = Statement

local OPENS, CLOSES = { ["("] = true, ["["] = true }, { [")"] = true, ["]"] = true }

local MAX_STEPS = 40000000

local function index_tokens(statement)
  local tokens, open = statement.tokens, { [0] = 0 }
  local level = 0
  for i = 1, tokens.n do
    local kind = tokens.kind[i]
    if CLOSES[kind] then
      statement.partner[i], statement.partner[open[level]] = open[level], i
      level = level - 1
    end
    statement.token_at[tokens.start[i]], statement.enclosing[i], statement.depth[i] = i, open[level], level
    if OPENS[kind] then
      level = level + 1
      open[level] = i
    end
  end
end

local function copy_slots()
  local state, slots = shape.state, {}
  for k = 0, state.slot_count do
    local slot = state.slots[k]
    slots[k] = { start = slot.start, stop = slot.stop, kind = slot.kind, arity = slot.arity }
    if k > 0 and slot.kind == shape.PARAM then slots[k].param = tonumber(state.cells[slot.first_cell].value) end
  end
  return slots
end

---@param text string at most one statement
---@return moonshard.Statement? statement nil for a text with no statement
function Statement.parse(text)
  local statements, tokens = parse.statement(text)
  if not statements[1] then return nil end
  local statement = setmetatable({
    text = text,
    root = tree.convert(statements[1].stmt),
    tokens = tokens,
    token_at = new_table(0, tokens.n),
    partner = {},
    enclosing = new_table(tokens.n, 0),
    depth = new_table(tokens.n, 0),
    slots = copy_slots(),
    has_params = shape.state.max_param > 0,
    params_repeat = shape.state.params_repeat,
    pins = {},
    steps = 0,
    not_colocated = {},
    fetched = {},
  }, Statement)
  index_tokens(statement)
  return statement
end

---Charges work that grows faster than the text, such as comparing all pairs of tables. Raises 54001 past the budget.
---@param steps integer
function Statement:spend(steps)
  self.steps = self.steps + steps
  if self.steps > MAX_STEPS then errors.raise("too_complex", "the statement is too complex to plan") end
end

---@param i integer
---@return string? word the token in lower case, if it is an unquoted word
function Statement:word(i)
  if self.tokens.kind[i] == "word" then return self:token_text(i):lower() end
end

---@param i integer
---@return string
function Statement:token_text(i)
  return self.text:sub(self.tokens.start[i] + 1, self.tokens.stop[i])
end

---@param node moonshard.Node an expression
---@return moonshard.Span
function Statement:span(node)
  return spans.of(self, node)
end

---@return moonshard.Span span the statement without its semicolons
function Statement:whole()
  local first, last = 1, self.tokens.n
  while self.tokens.kind[first] == ";" do
    first = first + 1
  end
  while self.tokens.kind[last] == ";" do
    last = last - 1
  end
  return { first = first, last = last }
end

---@param open integer an opening bracket
---@return moonshard.Span span what the brackets hold
function Statement:inside(open)
  return { first = open + 1, last = self.partner[open] - 1 }
end

---@param span moonshard.Span
---@return moonshard.Span[] parts the span cut at its own commas
function Statement:split(span)
  local parts, first, i = {}, span.first, span.first
  while i <= span.last do
    local kind = self.tokens.kind[i]
    if kind == "," then
      parts[#parts + 1], first = { first = first, last = i - 1 }, i + 1
    elseif OPENS[kind] then
      i = self.partner[i]
    end
    i = i + 1
  end
  if first <= span.last then parts[#parts + 1] = { first = first, last = span.last } end
  return parts
end

---@param i integer
---@return integer offset where the token starts; a collapsed list counts as one token
function Statement:start_of(i)
  local slot = self.tokens.slot[i]
  return slot and self.slots[slot].start or self.tokens.start[i]
end

---@param i integer
---@return integer offset where the token stops; a collapsed list counts as one token
function Statement:stop_of(i)
  local slot = self.tokens.slot[i]
  return slot and self.slots[slot].stop or self.tokens.stop[i]
end

---@param span moonshard.Span
---@return string text as typed in this statement; its slots are not pinned
function Statement:text_of(span)
  return self.text:sub(self:start_of(span.first) + 1, self:stop_of(span.last))
end

---Literals differ in length between texts of one shape, so an offset is stored as a distance from the slot before it.
---@param offset integer outside any slot
---@return integer slot the last slot before it
---@return integer distance from that slot's end
function Statement:anchor(offset)
  local low, high = 0, #self.slots
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if self.slots[middle].stop <= offset then
      low = middle
    else
      high = middle - 1
    end
  end
  return low, offset - self.slots[low].stop
end

---Reads a slot's text, so that the plan is reused only for that text.
---@param k integer
---@return string
function Statement:pin(k)
  local slot = self.slots[k]
  if not slot.pinned then
    self.pins[#self.pins + 1], slot.pinned = k, self.text:sub(slot.start + 1, slot.stop)
  end
  return slot.pinned
end

local function pin_all(self, node)
  local span = self:span(node)
  for i = span.first, span.last do
    if self.tokens.slot[i] then self:pin(self.tokens.slot[i] --[[@as integer]]) end
  end
end

---@param node moonshard.Node
---@return integer? position the value of an integer constant, pinned, as in `ORDER BY 2`
function Statement:ordinal(node)
  if node.tag ~= "A_Const" or not node.ival then return nil end
  pin_all(self, node)
  return node.ival.ival or 0
end

---@param node moonshard.Node
---@return string? text the value of a string constant, pinned
function Statement:string(node)
  if node.tag ~= "A_Const" or not node.sval then return nil end
  pin_all(self, node)
  return node.sval.sval or ""
end

return Statement
