-- Says why a statement is not run.
local errors = require "moonshard.util.errors"

local refusals = {}

local CHANNELS = "LISTEN and NOTIFY are not supported: a session has no connection of its own"
local SERVER_WIDE = "roles, databases, tablespaces and server settings belong to a whole server, "
  .. "which data sources may share: change them on each server"

local REASONS = {}
for reason, tags in pairs {
  [CHANNELS] = "ListenStmt NotifyStmt",
  [SERVER_WIDE] = [[CreateRoleStmt AlterRoleStmt AlterRoleSetStmt DropRoleStmt GrantRoleStmt CreatedbStmt DropdbStmt
    AlterDatabaseStmt AlterDatabaseSetStmt CreateTableSpaceStmt DropTableSpaceStmt AlterTableSpaceOptionsStmt
    AlterSystemStmt]],
} do
  for tag in tags:gmatch "%S+" do REASONS[tag] = reason end
end

---@param draft moonshard.Draft
---@param node moonshard.Node the statement, or the part of it that cannot run
function refusals.statement(draft, node)
  if REASONS[node.tag] then errors.refuse("%s", REASONS[node.tag]) end
  local statement, words = draft.statement, {}
  local first = statement:whole().first
  while #words < 3 and statement:word(first + #words) do words[#words + 1] = statement:token_text(first + #words) end
  errors.refuse('this form of "%s" is not supported: run it on the data sources directly', table.concat(words, " "))
end

---@param range_var moonshard.Node the relation that a statement creates
function refusals.check_lasting(range_var)
  if range_var.relpersistence == "t" or range_var.schemaname == "pg_temp" then
    errors.refuse('"%s" cannot be temporary: a session has no connection of its own', range_var.relname)
  end
end

return refusals
