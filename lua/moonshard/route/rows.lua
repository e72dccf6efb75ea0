-- Sends each row of an INSERT to its node, after giving keys to the rows that need one.
local candidate_nodes = require "moonshard.route.candidate_nodes"
local canonical = require "moonshard.key.canonical"
local clone = require "table.clone"
local errors = require "moonshard.util.errors"
local generated_keys = require "moonshard.route.generated_keys"
local hints = require "moonshard.route.hints"
local keys = require "moonshard.route.keys"
local nodes = require "moonshard.route.nodes"
local unit_targets = require "moonshard.route.targets"
local key_text = require("moonshard.key").text
local protection = require "moonshard.topology.protection"

local rows = {}

local PLAIN = {}

rows.UNKNOWN_KEY = "a key of %s is an expression, so its node is known only when it runs"

---@param call moonshard.Execution
---@param insert moonshard.Insert
---@return integer
function rows.count(call, insert)
  return insert.rows and keys.count(call, insert.rows) or 1
end

---Gives the call a key for each row that needs one, once.
---@param call moonshard.Execution
---@param insert moonshard.Insert
function rows.generate_keys(call, insert)
  local generated, wanting = insert.generated, {}
  if call.row_keys or not generated then return end
  for i = 0, rows.count(call, insert) - 1 do
    if not generated.cell or keys.is_default(call, insert.rows, i, generated.cell) then
      wanting[#wanting + 1] = i
    end
  end
  call.row_keys = generated_keys.make(call, insert, wanting)
end

-- An assignment drops the blanks that do not fit a column, and refuses to drop anything else.
local function stored_text(key, column)
  while not canonical.fits(key, column.type, column.typmod) do
    if key:byte(-1) ~= 32 then errors.raise("too_long", "value too long for type %s", column.type_sql) end
    key = key:sub(1, -2)
  end
  return key
end

-- Gives nil for a key that only a server can make out.
local function key_of(call, insert, column, i)
  local known = call.evaluated and call.evaluated[column.name] and call.evaluated[column.name][i]
  known = known or (insert.generated and insert.generated.column == column.name and call.row_keys[i])
  local cell, key, type_name = insert.cell_of[column.name], keys.default, nil
  if known then
    key, type_name = keys.given(known, PLAIN, column)
  elseif cell then
    key, type_name = keys.item(call, insert.rows, i, cell, column)
  end
  local kind = type(key)
  if kind == "nil" or kind == "table" or kind == "userdata" or canonical.fits(key, type_name or "", column.typmod) then
    return key, type_name
  end
  if kind == "string" and column.family ~= "numeric" then return stored_text(key, column), type_name end
end

---@param call moonshard.Execution
---@param insert moonshard.Insert
---@param column moonshard.KeyColumn
---@param i integer the row, from 0
---@return boolean
function rows.has_certain_key(call, insert, column, i)
  return key_of(call, insert, column, i) ~= nil
end

local UNCERTAIN = {}

local function required_key(call, insert, column, i)
  local logical, key, type_name = insert.target.table, key_of(call, insert, column, i)
  if type(key) == "table" then
    errors.raise_about({ t = logical.name, c = column.name }, "not_null",
      "the INSERT gives no value for %s.%s, which decides the row's node", logical.name, column.name)
  elseif type(key) == "userdata" then
    errors.raise_about({ t = logical.name, c = column.name }, "not_null",
      "%s.%s decides the row's node and cannot be NULL", logical.name, column.name)
  end
  return key, type_name
end

local function generated_text(call, insert, column, i)
  local made = insert.generated and insert.generated.column == column.name and call.row_keys[i]
  return made and key_text(made) or nil
end

---The join key of each row of an INSERT into a child table.
---@param call moonshard.Execution
---@param insert moonshard.Insert
---@return string[]? texts nil when a server must evaluate one first
function rows.join_keys(call, insert)
  local column, texts = insert.target.keys[insert.target.table.parent_link.join_key], {}
  local evaluated = call.evaluated and call.evaluated[column.name] or PLAIN
  rows.generate_keys(call, insert)
  for i = 0, rows.count(call, insert) - 1 do
    local key, type_name = required_key(call, insert, column, i)
    -- A server compares these, so a type that the engine cannot read will do.
    texts[i + 1] = key ~= nil and key_text(key, type_name) or evaluated[i] or generated_text(call, insert, column, i)
    if not texts[i + 1] then return nil end
  end
  return texts
end

local function no_node(call, insert, strategy, i)
  local logical, parts = insert.target.table, {}
  for j, name in ipairs(strategy.columns) do
    local key, type_name = key_of(call, insert, insert.target.keys[name], i)
    local evaluated = call.evaluated and call.evaluated[name] and call.evaluated[name][i]
    local text = key ~= nil and key_text(key, type_name) or evaluated or "that value"
    parts[j] = ("%s = %s"):format(name, protection.shown(logical, name, text))
  end
  errors.raise("no_node", "no node of %s takes a row with %s", logical.name,
    parts[1] and table.concat(parts, " and ") or "these hints")
end

local function hinted_target(call, logical, level)
  local targets = hints.targets(call, logical, level)
  if not targets then
    errors.refuse("an INSERT into %s needs a %s hint: use session:hint or a SHARDINGSPHERE_HINT comment",
      logical.name, level)
  elseif next(targets, (next(targets))) then
    errors.refuse("the %s hint must choose one node of %s for a new row", level, logical.name)
  end
  return (next(targets --[[@as table]]))
end

-- The key that an algorithm is given.
local function placing_key(call, insert, column, i)
  if column.type and not column.family then
    local collation = canonical.family(column.type) and " with a nondeterministic collation" or ""
    errors.refuse("rows cannot be placed by %s.%s, which is of type %s%s: a sharding column can be an integer, "
      .. "numeric, text, citext, bytea, uuid, boolean, enum, date or timestamp",
      insert.target.table.name, column.name, column.type_sql, collation)
  end
  return required_key(call, insert, column, i)
end

-- Gives nil if any key is not certain.
local function required_keys(call, insert, strategy, i)
  local found, types = {}, {}
  for j, name in ipairs(strategy.columns) do
    found[j], types[j] = placing_key(call, insert, insert.target.keys[name], i)
    if found[j] == nil then return nil end
  end
  return found, types
end

local function target_of(call, insert, level, i)
  local strategy = insert.target.table[level]
  if not strategy then return nil end
  if strategy.kind == "hint" then return hinted_target(call, insert.target.table, level) end
  local key, type_name
  if strategy.columns[2] then
    key, type_name = required_keys(call, insert, strategy, i)
  else
    local column = insert.target.keys[strategy.columns[1]]
    key, type_name = placing_key(call, insert, column, i)
    local repeats = strategy.period and column.family == "integer" and type(key) == "number" and key >= 0
    if repeats and strategy.by_residue[key % strategy.period] then return strategy.by_residue[key % strategy.period] end
  end
  if key == nil and not call.evaluated then return UNCERTAIN end
  return key ~= nil and strategy.exact(key, type_name) or no_node(call, insert, strategy, i)
end

---@return moonshard.DataNode?
local function node_of(call, insert, i)
  local logical = insert.target.table
  if call.parent_sources then return logical.nodes_on[call.parent_sources[i + 1]][1] end
  local source = target_of(call, insert, "database", i)
  if source == UNCERTAIN then return nil end
  local name = target_of(call, insert, "table", i)
  if name == UNCERTAIN then return nil end
  local node
  if source and name then
    node = logical.node_at[source][name]
  else
    local found = nodes.at(logical, source, name)
    if found[2] then errors.refuse("the rule for %s does not choose one node for a new row", logical.name) end
    node = found[1]
  end
  return node and candidate_nodes.exists(call, node) and node or no_node(call, insert, logical.table, i)
end

---@param call moonshard.Execution
---@param plan { insert: moonshard.Insert, tables: moonshard.Conditions[] }
---@return moonshard.Place[]? places nil when a server must evaluate a key first
function rows.places(call, plan)
  local insert, list, place_of = plan.insert, {}, {}
  rows.generate_keys(call, insert)
  for i = 0, rows.count(call, insert) - 1 do
    local node = call.conflict_nodes and call.conflict_nodes[i]
    if node == nil then node = node_of(call, insert, i) end
    if node == nil then return nil end
    if node and call.hint and node.source ~= (call.hint.source or node.source) then
      errors.refuse("a row of %s belongs on %s, not on the hinted %s", insert.target.table.name, node.source,
        call.hint.source)
    end
    local place = place_of[node]
    if node and (not place or insert.keeps_runs and place ~= list[#list]) then
      place = { source = node.source, [insert.target.index] = node, rows = {} }
      assert(unit_targets.fill(place, plan.tables))
      list[#list + 1], place_of[node] = place, place
    end
    if node then place.rows[#place.rows + 1] = i end
  end
  if not (list[2] or call.conflict_nodes) then list[1].rows, list[1].alone = nil, true end
  return list
end

---Joins the places of an INSERT that lie on one node.
---@param insert moonshard.Insert
---@param list moonshard.Place[]
---@return moonshard.Place[]
function rows.by_node(insert, list)
  local joined, place_of = {}, {}
  for _, run in ipairs(list) do
    local node = run[insert.target.index]
    if not place_of[node] then
      place_of[node] = clone(run)
      joined[#joined + 1], place_of[node].rows = place_of[node], {}
    end
    local all = place_of[node].rows
    table.move(run.rows, 1, #run.rows, #all + 1, all)
  end
  return joined
end

return rows
