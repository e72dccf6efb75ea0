-- Lists what a piece of code names: tables, functions, operators and types. It resolves nothing.
local errors = require "moonshard.util.errors"
local parse = require "moonshard.ffi.parse"
local plpgsql = require "moonshard.sql.plpgsql"
local row_type = require "moonshard.sql.row_type"
local sorted_keys = require("moonshard.util.collections").sorted_keys
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local references = {}

---What is done to a table: "select", "insert", "update", "delete", "truncate", and "default" if one may be evaluated.
---@alias moonshard.Events table<string, true>

---@class moonshard.TableReference
---@field schema? string
---@field name string
---@field events moonshard.Events
---@field relation? moonshard.Relation if the statement itself names it

---@class moonshard.CodeReference
---@field kind "function"|"operator"|"type"
---@field schema? string
---@field name string
---@field args? moonshard.Node[] of a call

---@class moonshard.References
---@field tables moonshard.TableReference[]
---@field code moonshard.CodeReference[]
---@field unknown? string why the list may be incomplete, as in "runs dynamic SQL"
---@field sets? boolean it has SET, or another command whose effect outlasts the transaction
---@field defines? boolean it has DDL for something else than a table
---@field may_return_null? boolean as a BEFORE trigger, it may skip a row
---@field catches_errors? boolean it has an EXCEPTION clause
---@field reads_errors? boolean it may also read the message or the detail of what it has caught
---@field row_copies? moonshard.RowCopy[] as a trigger
---@field updatable? moonshard.TableReference of a view's query: the table that a write through the view would reach

local NONE = {}
local READ = { select = true }
local ANY_WRITE = { select = true, insert = true, update = true, delete = true, truncate = true, default = true }
local EVENT_OF = { InsertStmt = "insert", UpdateStmt = "update", DeleteStmt = "delete" }
local MERGE_EVENT_OF = { CMD_INSERT = "insert", CMD_UPDATE = "update", CMD_DELETE = "delete" }

