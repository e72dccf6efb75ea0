-- Plans CREATE INDEX and REINDEX.
local ddl_spans = require "moonshard.sql.ddl_spans"
local index_uses = require "moonshard.plan.ddl.index_uses"
local neighbours = require "moonshard.plan.ddl.neighbours"
local refusals = require "moonshard.plan.ddl.refusals"

local indexes = {}

function indexes.IndexStmt(draft, node)
  local name = node.idxname
  draft.transactional = not node.concurrent
  if name and node.if_not_exists then
    -- Where another table has the name, PostgreSQL skips the statement. Nothing needs to run.
    local subject = draft:item(node.relation.schemaname, node.relation.relname)
    if index_uses.rival(draft, subject, name) then return end
  end
  local subject = draft:on_table(node.relation)
  if name then
    if not node.if_not_exists then index_uses.check_free(draft, subject, name) end
    draft:index_name(subject, ddl_spans.new_index(draft.statement, node), name, true)
  end
  neighbours.expressions(draft, subject, node)
end

local function is_concurrent(node)
  for _, option in ipairs(node.params or {}) do
    if option.defname == "concurrently" then
      local value = option.arg and (option.arg.sval or tostring(option.arg.ival or 0)):lower()
      return value ~= "false" and value ~= "off" and value ~= "0"
    end
  end
  return false
end

function indexes.ReindexStmt(draft, node)
  draft.transactional = not is_concurrent(node)
  if node.kind == "REINDEX_OBJECT_INDEX" then
    draft:on_nodes(index_uses.of(draft, node.relation))
  elseif node.kind == "REINDEX_OBJECT_TABLE" then
    draft:on_table(node.relation)
  elseif node.kind == "REINDEX_OBJECT_SCHEMA" then
    draft.transactional = false
    draft:on_every_source()
  else
    refusals.statement(draft, node)
  end
end

return indexes
