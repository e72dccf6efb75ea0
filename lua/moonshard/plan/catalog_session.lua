-- Has pg_cursors and pg_prepared_statements list the session's objects, which no server knows of.
--   FROM pg_cursors c  ->  FROM (SELECT * FROM json_populate_recordset(NULL::pg_cursors, '[{"name": ...}]')) c
-- A query with a source hint sees those of a server connection.
local catalog_columns = require "moonshard.plan.catalog_columns"
local catalog_listing = require "moonshard.plan.catalog_listing"
local json = require "cjson"
local quote = require "moonshard.sql.quote"

local catalog_session = {}

local ROWS = "(SELECT * FROM pg_catalog.json_populate_recordset(NULL::%s, %s))"

-- The time of day at which the host's clock read 0, to the second.
local clock_start

local function timestamp(host, made_at)
  clock_start = clock_start or os.time() - host.now()
  local seconds = clock_start + made_at
  return ("%s.%06dZ"):format(os.date("!%Y-%m-%d %H:%M:%S", math.floor(seconds)), seconds % 1 * 1e6)
end

local function cursor_row(name, portal, time)
  return { name = name, statement = portal.source_text or portal.text, is_holdable = portal.holds == true,
    is_binary = false, is_scrollable = portal.scroll == "yes", creation_time = time }
end

local function statement_row(name, prepared, time)
  local types = prepared.types or prepared.declared
  return { name = name, statement = prepared.source_text or prepared.text, from_sql = prepared.source_text ~= nil,
    parameter_types = "{" .. table.concat(types or {}, ",") .. "}", prepare_time = time }
end

local CATALOGS = {
  ["pg_catalog.pg_cursors"] = { field = "portals", row = cursor_row },
  ["pg_catalog.pg_prepared_statements"] = { field = "prepared", row = statement_row },
}

local function rows_hole(name)
  local catalog = CATALOGS[name]
  local function fill(call)
    if call.hint and call.hint.source then return { name } end
    local rows = {}
    for key, object in pairs(call.session and call.session[catalog.field] or {}) do
      local time = timestamp(call.session.generation.pools.host, object.made_at)
      rows[#rows + 1] = json.encode(catalog.row(key, object, time))
    end
    return { ROWS:format(name, quote.string("[" .. table.concat(rows, ",") .. "]")) }
  end
  return { as = "sql", otherwise = { name }, fill = fill }
end

---@param context moonshard.Context of a read
---@return boolean has_rewritten
function catalog_session.rewrite(context)
  local has_rewritten = false
  for _, item in ipairs(context.statement.tables) do
    local name = catalog_listing.name_of(item)
    if CATALOGS[name] and item.relation and not (item.system_column or item.sample) then
      catalog_columns.replace(context, item, rows_hole(name))
      has_rewritten = true
    end
  end
  return has_rewritten
end

return catalog_session
