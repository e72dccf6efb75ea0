-- Gives the router what it needs from a session: the schema cache that applies, and a catalog that asks the servers.
local clock = require "moonshard.session.clock"
local dynamic_nodes = require "moonshard.exec.catalog.dynamic_nodes"
local introspect = require "moonshard.exec.catalog.introspect"
local record_statements = require "moonshard.exec.record.statements"
local sizes = require "moonshard.exec.catalog.sizes"
local stored_code = require "moonshard.exec.catalog.stored_code"
local view_check = require "moonshard.exec.catalog.view_check"

local planning = {}

local function schema_cache_of(session)
  local all = session.block and session.block.schema_cache or session.generation.schema_cache
  local scope = session.dispatcher.settings.scope
  return scope and all:within(scope) or all
end

---@param call moonshard.Execution
---@return moonshard.LiveCatalog
function planning.live_catalog(call)
  local session = call.session
  session.planned = true
  local live = introspect.catalog(session.dispatcher, session.generation.rules, call.schema_cache.catalog,
    call.looked_up)
  ---@cast live moonshard.LiveCatalog
  function live.on_load(...) record_statements.check_table(session, ...) end
  live.code = stored_code.reader(session.dispatcher, call.schema_cache.catalog, call.code_source)
  return live
end

---Call before a statement is planned or routed.
---@param call moonshard.Execution
function planning.begin(call)
  call.is_live, call.clock, call.clock_source = true, clock.shared_time, clock.source
  call.find_dynamic_nodes, call.worker_ids = dynamic_nodes.find_all, call.session.generation.worker_leases
  call.schema_cache, call.check_views = schema_cache_of(call.session), view_check.run
  call.measure_tables, call.session.planned = sizes.of, false
end

return planning
