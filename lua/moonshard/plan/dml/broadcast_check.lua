-- Has a write to a broadcast table return what it wrote, where each copy could choose other values.
local layout = require "moonshard.sql.layout"
local parent_check = require "moonshard.plan.dml.parent_check"
local shape = require "moonshard.ffi.shape"
local shard_key_check = require "moonshard.plan.dml.shard_key_check"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local broadcast_check = {}

local NONE = {}
local CLOCK_WORDS, LONGEST_TIME = { now = true, today = true, tomorrow = true, yesterday = true }, 100

-- Which of several rows a join or a subquery meets first depends on the order in which a copy holds them.
local function reads_other_rows(query)
  for _, sublink in ipairs(query.sublinks) do
    if not sublink.query.materialized then return true end
  end
  return query.node.fromClause ~= nil
end

local function is_clock_word(text)
  if #text > LONGEST_TIME then return false end
  for word in text:lower():gmatch "%a+" do
    if CLOCK_WORDS[word] then return true end
  end
  return false
end

local function has_clock_word(call)
  for _, value in ipairs(call.request.params) do
    if type(value) == "string" and is_clock_word(value) then return true end
  end
  shape.ensure(call.request.text)
  for i = 0, shape.state.cell_count - 1 do
    local kind, text = shape.cell(i)
    if kind == shape.STRING and text and is_clock_word(text) then return true end
  end
  return false
end

-- Whether a value may be read as a time, such as 'now', which each server takes from its own clock.
local function may_read_clock(call)
  if call.state[broadcast_check] == nil then call.state[broadcast_check] = has_clock_word(call) end
  return call.state[broadcast_check]
end

-- The columns to compare on every call, and those to compare when a constant may be a time.
local function compared_columns(query, inserted)
  -- A trigger or a function may put its own server's time in any column.
  if query.target.has_before_trigger or query.target.runs_user_code then
    local all = {}
    for i, column in ipairs(query.target.relation.columns) do all[i] = column.name end
    return all, all
  end
  local key = query.target.relation.primary_key or NONE
  local chosen, written = { unpack(key) }, { unpack(key) }
  table.move(inserted, 1, #inserted, #written + 1, written)
  for _, assignment in ipairs(shard_key_check.assignments(query)) do
    local tag = (tree.assigned(assignment) or assignment).tag
    if tag ~= "A_Const" and tag ~= "ParamRef" then chosen[#chosen + 1] = assignment.name end
    written[#written + 1] = assignment.name
  end
  return (query.target.system_column or reads_other_rows(query)) and chosen or NONE, written
end

local function returning(context, query, columns)
  if not columns[1] then return NONE end
  local qualifier = parent_check.qualifier(context, query.target)
  local pieces = { query.node.returningList and ", ROW(" or " RETURNING ROW(" }
  for i, name in ipairs(columns) do
    table.move({ i > 1 and ", " or "", qualifier, "." .. context:quote_name(name) }, 1, 3, #pieces + 1, pieces)
  end
  pieces[#pieces + 1] = ")::pg_catalog.text"
  return pieces
end

local function only_when(reads_clock, pieces)
  local function leave_out(call)
    return may_read_clock(call) ~= reads_clock and NONE or nil
  end
  return { as = "sql", fill = leave_out, otherwise = pieces }
end

---Adds one last column to RETURNING, on the calls that need it: the primary key and the written columns, as text.
---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[]
---@param inserted? string[] the columns that an INSERT gives
---@return (fun(call: moonshard.Execution): boolean)? is_added
function broadcast_check.plan(context, query, overrides, inserted)
  local target = assert(query.target)
  if target.table.kind ~= "broadcast" or not (target.table.nodes[2] and target.relation) then return nil end
  local chosen, written = compared_columns(query, inserted or NONE)
  if not written[1] then return nil end
  table.insert(overrides, template.token("append", layout.span(context.statement, query),
    only_when(false, returning(context, query, chosen)), only_when(true, returning(context, query, written))))
  return function(call)
    return chosen[1] ~= nil or may_read_clock(call)
  end
end

return broadcast_check
