-- Compares the copies of a broadcast table's rows.
local quote = require "moonshard.sql.quote"
local scan = require "moonshard.admin.verify.scan"

local copies = {}

---What some data sources hold under one key.
---@class moonshard.RowVersion
---@field sources string[]
---@field count integer rows: 0 if it is missing, and more than 1 only without a primary key

---@param relation moonshard.Relation
---@return string[] names the primary key, or else all columns
---@return string key SQL for their text
---@return string digest SQL for a hash of the whole row
function copies.sql(relation)
  local names, cells = {}, {}
  for i, column in ipairs(relation.columns) do names[i], cells[i] = column.name, quote.name(column.name) end
  names = relation.primary_key or names
  return names, scan.key_text(relation, names),
    ("pg_catalog.sha256(pg_catalog.convert_to(ROW(%s)::text, 'UTF8'))"):format(table.concat(cells, ", "))
end

---@param nodes moonshard.DataNode[]
---@param group { source: string, tag: string, count: integer }[] one key's rows, with their digests as tags
---@return moonshard.RowVersion[] versions one, if the copies agree
function copies.versions(nodes, group)
  local held, counts, versions, version_of = {}, {}, {}, {}
  for _, found in ipairs(group) do
    held[found.source] = (held[found.source] or "") .. found.tag .. found.count
    counts[found.source] = (counts[found.source] or 0) + found.count
  end
  for _, node in ipairs(nodes) do
    local content = held[node.source] or ""
    if not version_of[content] then
      version_of[content] = { sources = {}, count = counts[node.source] or 0 }
      versions[#versions + 1] = version_of[content]
    end
    table.insert(version_of[content].sources, node.source)
  end
  return versions
end

return copies
