-- Plans the commands that leave definitions alone: TRUNCATE, LOCK, VACUUM, ANALYZE and CLUSTER.
local maintenance = {}

function maintenance.TruncateStmt(draft, node)
  draft.changes_catalog = false
  draft:on_tables(node.relations)
end

function maintenance.LockStmt(draft, node)
  draft.changes_catalog, draft.writes = false, false
  draft:on_tables(node.relations)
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
  local view, use = draft.view, draft:table_use(node.relation)
  local subject, first = draft:on_nodes(use), view.token_at[node.relation.location]
  if not node.indexname then return end
  local token = use.span.last + 2
  -- The old form is CLUSTER index ON table.
  if view:word(first - 1) == "on" then token = view.tokens.kind[first - 2] == "string" and first - 4 or first - 2 end
  draft:index_name(subject, token, node.indexname)
end

return maintenance
