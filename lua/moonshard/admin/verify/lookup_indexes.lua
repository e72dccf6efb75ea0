-- The pass of `verify` that finds the rows which a lookup index would hide.
local ask = require "moonshard.exec.ask"
local entries = require "moonshard.exec.lookup_index.entries"
local lookup_indexes = require "moonshard.admin.lookup_indexes"
local protection = require "moonshard.topology.protection"
local result = require "moonshard.pg.result"
local triggers = require "moonshard.exec.lookup_index.triggers"

local verify = {}

local function count_entries(dispatcher, index)
  local total = 0
  for _, source in ipairs(index.rule.table.sources) do
    local sql = ("SELECT pg_catalog.count(*) FROM %s WHERE index_id = $1")
      :format(entries.locate(dispatcher, source, true).table)
    total = total + ask.value(dispatcher, source, sql, { index.id })
  end
  return total
end

local function check_entries(dispatcher, index, primary_key, report)
  local logical, indexed = index.rule.table, 0
  for _, node in ipairs(logical.nodes) do
    lookup_indexes.scan(dispatcher, index, primary_key, node, function(rows)
      local is_missing = {}
      for _, answer in ipairs(dispatcher:run(entries.add_units({}, dispatcher, "missing", index, node, rows))) do
        for _, row_hash in ipairs(result.first_column(answer)) do is_missing[row_hash] = true end
      end
      for _, row in ipairs(rows) do
        if is_missing[row[2]] then
          report:find("unindexed", ("(%s)=(%s) on %s.%s has no lookup entry: run `moonshard index --rebuild`"):format(
            index.rule.column, protection.shown(logical, index.rule.column, row[1]), node.source, node.table))
        else
          indexed = indexed + 1
        end
      end
      report:advance(#rows)
    end)
  end
  local surplus = count_entries(dispatcher, index) - indexed
  if surplus > 0 then
    report:note(("the lookup index on %s has entries to spare (%d), which do no harm")
      :format(index.rule.column, surplus))
  end
end

---@param inspected moonshard.Inspected
---@param rule moonshard.LookupIndex
---@param report moonshard.VerifyReport
---@return moonshard.Pass
function verify.pass(inspected, rule, report)
  return function(dispatcher)
    local relation = inspected.relation
    local obstacle = lookup_indexes.obstacle(rule, relation)
    if obstacle then return report:note(("%s cannot have a lookup index: %s"):format(rule.column, obstacle)) end
    local index = triggers.stored_index(rule, relation)
    local working, marked = lookup_indexes.state(dispatcher, index)
    if marked == 0 then
      return report:note(("the lookup index on %s is not built: run `moonshard index`"):format(rule.column))
    end
    if working < #rule.table.nodes then
      report:find("unindexed", ("some nodes lack triggers of the lookup index on %s: run `moonshard index`")
        :format(rule.column))
    end
    check_entries(dispatcher, index, relation.primary_key, report)
  end
end

return verify
