-- Plans the commands that leave definitions alone: TRUNCATE, LOCK, VACUUM, ANALYZE and CLUSTER.
local ddl_spans = require "moonshard.sql.ddl_spans"
local from_query = require "moonshard.plan.ddl.from_query"

local maintenance = {}

function maintenance.TruncateStmt(draft, node)
  draft.changes_catalog = false
  draft:on_tables(node.relations)
end

function maintenance.LockStmt(draft, node)
  draft.changes_catalog, draft.writes = false, false
  draft:on_tables(node.relations)
  from_query.check_lock(draft, node)
end

function maintenance.VacuumStmt(draft, node)
  draft.changes_catalog, draft.transactional = false, not node.is_vacuumcmd
  if not node.rels then return draft:on_every_source() end
  local relations = {}
  for i, entry in ipairs(node.rels) do relations[i] = entry.relation end
  draft:on_tables(relations)
end

function maintenance.ClusterStmt(draft, node)
  draft.changes_catalog, draft.transactional = false, node.relation ~= nil
  if not node.relation then return draft:on_every_source() end
  local subject = draft:on_table(node.relation)
  if node.indexname then draft:index_name(subject, ddl_spans.cluster_index(draft.statement, node), node.indexname) end
end

return maintenance
