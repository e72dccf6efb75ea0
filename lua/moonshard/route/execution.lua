-- The two objects of one call: what was asked, and all that is found out while answering it.
-- Variables named `call` hold an Execution. It is also what plugins' holes and checks get.
local executions = {}

---What was asked. Nothing writes to it, so a retry can start from it again.
---@class moonshard.Request
---@field text string
---@field params any[] the values of `$1`..., with `moonshard.null` for NULL
---@field types? table<integer, integer> the type OIDs of those parameters that have one
---@field vars? table the session's variables
---@field hint? moonshard.Hint
---@field streams? boolean the caller wants rows as they arrive
---@field has_input? boolean the caller has data for COPY FROM
---@field keeps_clock? boolean it is a part of a statement whose timeout is already running
---@field staging? moonshard.Staging of an INSERT that is one batch of a larger one
---@field decorator? integer the first decorator that has yet to see this text
---@field script? string[] all the statements of the string that this one is part of
---@field script_position? integer its place among them

---One attempt at a request. A preview has no session, and none of the fields from `session` to `code_source`.
---@class moonshard.Execution
---@field request moonshard.Request
---@field state table<table, any> what a part of the cached plan, such as an operator, has worked out in this attempt
---@field vars table the request's, or an empty table
---@field hint? moonshard.Hint the request's, with those of the statement's comments
---@field types? table<integer, integer> the request's, or what a server has inferred
---@field streams? boolean the request's, unless the statement cannot be streamed
---@field session moonshard.Session not for route/, which has the next seven fields in its place
---@field is_live? boolean the units will run
---@field clock? fun(call: moonshard.Execution, place: moonshard.Place, of_statement?: boolean): string?
---@field clock_source? fun(call: moonshard.Execution): string? the data source whose `now()` the transaction uses
---@field find_dynamic_nodes? fun(call: moonshard.Execution, uses: moonshard.TableUse[]) fills `existing`
---@field check_views? fun(call: moonshard.Execution, views: moonshard.TableUse[]) raises if one has changed
---@field measure_tables? fun(call: moonshard.Execution, measure: string, only: moonshard.Table?): table
---@field worker_ids? moonshard.WorkerLeaseProvider
---@field schema_cache moonshard.SchemaCache
---@field looked_up { uses: moonshard.TableUse[]? } the tables whose definitions planning took from that cache
---@field code_source? string the data source to read stored functions from, if not the usual one
---@field preview? fun(call: moonshard.Execution, plan: moonshard.Plan, default_source: string): table, table, table
---of a preview: lists what the operators would send
---@field is_described? boolean its parameters have no values, so holes leave the text as typed where they can
---@field is_explained? boolean EXPLAIN is listing its units; those that only a run can tell are left out
---@field profile? moonshard.Profile measures the operators, under EXPLAIN ANALYZE
---@field whole? moonshard.Execution the write that this statement is a step of
---@field fetches_all? boolean its writes are planned to fetch ahead all that they read
---@field keeps_expressions? boolean its steps are planned to fetch only stored columns, if they match expressions
---@field restricted_tries? integer as in the Attempt
---@field is_isolated? boolean as in the Attempt
---@field checked_at? number when its DDL was found not to meet a resharding
---@field time? string what all units take for `now()`
---@field existing? table<moonshard.DataNode, true> the dynamic nodes that are known to exist
---@field lookup_nodes? moonshard.DataNode[] of a query on one table: those that its lookup index has named
---@field lists_columns? boolean a decorator has spelled out `*`, so the text depends on the table's columns
---@field transforms? table[] what the decorators do to the result, in order
---@field copy? moonshard.CopyRoute of COPY FROM, whose units only prepare the nodes
---@field row_keys? table<integer, any> the key generated for each row of an INSERT, from 0
---@field generated_keys? any[] the keys to report to the caller
---@field evaluated? table<string, table<integer, any>> computed sharding keys, by column and row
---@field drawn? table<string, string> the last value that the statement took from each sequence
---@field parent_sources? string[] the data source of each inserted row's parent
---@field conflict_nodes? table<integer, moonshard.DataNode|false> by row: where ON CONFLICT sends it; false to skip it
---@field in_place_of_write? fun(operator: any, call: moonshard.Execution, walker: any): moonshard.Cursor[] if staged
---@field postponed_moves? moonshard.MoveBatch[] of a staged upsert: Move Rows only lists them here
---@field takes_rows? boolean its UPDATE removes each row that it writes: see exec/moves/taking.lua
---@field route_substatement? fun(part: moonshard.Execution): moonshard.Route to show a part of a write
---@field run_substatement? fun(part: moonshard.Execution): moonshard.Cursor, moonshard.Execution to run one
---@field distributed? moonshard.DistributedPlan the plan whose operators are running
---@field spent? table how much has been spooled so far
---@field fetching? integer how many operators' inputs are being fetched
---@field keeps_order? boolean units note the number that each parameter had in the statement
---@field earlier? { cursor: moonshard.Cursor, call: moonshard.Execution }[] the answers before it in a script

local NO_VARS = setmetatable({}, { __newindex = function() error("there is no session to hold a variable", 2) end })

---@param request moonshard.Request
---@param session? moonshard.Session
---@return moonshard.Execution
function executions.new(request, session)
  if not session then
    return { request = request, state = {}, vars = request.vars or NO_VARS, hint = request.hint, types = request.types }
  end
  -- The nil fields are those that every live call gets. Naming them here saves the table from growing.
  return { request = request, state = {}, session = session, vars = request.vars or NO_VARS, hint = request.hint,
    types = request.types, streams = request.streams, looked_up = nil, is_live = nil, clock = nil, clock_source = nil,
    find_dynamic_nodes = nil, worker_ids = nil, schema_cache = nil, check_views = nil, measure_tables = nil }
end

local INHERITED = { "is_live", "clock", "clock_source", "find_dynamic_nodes", "worker_ids", "schema_cache", "looked_up",
  "check_views", "measure_tables", "code_source", "whole", "preview", "is_explained" }

---Goes on with another text: what a decorator has made of the statement, or the statement inside an EXPLAIN.
---@param call moonshard.Execution
---@param text string
---@param params any[]
---@param decorator? integer
---@param types? table<integer, integer>
---@return moonshard.Execution
function executions.derive(call, text, params, decorator, types)
  local derived = executions.new({ text = text, params = params, decorator = decorator, vars = call.vars,
    hint = call.hint, streams = call.streams, types = types, staging = call.request.staging }, call.session)
  for i = 1, #INHERITED do derived[INHERITED[i]] = call[INHERITED[i]] end
  return derived
end

return executions