-- Looking up every `=` would cost a round trip for each new statement.
local STANDARD_OPERATORS = word_set [[= <> < > <= >= + - * / % ^ || ~ ~* !~ !~* ~~ ~~* !~~ !~~*
  -> ->> #> #>> @> <@ && ? @@]]
references.STANDARD_OPERATORS = STANDARD_OPERATORS

---@param node moonshard.Node
---@return moonshard.Events? events nil unless it is an INSERT, UPDATE, DELETE or MERGE
function references.events_of(node)
  if not (EVENT_OF[node.tag] or node.tag == "MergeStmt") then return nil end
  local events = { select = true, [EVENT_OF[node.tag] or "select"] = true }
  for _, clause in ipairs(node.mergeWhenClauses or NONE) do
    events[MERGE_EVENT_OF[clause.commandType] or "select"] = true
  end
  if (node.onConflictClause or NONE).action == "ONCONFLICT_UPDATE" then events.update = true end
  if events.insert or tree.find(node, tree.is_default) then events.default = true end
  return events
end

local function add_code(found, kind, names, args)
  local schema = names[2] and names[#names - 1].sval
  table.insert(found.code, { kind = kind, schema = schema, name = names[#names].sval, args = args })
end

local function add_table(found, range_var, events)
  table.insert(found.tables, { schema = range_var.schemaname, name = range_var.relname, events = events })
  if range_var.relpersistence == "t" then found.sets = true end
end

local function add_code_of(found, node)
  local operator = node.tag == "A_Expr" and node.name or node.operName
  if node.tag == "FuncCall" or node.funcname and not node.tag then
    add_code(found, "function", node.funcname, not node.agg_star and (node.args or NONE) or nil)
  elseif operator and not (STANDARD_OPERATORS[operator[#operator].sval] or operator[#operator].sval:find "^%u") then
    add_code(found, "operator", operator)
  elseif node.tag == "TypeCast" and not row_type.is_built_in(node.typeName) then
    add_code(found, "type", node.typeName.names)
  end
end

local add_query

-- A WITH query hides a table of its name from the later ones, and with RECURSIVE from all.
local function add_with(found, clause, outer)
  local ctes = setmetatable({}, { __index = outer })
  for _, cte in ipairs(clause.recursive and clause.ctes or NONE) do ctes[cte.ctename] = true end
  for _, cte in ipairs(clause.ctes) do
    add_query(found, cte.ctequery, ctes)
    ctes[cte.ctename] = true
  end
  return ctes
end

function add_query(found, node, ctes)
  if node.tag == "LockingClause" then return end -- FOR UPDATE OF names aliases
  if node.withClause then ctes = add_with(found, node.withClause, ctes) end
  if node.relname and (node.schemaname or not ctes[node.relname]) then add_table(found, node, READ) end
  add_code_of(found, node)
  local events = references.events_of(node)
  if events then add_table(found, node.relation, events) end
  for _, child in ipairs(node) do
    if child ~= node.withClause and not (events and child == node.relation) then add_query(found, child, ctes) end
  end
end

local function new()
  return { tables = {}, code = {} }
end

local add_body

---@type table<string, fun(found: moonshard.References, node: moonshard.Node)>
local COMMANDS = {}

for tag in ([[SelectStmt InsertStmt UpdateStmt DeleteStmt MergeStmt CallStmt ExplainStmt LockStmt NotifyStmt
  VariableShowStmt TransactionStmt ConstraintsSetStmt ReturnStmt]]):gmatch "%S+" do
  COMMANDS[tag] = function(found, node) add_query(found, node, NONE) end
end

for tag in ("ListenStmt UnlistenStmt DiscardStmt LoadStmt PrepareStmt DeallocateStmt DeclareCursorStmt"):gmatch "%S+" do
  COMMANDS[tag] = function(found, node)
    found.sets = true
    add_query(found, node, NONE)
  end
end

function COMMANDS.VariableSetStmt(found, node)
  found.sets = found.sets or not node.is_local
  if node.name == "search_path" then found.unknown = "changes search_path" end
end

function COMMANDS.DoStmt(found, node)
  local options = { language = "plpgsql" }
  for _, option in ipairs(node.args) do options[option.defname] = option.arg.sval end
  add_body(found, options.language, options.as or "")
end

-- Any other command is DDL, which changes the tables that it names.
local function add_definition(found, node)
  local targets = { node.relation or node.view or node.sequence or (node.into or NONE).rel }
  if node.tag == "TruncateStmt" then targets = node.relations end
  for i, object in ipairs(node.removeType == "OBJECT_TABLE" and node.objects or NONE) do
    local names = tree.names(object.items)
    targets[i] = { schemaname = names[#names - 1], relname = names[#names] }
  end
  for _, target in ipairs(targets) do add_table(found, target, ANY_WRITE) end
  found.defines = found.defines or not targets[1]
  add_query(found, node, NONE)
end

local function add_command(found, node)
  (COMMANDS[node.tag] or add_definition)(found, node)
end

local function add_sql(found, sql)
  for _, statement in ipairs((parse.statement(sql))) do
    local node = tree.convert(statement.stmt)
    if node.sql_body then add_query(found, node.sql_body, NONE) else add_command(found, node) end
    local only = node.fromClause and not node.fromClause[2] and not node.withClause and node.fromClause[1]
    found.updatable = only and only.relname and { schema = only.schemaname, name = only.relname, events = READ } or nil
  end
end

function add_body(found, language, text)
  if language == "sql" then return add_sql(found, text) end
  if language ~= "plpgsql" then
    found.unknown, found.may_return_null = ("is written in %s"):format(language), true
    return
  end
  local body = plpgsql.read(text)
  found.unknown, found.may_return_null = found.unknown or body.dynamic and "runs dynamic SQL", body.may_return_null
  found.row_copies, found.catches_errors = body.row_copies, body.catches_errors
  local lower = body.catches_errors and text:lower()
  found.reads_errors = lower and (lower:find "sqlerrm" or lower:find "stacked") ~= nil
  for _, sql in ipairs(body.statements) do add_sql(found, sql) end
end

local function guarded(add, ...)
  local found = new()
  local ok, failure = errors.try(add, found, ...)
  if ok then return found end
  found.unknown = ("has code that cannot be read (%s)"):format(failure.message)
  found.may_return_null = true
  return found
end

---@param language string
---@param text string
---@return moonshard.References
function references.of_body(language, text)
  return guarded(add_body, language, text)
end

---@param found moonshard.References
---@return string text that is equal for two bodies that name the same things in the same way
function references.summary(found)
  local parts = {}
  for _, field in ipairs { "unknown", "sets", "defines", "may_return_null", "catches_errors", "reads_errors" } do
    parts[#parts + 1] = tostring(found[field] or false)
  end
  for _, use in ipairs(found.tables) do
    parts[#parts + 1] = ("%s.%s:%s"):format(use.schema, use.name, table.concat(sorted_keys(use.events), ","))
  end
  for _, copy in ipairs(found.row_copies or NONE) do parts[#parts + 1] = ("%s>%s"):format(copy.field, copy.into) end
  for _, call in ipairs(found.code) do
    parts[#parts + 1] = ("%s %s.%s/%s"):format(call.kind, call.schema, call.name, call.args and #call.args)
    -- The constants that decide what these calls do: a sequence's name, a setting's name and whether it lasts.
    for i = 1, (call.name:find "val$" or call.name == "set_config") and #(call.args or NONE) or 0 do
      parts[#parts + 1] = i ~= 2 and tostring(references.constant(call.args[i])) or nil
    end
  end
  return table.concat(parts, " ") .. (found.updatable and " updatable" or "")
end

---@param node moonshard.Node?
---@return string|boolean|nil value of a string or boolean constant, under any casts
function references.constant(node)
  local value = node and tree.without_casts(node)
  if not value or value.tag ~= "A_Const" then return nil end
  return value.sval and value.sval.sval or value.boolval and value.boolval.boolval
end

local function identifier(text)
  return text:match '^"(.*)"$' or text:lower()
end

---@param written string a relation's name inside a string, as in nextval('app."Ids"')
---@return string? schema
---@return string name
function references.split_name(written)
  local schema, name = written:match "^([^.]+)%.([^.]+)$"
  return schema and identifier(schema), identifier(name or written)
end

---@param node moonshard.Node a DO or CALL statement
---@return moonshard.References
function references.of_command(node)
  return guarded(add_command, node)
end

---@param node moonshard.Node
---@return moonshard.References
function references.of_query(node)
  local found = new()
  add_query(found, node, NONE)
  return found
end

return references
