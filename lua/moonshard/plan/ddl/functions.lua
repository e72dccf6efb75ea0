-- Decides which data sources get a function. Most get every one, but a single table exists on one source only.
local any = require("moonshard.util.collections").any
local references = require "moonshard.sql.references"
local row_type = require "moonshard.sql.row_type"
local tree = require "moonshard.sql.tree"

local functions = {}

local KINDS = { OBJECT_FUNCTION = true, OBJECT_PROCEDURE = true, OBJECT_ROUTINE = true }
local NONE = {}

local function has_function(draft, source, names)
  local found = draft.catalog.code:look_up { kind = "function", name = names[#names], sources = { source } }
  return any(found.rows, function(code) return code.schema == names[#names - 1] or not names[2] and code.visible end)
end

---Runs a statement about existing objects on every source, or, for functions, on the sources that have them.
---@param draft moonshard.Draft
---@param kind string as in OBJECT_FUNCTION
---@param objects moonshard.Node[]
function functions.where_found(draft, kind, objects)
  for _, source in ipairs(KINDS[kind] and draft.catalog.code and draft.rules.source_names or NONE) do
    local is_there = any(objects, function(object)
      return object.objname and has_function(draft, source, tree.names(object.objname))
    end)
    if is_there then table.insert(draft.places, { source = source }) end
  end
  if not draft.places[1] then draft:on_every_source() end
end

-- The tables without which PostgreSQL cannot store the function: those of `SETOF t`, `t.c%TYPE` and a parsed body.
local function required_tables(draft, node)
  local tables = node.sql_body and references.of_query(node.sql_body).tables or {}
  tree.walk(node, function(part)
    local type_name = part.argType or part.returnType
    if not type_name or row_type.is_built_in(type_name) then return end
    local names = tree.names(type_name.names)
    local last = type_name.pct_type and #names - 1 or #names
    local relation = draft.catalog:get(names[last - 1], names[last])
    if relation and relation.kind ~= "c" then
      tables[#tables + 1] = { schema = names[last - 1], name = names[last], events = NONE }
    end
  end)
  return tables
end

local function home_of(draft, tables)
  for _, use in ipairs(tables) do
    local logical = draft.rules:table(use.schema, use.name)
    if logical.kind == "single" and not (use.schema or use.name):find "^pg_" and use.schema ~= "information_schema" then
      return logical.sources[1]
    end
  end
end

-- PostgreSQL looks for the tables of a body when it stores the function, so only their source may check it.
local function checking_source(draft, node)
  local options = { language = "sql" }
  for _, option in ipairs(node.options or NONE) do
    options[option.defname] = option.arg.sval or option.defname == "as" and option.arg.items[1].sval
  end
  local tables = options.as and references.of_body(options.language:lower(), options.as).tables or NONE
  return home_of(draft, tables)
end

---Chooses the places of CREATE FUNCTION or CREATE PROCEDURE.
---@param draft moonshard.Draft
---@param node moonshard.Node
function functions.place_new(draft, node)
  local home = draft.catalog.code and home_of(draft, required_tables(draft, node))
  -- RETURNS SETOF t_order needs a table of that name, which only the default source has.
  local returned = node.returnType and row_type.table_of(draft.rules, node.returnType)
  if draft.catalog.code and returned and returned.kind == "sharded" then home = draft.rules.default_source end
  for _, source in ipairs(home and node.replace and draft.rules.source_names or NONE) do
    -- Replacing it on one source alone would leave the old one on the others.
    if source ~= home and has_function(draft, source, tree.names(node.funcname)) then home = nil end
  end
  if home then
    draft.places[1] = { source = home }
  else
    draft:on_every_source()
    draft.facts.body_checked_on = checking_source(draft, node)
  end
end

return functions
