-- Puts the logical names of tables, indexes and constraints into a server's error.
--   violates unique constraint "t_order_0_pkey"  ->  violates unique constraint "t_order_pkey"
local dynamic_nodes = require "moonshard.topology.dynamic_nodes"
local errors = require "moonshard.util.errors"
local object_names = require "moonshard.catalog.object_names"
local placement = require "moonshard.topology.placement"

local logical_names = {}

-- The classes whose texts name objects and hold no values: features, dependencies, syntax and access, and object state.
local NAMES_ONLY = { ["0A"] = true, ["2B"] = true, ["42"] = true, ["55"] = true }
local NAME = "[%w_$\128-\255]+"
local OTHER_NODE = 'The key leaves out the sharding column "%s", so it finds only the rows of "%s" that are on the '
  .. "same node."

local function table_of(rules, name)
  for _, logical in ipairs(rules.spellings) do
    local is_node = logical.nodes_named[name] or logical.dynamic and dynamic_nodes.suffix_of(logical, name)
    if is_node then return logical.name end
  end
end

-- The forms are those of catalog/object_names.lua: `t_order_0`, `by_user_t_order_0` and `t_order_0_pkey`.
local function logical_name(rules, name)
  local found = table_of(rules, name)
  if found then return found end
  for at in name:gmatch "()_" do
    local owner = table_of(rules, name:sub(at + 1))
    if owner and owner ~= name:sub(at + 1) then return name:sub(1, at - 1) end
  end
  for at in name:gmatch "()_" do
    local owner = table_of(rules, name:sub(1, at - 1))
    if owner and owner ~= name:sub(1, at - 1) then return owner .. name:sub(at) end
  end
  return name
end

-- `FOREIGN KEY (rental_id) REFERENCES rental`, in a table that is sharded by customer_id, looks only on the row's node.
local function other_node_hint(rules, fields)
  local key, target = (fields.D or ""):match '^Key %((.-)%)=.* is not present in table "([^"]*)"%.$'
  if not (key and fields.t) then return nil end
  local subject = rules:table(fields.s, fields.t)
  local is_bound = subject.kind == "sharded" and subject.binding == rules:table(fields.s, target).binding
  for _, column in ipairs(is_bound and placement.of(subject).columns or {}) do
    if not (", " .. key:gsub('"', "") .. ", "):find(", " .. column .. ", ", 1, true) then
      return OTHER_NODE:format(column, target)
    end
  end
end

-- A name that was too long with its node's suffix ends in a hash instead, which shows where the user's name ended.
local function unshortened(name, node)
  for length = 1, node and name:find "_%x%x%x%x%x%x%x%x$" or 0 do
    if object_names.on_node(name:sub(1, length), "given", "", node) == name then return name:sub(1, length) end
  end
end

---Changes the failure in place. A name that the statement itself has stays as it is, and so does every value.
---@param rules moonshard.Rules
---@param failure any
---@param text string the statement
function logical_names.apply(rules, failure, text)
  local class = errors.is(failure) and failure.sqlstate:sub(1, 2)
  if not (class and failure.reported or class == "23") then return end
  local fields = failure.reported or { M = failure.message }
  local node = fields.t and table_of(rules, fields.t) and fields.t
  local function word(name)
    local logical = #name < 64 and (unshortened(name, node) or logical_name(rules, name)) or name
    return logical ~= name and not text:find(name, 1, true) and logical or name
  end
  -- A name in quotes may hold any character.
  local function quoted(name, after) return '"' .. word(name) .. '"' .. after end
  local function all(said) return said and (said:gsub('"([^"]*)"(%.?)', quoted):gsub(NAME, word)) end
  fields.t, fields.n = fields.t and word(fields.t), fields.n and word(fields.n)
  if fields.R == "exec_stmt_raise" or not (NAMES_ONLY[class] or class == "23") then return end
  local first, last = failure.message:find(fields.M, 1, true)
  fields.M = all(fields.M)
  if first then failure.message = failure.message:sub(1, first - 1) .. fields.M .. failure.message:sub(last + 1) end
  if class == "23" then
    -- Key (id)=(1) is not present in table "t_order_0".
    failure.detail = failure.detail and failure.detail:gsub('"([^"]*)"(%.)$', quoted)
  else
    failure.detail = all(failure.detail)
  end
  failure.hint = all(failure.hint)
  fields.D, fields.H = failure.detail, failure.hint
  if failure.sqlstate == errors.sqlstate.missing_parent and not failure.hint then
    failure.hint = other_node_hint(rules, fields)
    fields.H = failure.hint
  end
end

return logical_names
