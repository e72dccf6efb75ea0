-- Sends rows to the nodes' own COPY, on the transaction's connections. A connection carries one COPY at a time, so
-- rows wait in a bucket for each node. All sources then load at once, each taking its nodes in turn.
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

---@class moonshard.NodeLoader
---@field bytes integer how much is waiting
---@field count integer the rows stored so far
---@field private dispatcher moonshard.Dispatcher
---@field private plan moonshard.CopyPlan
---@field private buckets moonshard.Bucket[] by the index of the node
local Loader = {}
Loader.__index = Loader

---@param dispatcher moonshard.Dispatcher
---@param plan moonshard.CopyPlan
---@return moonshard.NodeLoader
function nodes.loader(dispatcher, plan)
  local buckets = collections.map(plan.table.nodes, splitter.bucket)
  return setmetatable({ dispatcher = dispatcher, plan = plan, buckets = buckets, bytes = 0, count = 0 }, Loader)
end

---@param rows moonshard.Splitter whose `targets` are set
function Loader:add(rows)
  self.bytes = self.bytes + rows:deal(self.buckets)
end

local function load_node(self, node, bucket, into)
  local going = start(self.dispatcher, self.plan, node, into)
  while #bucket.data > 0 do going:send(bucket.data:get(SEND_BYTES)) end
  local count = going:finish()
  self.count = self.count + count
end

---@return any failure
local function load_source(self, source, work_table_of)
  for _, node in ipairs(self.plan.table.nodes_on[source]) do
    local bucket = self.buckets[node.index]
    if #bucket.data > 0 then
      local into = work_table_of[node]
      local ok, failure = pcall(load_node, self, node, bucket, into)
      local line = not ok and data_line(self.plan, into and { table = into.name:match "[%w_]+$" } or node, failure)
      if line then failure --[[@as moonshard.Error]].line = splitter.input_line(bucket, line) end
      if not ok then return failure end
      -- Input that is sorted by key fills one bucket after another, and each would keep its size.
      bucket.data:free()
      bucket.lines:free()
    end
  end
end

local function line_of(failure)
  return errors.is(failure) and failure.line or math.huge
end

---Stores the rows that are waiting. Of several sources' failures, it raises the one that is first in the input.
---@param staged? moonshard.Staging takes them in place of the nodes
function Loader:flush(staged)
  if self.bytes == 0 then return end
  local host, plan, tasks, first, work_table_of = self.dispatcher.pools.host, self.plan, {}, nil, {}
  for _, node in ipairs(plan.table.nodes) do
    work_table_of[node] = staged and #self.buckets[node.index].data > 0
      and staged.tables:of(node.source, { schemaname = plan.schema, relname = node.table }, plan.column_list) or nil
  end
  -- This replays what the transaction has logged since, such as the release of a savepoint.
  self.dispatcher:run(collections.map(self.plan.table.sources, function(source)
    return { source = source, sql = "SELECT" }
  end), true)
  for i, source in ipairs(plan.table.sources) do tasks[i] = host.spawn(load_source, self, source, work_table_of) end
  for _, task in ipairs(tasks) do
    local _, failure = host.wait(task)
    if failure and (not first or line_of(failure) < line_of(first)) then first = failure end
  end
  if first then error(first, 0) end
  self.bytes = 0
end

return nodes
