-- Makes the copies of a broadcast table's rows alike. It never deletes: a row that any copy has goes to all.
local Transaction = require "moonshard.admin.repair.transaction"
local collections = require "moonshard.util.collections"
local copies = require "moonshard.admin.verify.copies"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"

local mend = {}

local CONSTRAINT_VIOLATION = "23000"

-- The cells that come before a row's own.
local KEY, DIGEST, CTID, TEXT, FIRST_COLUMN = 1, 2, 3, 4, 5

---Chooses the version that has the row: the trusted source's, else the most copies', else the default source's.
---@param versions moonshard.RowVersion[]
---@param rules moonshard.Rules
---@param trusted? string
---@return moonshard.RowVersion
function mend.choose(versions, rules, trusted)
  local function rank(version)
    return { version.count, collections.index_of(version.sources, trusted) and 1 or 0, #version.sources,
      collections.index_of(version.sources, rules.default_source) and 1 or 0 }
  end
  local best = versions[1]
  for _, version in ipairs(versions) do
    local own, other, i = rank(version), rank(best), 1
    while own[i + 1] and own[i] == other[i] do i = i + 1 end
    if own[i] > other[i] then best = version end
  end
  return best
end

-- Gives, by key: the versions, and each source's rows.
local function read_copies(transaction, logical, keys)
  local _, key, digest = copies.sql(transaction:lock(logical))
  local held = {}
  for _, text in ipairs(keys) do held[text] = { group = {}, on = {} } end
  for _, node in ipairs(logical.nodes) do
    local found = transaction:read(node.source,
      ("SELECT %s, %s, t.ctid, ROW(t.*)::text, t.* FROM %s t WHERE %s = ANY ($1::pg_catalog.text[]) ORDER BY 2")
        :format(key, digest, Transaction.name(logical, node), key), { keys })
    for _, row in ipairs(found.rows) do
      local each = held[row[KEY]]
      each.on[node.source] = each.on[node.source] or { columns = found.columns }
      table.insert(each.on[node.source], row)
      table.insert(each.group, { source = node.source, tag = row[DIGEST], count = 1 })
    end
  end
  for _, each in pairs(held) do each.versions = copies.versions(logical.nodes, each.group) end
  return held
end

-- An UPDATE, since deleting the row would cascade to those that refer to it.
local function overwriting(relation, table_name, ctid, names, values)
  local sets, params = {}, { ctid }
  for i, name in ipairs(names) do
    if not (relation.column_named[name] or {}).always then
      params[#params + 1] = values[i]
      sets[#sets + 1] = ("%s = $%d"):format(quote.name(name), #params)
    end
  end
  return { sql = ("UPDATE %s SET %s WHERE ctid = $1"):format(table_name, table.concat(sets, ", ")), params = params }
end

local function add_statements(statements, relation, table_name, right, own)
  local replaced
  for i, row in ipairs(right) do
    local names, values = Transaction.stored_values(relation, right.columns, row, FIRST_COLUMN)
    if not own[i] then
      statements[#statements + 1] = Transaction.insertion(table_name, names, values)
    elseif own[i][DIGEST] ~= row[DIGEST] then
      statements[#statements + 1] = overwriting(relation, table_name, own[i][CTID], names, values)
      replaced = own[i][TEXT]
    end
  end
  return replaced
end

---@param transaction moonshard.RepairTransaction
---@param remedies moonshard.Remedy[] of one table
---@param trusted? string
---@return integer rows
---@return string[] notes each gives a version that was overwritten
function mend.rows(transaction, remedies, trusted)
  local logical, rules, count, notes = remedies[1].table, transaction.rules, 0, {}
  local relation, keys = transaction:lock(logical), collections.map(remedies, function(each) return each.key end)
  local held, is_masked = read_copies(transaction, logical, keys), rules:masked_columns(logical.schema, logical.name)
  for _, node in ipairs(logical.nodes) do
    local statements = {}
    for _, remedy in ipairs(remedies) do
      local each = held[remedy.key]
      local right = each.on[mend.choose(each.versions, rules, trusted).sources[1]] or {}
      local replaced = add_statements(statements, relation, Transaction.name(logical, node), right,
        each.on[node.source] or {})
      if replaced and is_masked then replaced = "a row with masked columns" end
      notes[#notes + 1] = replaced and ("%s on %s was %s"):format(remedy.subject, node.source, replaced)
    end
    if statements[1] then transaction:write(logical, node, statements, #statements) end
    count = count + #statements
  end
  for _, each in pairs(read_copies(transaction, logical, keys)) do
    if each.versions[2] then
      error(errors.new(CONSTRAINT_VIOLATION, "its copies would still differ, as in a generated or identity column"), 0)
    end
  end
  return count, notes
end

return mend
