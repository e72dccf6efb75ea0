-- Sends rows to the nodes' own COPY, on the transaction's connections. A connection carries one COPY at a time, so
-- rows wait in a bucket for each node. All sources then load at once, each taking its nodes in turn. While they store
-- their last node's rows, the caller reads on.
local collections = require "moonshard.util.collections"
local copy_routes = require "moonshard.route.copy_from"
local errors = require "moonshard.util.errors"
local lines = require "moonshard.exec.copy.lines"
local pg_copy = require "moonshard.pg.copy"
local quote = require "moonshard.sql.quote"
local splitter = require "moonshard.ffi.splitter"

local nodes = {}

-- In a CSV's first line, a server does not count quoted newlines. So each node gets an empty header before its rows.
local OPENINGS = { text = "", csv = "\n", binary = "PGCOPY\n\255\r\n\0" .. ("\0"):rep(8) }
local ADDED_LINES = { text = 0, csv = 1, binary = 0 }
-- Strings of this size reuse the allocator's memory. Larger ones each get fresh pages from the system.
local SEND_BYTES = 60000

local function options_sql(options)
  local list = { "FORMAT " .. options.format }
  for _, name in ipairs(options.format ~= "binary" and { "delimiter", "null" } or {}) do
    list[#list + 1] = ("%s %s"):format(name:upper(), quote.string(options[name]))
  end
  if options.format == "csv" then
    list[#list + 1] = ("HEADER, QUOTE %s, ESCAPE %s"):format(quote.string(options.quote), quote.string(options.escape))
  end
  for _, name in ipairs { "force_not_null", "force_null" } do
    list[#list + 1] = options[name]
      and ("%s (%s)"):format(name:upper(), table.concat(collections.map(options[name], quote.name), ", "))
  end
  return table.concat(list, ", ")
end

---@param into? moonshard.StagedTable takes the rows in place of the node
local function start(dispatcher, plan, node, into)
  local transaction = assert(dispatcher.transaction)
  transaction:check_usable()
  local connection = transaction.branch_on[node.source].connection
  if connection.reader then connection.reader:settle() end
  local going = pg_copy.from_stdin(connection, ("COPY %s (%s) FROM STDIN (%s)")
    :format(into and into.name or copy_routes.node_name(plan, node), plan.column_list, options_sql(plan.options)))
  if plan.options.format ~= "text" then going:send(OPENINGS[plan.options.format]) end
  return going
end

local function data_line(plan, node, failure)
  local line = lines.reported(failure, node)
  return line and line - ADDED_LINES[plan.options.format]
end

local function send_all(going, input)
  local rows, buckets = input.rows, { splitter.bucket() }
  while input:next() do
    for row = 0, rows.count - 1 do rows.targets[row] = row >= input.first and 1 or 0 end
    rows:deal(buckets)
    buckets[1].lines:reset()
    going:send(buckets[1].data:get())
  end
  return going:finish()
end

---Loads a table that has one node, with one COPY.
---@param dispatcher moonshard.Dispatcher
---@param plan moonshard.CopyPlan
---@param input moonshard.CopyInput
---@return integer count
function nodes.load_only_node(dispatcher, plan, input)
  local node = plan.table.nodes[1]
  local going = start(dispatcher, plan, node)
  local ok, outcome = pcall(send_all, going, input)
  if ok then return outcome end
  going:abort("the input has failed")
  local line = data_line(plan, node, outcome)
  if line then outcome.line = line + input.header_lines end
  error(outcome, 0)
end

---One node's share of a batch.
---@class moonshard.NodeLoad
---@field node moonshard.DataNode
---@field bucket moonshard.Bucket
---@field into? moonshard.StagedTable
---@field going? moonshard.CopyIn

---@class moonshard.NodeLoader
---@field bytes integer how much is waiting
---@field count integer the rows stored so far
---@field private dispatcher moonshard.Dispatcher
---@field private plan moonshard.CopyPlan
---@field private buckets moonshard.Bucket[] by the index of the node
---@field private under_way table<string, moonshard.NodeLoad> by source: sent, and not yet answered
local Loader = {}
Loader.__index = Loader

---@param dispatcher moonshard.Dispatcher
---@param plan moonshard.CopyPlan
---@return moonshard.NodeLoader
function nodes.loader(dispatcher, plan)
  local buckets = collections.map(plan.table.nodes, splitter.bucket)
  return setmetatable({
    dispatcher = dispatcher, plan = plan, buckets = buckets, under_way = {}, bytes = 0, count = 0,
  }, Loader)
end

---@param rows moonshard.Splitter whose `targets` are set
function Loader:add(rows)
  self.bytes = self.bytes + rows:deal(self.buckets)
end

local function send(self, load)
  local going, data = start(self.dispatcher, self.plan, load.node, load.into), load.bucket.data
  while #data > 0 do going:send(data:get(SEND_BYTES)) end
  data:free()
  going:end_data()
  load.going, self.under_way[load.node.source] = going, load
end

local function await(self, load)
  self.under_way[load.node.source] = nil
  local count = load.going:finish()
  self.count = self.count + count
  load.bucket.lines:free()
end

---@return any failure with its line of the input
local function try(step, self, load)
  local ok, failure = pcall(step, self, load)
  if ok then return nil end
  local line = data_line(self.plan, load.into and { table = load.into.name:match "[%w_]+$" } or load.node, failure)
  if line then failure --[[@as moonshard.Error]].line = splitter.input_line(load.bucket, line) end
  return failure
end

---@return any failure
local function load_source(self, source, work_table_of)
  for _, node in ipairs(self.plan.table.nodes_on[source]) do
    local bucket, previous = self.buckets[node.index], self.under_way[source]
    if #bucket.data > 0 then
      self.buckets[node.index] = splitter.bucket()
      local failure = previous and try(await, self, previous)
        or try(send, self, { node = node, bucket = bucket, into = work_table_of[node] })
      if failure then return failure end
    end
  end
end

local function line_of(failure)
  return errors.is(failure) and failure.line or math.huge
end

local function earlier(first, second)
  return second and (not first or line_of(second) < line_of(first)) and second or first
end

---Waits for the answers to all that was sent, so that the transaction can be rolled back.
---@param failure any the caller's, if it has one
---@return any failure of that and the servers', the one that is first in the input
function Loader:first_failure(failure)
  for _, source in ipairs(self.plan.table.sources) do
    if self.under_way[source] then failure = earlier(failure, try(await, self, self.under_way[source])) end
  end
  return failure
end

---Waits until all that was sent is stored. Call it before anything else uses the connections.
function Loader:settle()
  local failure = self:first_failure(nil)
  if failure then error(failure, 0) end
end

---Sends the rows that are waiting. `settle` is due afterwards, or `first_failure` if anything fails.
---@param staged? moonshard.Staging takes them in place of the nodes
function Loader:flush(staged)
  if self.bytes == 0 then return end
  self:settle()
  local host, plan, tasks, failure, work_table_of = self.dispatcher.pools.host, self.plan, {}, nil, {}
  for _, node in ipairs(plan.table.nodes) do
    work_table_of[node] = staged and #self.buckets[node.index].data > 0
      and staged.tables:of(node.source, { schemaname = plan.schema, relname = node.table }, plan.column_list) or nil
  end
  -- This replays what the transaction has logged since, such as the release of a savepoint.
  self.dispatcher:run(collections.map(self.plan.table.sources, function(source)
    return { source = source, sql = "SELECT" }
  end), true)
  for i, source in ipairs(plan.table.sources) do tasks[i] = host.spawn(load_source, self, source, work_table_of) end
  for _, task in ipairs(tasks) do failure = earlier(failure, (select(2, host.wait(task)))) end
  if failure then error(failure, 0) end
  self.bytes = 0
end

return nodes
