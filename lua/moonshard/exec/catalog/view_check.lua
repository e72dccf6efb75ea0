-- Notices that someone has replaced or dropped an inlined view, or changed who may read it. The statement that a view
-- becomes may never go to the view's data source, so this takes a round trip of its own.
local errors = require "moonshard.util.errors"
local json = require "cjson"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local view_sql = require "moonshard.exec.catalog.view_sql"

local view_check = {}

local DEFINITION = "SELECT " .. view_sql.definition:format("pg_catalog.to_regclass($1)") .. "::pg_catalog.text"

local function is_same(text, known)
  local found = type(text) == "string" and json.decode(text) or {}
  return found.query == known.query and found.barrier == known.barrier and found.access == known.access
    and found.writes == known.writes
end

---Raises an error with `view_changed` unless the views are as the plan assumes.
---@param call moonshard.Execution
---@param views moonshard.TableUse[]
function view_check.run(call, views)
  local units = {}
  for i, use in ipairs(views) do
    local name = quote.qualified(use.schema, use.relation.name)
    units[i] = { source = use.table.sources[1], sql = DEFINITION, params = { name } }
  end
  for i, answer in ipairs(call.session.dispatcher:run(units)) do
    if not is_same(result.first_column(answer)[1], views[i].relation.view) then
      local message = ('view "%s" is being changed: try again'):format(views[i].relation.name)
      local failure = errors.new(errors.sqlstate.serialization_failure, message)
      failure.view_changed = true
      error(failure, 0)
    end
  end
end

return view_check
