-- Refuses a locking clause that could lock a broadcast table's row on a source other than the default one.
-- `SELECT * FROM sale JOIN product USING (product_id) FOR UPDATE` would lock the copy beside each sale. Two clients
-- could then hold the same product, each on its own copy.
local errors = require "moonshard.util.errors"
local items = require "moonshard.sql.items"

local broadcast_locks = {}

-- A clause that covers a subquery in FROM covers all of that subquery's tables.
local function check_from(query, is_covered)
  items.each(query.from, function(item)
    if not (is_covered or items.is_locked(query, item)) then return end
    if item.kind == "subquery" then return check_from(assert(item.body), true) end
    if item.kind == "table" and item.table.kind == "broadcast" then
      errors.refuse("the rows of the broadcast table %s cannot be locked in a statement that uses tables of other data "
        .. "sources: name only those tables, with FOR UPDATE OF, and lock %s in a SELECT of its own",
        item.table.name, item.table.name)
    end
  end)
end

local function check_query(query)
  if query.node.lockingClause then check_from(query, false) end
  for _, child in ipairs(query.children) do check_query(child) end
end

---@param context moonshard.Context
function broadcast_locks.check(context)
  for _, item in ipairs(context.statement.tables) do
    local sources = item.table.sources
    if item.table.kind ~= "broadcast" and (sources[2] or sources[1] ~= context.rules.default_source) then
      return check_query(context.statement.query)
    end
  end
end

return broadcast_locks
