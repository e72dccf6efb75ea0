-- Knows which defaults and calls would give each node another value.
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local shape = require "moonshard.ffi.shape"
local tree = require "moonshard.sql.tree"

local defaults = {}

-- Not volatile, yet different on each data source.
local LOCAL = collections.word_set [[current_database inet_server_addr inet_server_port inet_client_port pg_backend_pid
  txid_current pg_current_xact_id pg_postmaster_start_time version]]

---@param definition table a column in the catalog
---@return boolean
function defaults.is_serial(definition)
  return definition.identity or (definition.default or ""):find("nextval(", 1, true) ~= nil
end

-- The answer holds for the whole shape, whose key lists the kinds of cell in each column.
local function has_cell(statement, rows, j, is_default)
  for _, item in ipairs(rows.items or {}) do
    if (item.values[j] and item.values[j].word == "default" or false) == is_default then return true end
  end
  if not rows.slot then return false end
  shape.ensure(statement.text)
  local slot = shape.state.slots[rows.slot]
  for i = 0, slot.count - 1 do
    local kind = shape.state.cells[slot.first_cell + i * rows.arity + j - 1].kind
    if (kind == shape.DEFAULT) == is_default then return true end
  end
  return false
end

---@param statement moonshard.Statement
---@param rows moonshard.List
---@param cell integer
---@return boolean some row has DEFAULT there
function defaults.says_default(statement, rows, cell)
  return has_cell(statement, rows, cell, true)
end

---@param statement moonshard.Statement
---@param rows moonshard.List
---@param cell integer
---@return boolean some row has a value there
function defaults.is_given(statement, rows, cell)
  return has_cell(statement, rows, cell, false)
end

---@param definition table
---@return boolean varies its default may differ from one evaluation to the next
function defaults.varies(definition)
  local default = not definition.generated and definition.default
  if not default then return false end
  local bare = default:gsub("'[^']*'", ""):gsub('::[%w_ ."]+%b()', ""):gsub('::[%w_ ."%[%]]+', "")
  return not (bare:find("^[%d.%s()-]*$") or bare == "true" or bare == "false" or bare == "NULL")
end

local CLOCK_CALLS = { "%f[%w_]now%(%)", "transaction_timestamp%(%)", "statement_timestamp%(%)", "CURRENT_TIME",
  "CURRENT_DATE", "LOCALTIME" }

---@param definition table
---@return boolean reads its default depends on when a source's part of the transaction began
function defaults.reads_clock(definition)
  local default = not definition.generated and not defaults.is_serial(definition) and definition.default or ""
  return collections.any(CLOCK_CALLS, function(pattern) return default:find(pattern) end)
end

---Whether a column's default decides a row's node, so that a server must evaluate it first.
---@param insert moonshard.Insert
---@param definition table
---@return boolean
function defaults.places_row(insert, definition)
  local key = insert.target.table.key
  return insert.target.keys[definition.name] ~= nil and definition.default ~= nil and not definition.generated
    and not defaults.is_serial(definition) and not (key and key.column == definition.name)
end

---Whether one server must evaluate a column's default, ahead of the nodes.
---@param insert moonshard.Insert
---@param definition table
---@return boolean
function defaults.runs_first(insert, definition)
  local is_copied = insert.target.table.kind == "broadcast"
  return is_copied and defaults.varies(definition) and not defaults.is_serial(definition)
    or defaults.reads_clock(definition) or defaults.places_row(insert, definition)
end

---@param logical moonshard.Table
---@param name string
function defaults.refuse_serial(logical, name)
  errors.refuse("%s.%s is a serial or identity column, so only an INSERT can give it its DEFAULT: assign "
    .. "nextval of its sequence instead", logical.name, name)
end

local function find_call(fetched, node, test)
  if node.query and node.query.materialized then return node.testexpr and find_call(fetched, node.testexpr, test) end
  if fetched[node] then return nil end
  if node.routine and test(node.funcname[#node.funcname].sval, node.routine) then return node end
  for _, child in ipairs(node) do
    local found = find_call(fetched, child, test)
    if found then return found end
  end
end

local function differs_by_source(name, routine)
  return routine.volatile or LOCAL[name]
end

local function draws_from_sequence(name)
  return name == "nextval" or name == "setval"
end

---The first call that the nodes of a table cannot each make for themselves.
---@param statement moonshard.Statement
---@param logical moonshard.Table
---@param node moonshard.Node whose calls know their routines
---@return string? name
function defaults.unsharable_call(statement, logical, node)
  local test = logical.kind == "broadcast" and differs_by_source or draws_from_sequence
  local call = find_call(statement.fetched, node, test)
  return call and table.concat(tree.names(call.funcname), ".")
end

---The type to which a value is cast so that storing it changes it no further.
---Text keeps its length, since a cast would cut what an assignment refuses.
---@param definition table
---@return string sql
function defaults.cast_type(definition)
  local unbounded = { varchar = "varchar", bpchar = "bpchar", bit = "varbit", varbit = "varbit" }
  local element = definition.element_base or definition.type:match("^_(.*)")
  return unbounded[definition.type] or (unbounded[element] and unbounded[element] .. "[]") or definition.type_sql
end

return defaults
