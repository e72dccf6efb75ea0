-- Runs COPY ... FROM STDIN in one transaction. Each row goes to its node's COPY where that is exact
-- (exec/copy/nodes.lua), and through INSERT where it is not (session/copy_inserts.lua).
local batches = require "moonshard.exec.batches"
local block = require "moonshard.session.block"
local copy_inserts = require "moonshard.session.copy_inserts"
local copy_routes = require "moonshard.route.copy_from"
local errors = require "moonshard.util.errors"
local inputs = require "moonshard.exec.copy.input"
local lines = require "moonshard.exec.copy.lines"
local nodes = require "moonshard.exec.copy.nodes"
local parse = require "moonshard.ffi.parse"
local staging = require "moonshard.exec.staging"
local statement = require "moonshard.session.statement"

local copy_from = {}

---A file, or a function that gives the next chunk, nil at the end, or nil and a message to fail.
---@alias moonshard.CopySource file*|fun(): string?, string?

local BATCH_BYTES = 4 * 2 ^ 20
-- A constraint's error names no line once the rows are staged, so more of them are held before that.
local UNSTAGED_BYTES = 16 * 2 ^ 20
local TOO_LARGE = "the rows for %s must be held in memory because of %s and %s, and exceed max-gather-bytes: "
  .. "raise that, or load them in parts"

local function load_in_batches(call, copy, input, direct)
  local session, plan, rows = call.session, copy.plan, input.rows
  local obstacle = batches.obstacle(session.dispatcher, plan.table, plan.schema)
  local inserts = copy_inserts.new(call, copy, obstacle ~= nil)
  local held_bytes, staged, hindrance = session.generation.rules.limits.held_bytes, nil, nil
  local function stage()
    if not (staged or hindrance) then staged, hindrance = staging.open(call, plan.table) end
  end
  local function flush()
    direct:flush(staged)
    -- INSERTs need the connections, and so does converting the next chunk's encoding.
    if inserts.bytes > 0 or plan.options.encoding then direct:settle() end
    inserts:flush(staged)
  end
  local function flush_if_full()
    local bytes = direct.bytes + inserts.bytes
    if obstacle and bytes > math.min(UNSTAGED_BYTES, held_bytes) then stage() end
    if hindrance and bytes > held_bytes then errors.refuse(TOO_LARGE, plan.name, obstacle, hindrance) end
    if (staged or not obstacle) and bytes >= math.min(BATCH_BYTES, held_bytes) then flush() end
  end
  while input:next() do
    if copy.is_direct then
      copy_routes.place(copy, rows)
      if input.first == 1 then rows.targets[0] = 0 end
      direct:add(rows)
    end
    for row = input.first, rows.count - 1 do
      if rows.targets[row] == 0 then
        inserts:add(rows, row)
        flush_if_full()
      end
    end
    flush_if_full()
  end
  -- A node's COPY and its INSERT would be two statements.
  if obstacle and direct.bytes > 0 and inserts.bytes > 0 then stage() end
  flush()
  direct:settle()
  return staged and inserts:store(staged) or direct.count + inserts.count
end

local function store_rows(call, copy, source)
  local dispatcher, plan = call.session.dispatcher, copy.plan
  local input = inputs.new(dispatcher, copy, source)
  -- Converting an encoding needs the connection between chunks.
  if copy.is_direct and not (plan.table.nodes[2] or plan.options.encoding) then
    dispatcher:run({ { source = copy.source, sql = "SELECT" } }, true)
    return nodes.load_only_node(dispatcher, plan, input)
  end
  local direct = nodes.loader(dispatcher, plan)
  local ok, outcome = pcall(load_in_batches, call, copy, input, direct)
  if ok then return outcome end
  error(direct:first_failure(outcome), 0)
end

local function run(call, source, on_start)
  local _, routed = statement.run(call)
  local copy = assert(routed.copy)
  local plan = copy.plan
  if plan.options.freeze and call.session.block.implicit then
    errors.raise("wrong_state",
      "cannot perform COPY FREEZE because the table was not created or truncated in the current subtransaction")
  end
  if on_start then on_start { binary = plan.options.format == "binary", columns = #plan.columns } end
  local ok, outcome = pcall(store_rows, routed, copy, source)
  if ok then return { affected_rows = outcome } end
  lines.present(outcome, plan.name)
  error(outcome, 0)
end

---@param call moonshard.Execution
---@param source moonshard.CopySource
---@param on_start? fun(format: { binary: boolean, columns: integer })
---@return { affected_rows: integer }
function copy_from.run(call, source, on_start)
  local session, parsed = call.session, parse.statement(call.request.text)
  local node = parsed[1] and not parsed[2] and parsed[1].stmt.CopyStmt
  if not (node and node.is_from) then errors.refuse("copy_from takes one COPY ... FROM STDIN statement") end
  return block.atomically(session, run, call, source, on_start)
end

return copy_from
