-- Plans what a DDL statement does to shell tables. They have the logical names, so they get its text as it is.
local is_wanted = require("moonshard.topology.shell").is_wanted

local shell = {}

---A table or an index that a statement acts on.
---@class moonshard.ShellSubject
---@field item moonshard.DdlItem
---@field index? string
---@field sql? string its entry, if the statement lists several

---@class moonshard.ShellPlan
---@field subjects moonshard.ShellSubject[] those whose tables have shells
---@field head? string the text, or its part before a list. Without it, the shells are copied from the nodes afterwards.
---@field tail? string the text after a list
---@field joins_nodes? boolean the shells must be in one statement with the default source's real tables

local IS_MIRRORED = {
  OBJECT_TABLE = true, OBJECT_COLUMN = true, OBJECT_INDEX = true, OBJECT_TABCONSTRAINT = true,
}

local function is_mirrored(root)
  if root.tag == "CreateStmt" or root.tag == "IndexStmt" or root.tag == "TruncateStmt" then return true end
  return root.intoClause ~= nil or IS_MIRRORED[root.removeType or root.renameType or root.objectType or root.objtype]
end

-- A shell has no rows, partitions or parents, and none of the user's triggers and rules.
local function can_run_text(draft, root)
  for _, command in ipairs(root.cmds or {}) do
    if command.subtype:find "able%a*Trig" or command.subtype:find "able%a*Rule" then return false end
  end
  return draft.transactional and not (root.query or root.intoClause or root.partspec or root.inhRelations)
end

local function subjects_of(draft, root)
  local statement, list, subjects = draft.statement, draft.facts.object_list, {}
  for i, entry in ipairs(list or {}) do
    subjects[i] = { item = entry.use.item, index = entry.use.name, sql = statement:text_of(entry.whole) }
  end
  if list then return subjects end
  local names_index = (root.removeType or root.renameType or root.objtype) == "OBJECT_INDEX"
  local use = draft.facts[names_index and "index_names" or "table_names"][1]
  return { use and { item = use.item, index = use.name } }
end

---@param draft moonshard.Draft
---@param root moonshard.Node
---@return moonshard.ShellPlan?
function shell.plan(draft, root)
  if not (is_mirrored(root) and draft.places[1]) then return nil end
  local statement, list, all = draft.statement, draft.facts.object_list, subjects_of(draft, root)
  local plan = { subjects = {} } ---@type moonshard.ShellPlan
  for _, subject in ipairs(all) do
    if is_wanted(draft.rules, subject.item.table) then table.insert(plan.subjects, subject) end
  end
  -- A shell's foreign key may refer to a broadcast table, which can then be truncated only together with the shell.
  plan.joins_nodes = root.tag == "TruncateStmt" and #plan.subjects < #all
  if not plan.subjects[1] or root.tag == "TruncateStmt" and not (plan.joins_nodes or root.restart_seqs) then
    return nil
  end
  if list then
    plan.head = statement.text:sub(1, statement:start_of(list[1].whole.first))
    plan.tail = statement.text:sub(statement:stop_of(list[#list].whole.last) + 1)
  elseif can_run_text(draft, root) then
    plan.head = statement.text
  end
  return plan
end

return shell
