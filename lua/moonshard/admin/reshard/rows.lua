-- Reads the rows of old nodes with COPY, and finds the new node of each.
local canonical = require "moonshard.key.canonical"
local collections = require "moonshard.util.collections"
local copy = require "moonshard.pg.copy"
local copy_targets = require "moonshard.route.copy_targets"
local definition = require "moonshard.admin.reshard.definition"
local directory = require "moonshard.topology.directory"
local directory_reader = require "moonshard.exec.directory.reader"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local hints = require "moonshard.admin.reshard.hints"
local later_tables = require "moonshard.admin.reshard.later_tables"
local nodes = require "moonshard.route.nodes"
local placement = require "moonshard.topology.placement"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local splitter = require "moonshard.ffi.splitter"

local rows = {}

local root_of = plan.root_of

local TEXT = { format = "text" } ---@type moonshard.CopyFormat

---@param move moonshard.ReshardMove
---@param prefix? string such as "t."
---@return string sql the columns that are copied
function rows.columns(move, prefix)
  local names = {}
  for _, column in ipairs(move.definition.columns) do
    names[#names + 1] = not column.generated and (prefix or "") .. quote.name(column.name) or nil
  end
  return table.concat(names, ", ")
end

---Like `columns`, for values that are the same in an old node and a staged table.
---@param move moonshard.ReshardMove
---@param prefix string
---@return string sql of a column that is encrypted anew, only whether it is NULL
function rows.comparable(move, prefix)
  local cells = {}
  for _, column in ipairs(move.definition.columns) do
    local rotated = move.rotation and move.rotation.columns[column.name]
    cells[#cells + 1] = rotated and prefix .. quote.name(rotated.old.cipher.column) .. " IS NULL"
      or not column.generated and prefix .. quote.name(column.name) or nil
  end
  return table.concat(cells, ", ")
end

-- The keys that lead each line are left as they are.
local function rewriter(move, key_count)
  local names = {}
  for i = 1, key_count do names[i] = "" end
  for _, column in ipairs(move.definition.columns) do
    names[#names + 1] = not column.generated and column.name or nil
  end
  return move.rotation:rewriter(names)
end

-- `node` is one of the root's. A child has one node on each of its data sources.
local function place_beside(move, node)
  return move.place_of[move.parent and move.new.nodes_on[node.source][1] or node]
end

-- A child's row goes where its parent's does, so it is read with its parent's key.
local function key_sql(move, source, alias, name)
  local parent, link = move.parent, move.parent_link
  if not (parent and link) then return ("%s.%s::text"):format(alias, quote.name(name)) end
  local inner, arms = alias .. "p", {}
  for i, place in ipairs(plan.places_of(parent, parent.old.nodes_on[source])) do
    arms[i] = ("SELECT %s FROM %s %s WHERE %s.%s = %s.%s"):format(key_sql(parent, source, inner, name),
      place.sql, inner, inner, quote.name(link.parent_key), alias, quote.name(link.join_key))
  end
  return arms[1] and ("(%s LIMIT 1)"):format(table.concat(arms, " UNION ALL ")) or "NULL"
end

---@param move moonshard.ReshardMove
---@param origin moonshard.ReshardPlace which the query calls `t`
---@return string[] expressions the texts that place a row; none if all rows go to the same nodes
function rows.keys(move, origin)
  local root = root_of(move).new
  return collections.map(root.kind == "sharded" and placement.of(root).columns or {}, function(name)
    return key_sql(move, origin.source, "t", name)
  end)
end

local function placing_type(root, name)
  return canonical.placing_type(assert(definition.column(root.definition, name)).key_type, root.placed_as)
end

---@param choose? function in place of the strategy's `exact`
local function chooser(root, strategy, choose)
  if not strategy then return function() end end
  local positions, types, readers, keys = {}, {}, {}, {}
  for i, name in ipairs(strategy.columns) do
    positions[i] = collections.index_of(placement.of(root.new).columns, name)
    types[i] = placing_type(root, name)
    readers[i] = canonical.reader(types[i]).text
  end
  local count, rotated = #types, root.rotation and root.rotation.columns[strategy.columns[1]]
  if rotated then
    -- The new rules find a row's node from ciphertext under the new key.
    local read, old, new = readers[1], rotated.old.cipher.encryptor, rotated.stored.encryptor
    readers[1] = function(text) return read(new.encrypt(old.decrypt(text))) end
  end
  return function(texts)
    for i = 1, count do
      local text = texts[positions[i]]
      if not text then return false end
      keys[i] = readers[i](text)
      if keys[i] == nil then return false end
    end
    if count > 1 then return strategy.exact(keys, types) or false end
    return (choose or strategy.exact)(keys[1], types[1]) or false
  end
end

local function level_chooser(root, level, origin)
  local strategy = root.new[level]
  if not (strategy and strategy.kind == "hint") then return chooser(root, strategy) end
  local target = hints.target(root, level, origin)
  return function() return target end
end

---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove of a table that is to be sharded
---@param origin moonshard.ReshardPlace
---@return fun(texts: (string|false)[]): moonshard.ReshardPlace find takes a row that begins with `rows.keys`
function rows.locator(job, move, origin)
  local root = root_of(move)
  local names = placement.of(root.new).columns
  local source_of, name_of = level_chooser(root, "database", origin), level_chooser(root, "table", origin)
  local period_of = root.new.dynamic and chooser(root, root.new.table, root.new.dynamic.later.of)
  local function find_planned(texts)
    local source, name = source_of(texts), name_of(texts)
    local found = source ~= false and name ~= false and nodes.at(root.new, source, name) or {}
    return found[1] and (move.parent or not found[2]) and place_beside(move, found[1])
  end
  local function find(texts)
    local place = find_planned(texts)
    local suffix = not place and period_of and period_of(texts)
    if suffix then later_tables.add(job, root, suffix) end
    place = place or suffix and find_planned(texts)
    if place then return place end
    local shown = collections.map(names, function(_, i) return texts[i] or "NULL" end)
    error(errors.new(errors.sqlstate.wrong_state, ("%s has a row that the new rules give no node%s: (%s)=(%s); change "
      .. "the row or the rules"):format(plan.title(origin), move.parent and ", or whose parent is elsewhere" or "",
      table.concat(names, ", "), table.concat(shown, ", "))), 0)
  end
  if not directory.routes(root.new) then return find end
  local entries = directory_reader.scope(directory_reader.on(dispatchers.new(job.pools), job.old.default_source))
  return function(texts) return directory.within(entries, find, texts) end
end

-- How copy_targets reads the keys that lead each line. One that is encrypted anew is left to `rows.locator`.
local function key_layout(root)
  local columns, layout = {}, { position_of = {}, options = TEXT }
  for i, name in ipairs(placement.of(root.new).columns) do
    local key_type = placing_type(root, name)
    columns[name] = { name = name, type = key_type, family = canonical.family(key_type),
      reader = canonical.reader(key_type) }
    layout.position_of[name] = not (root.rotation and root.rotation.columns[name]) and i or nil
  end
  return columns, layout
end

---@return moonshard.ReshardPlace? unstaged which of the two must be staged, before a row can go from one to the other
local function to_stage(origin, place)
  if place == origin or place.is_staged and (origin.is_staged or not origin.is_new) then return nil end
  return place.is_staged and origin or place
end

-- Gives a function that deals a chunk's rows into the batch, without their keys. It notes in `unstaged` the nodes that
-- must be staged first.
local function dealer(job, move, origin, batch, key_count, unstaged)
  local root, find, lines = root_of(move), rows.locator(job, move, origin), splitter.new(TEXT)
  local columns, layout = key_layout(root)
  local bucket_of = {}
  for i, node in ipairs(root.new.nodes) do
    local place = place_beside(move, node)
    bucket_of[i] = place and not to_stage(origin, place) and (batch.index_of[place] or 0)
  end
  return function(chunk)
    lines:put(chunk)
    while lines:scan() > 0 do
      -- With no columns, it places a row only if the table has one node.
      copy_targets.set(lines, root.new, not root.new.hinted and columns or nil, layout)
      local targets = lines.targets
      for row = 0, lines.count - 1 do
        local bucket = bucket_of[targets[row]]
        if not bucket then
          local place = find(lines:values(row))
          local missing = to_stage(origin, place)
          if missing then unstaged[missing] = true end
          bucket = batch.index_of[place] or 0
        end
        targets[row] = bucket
      end
      lines:drop_fields(key_count)
      if not next(unstaged) then lines:deal(batch.buckets) end
    end
  end
end

---Adds some of an old node's rows to a batch. If one leaves or joins a node that is not staged, this raises an error
---whose `nodes_to_stage` is the set of such nodes.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param origin moonshard.ReshardPlace
---@param condition string SQL about the row `t`
---@param batch moonshard.ReshardBatch
---@param after_chunk? fun(batch: moonshard.ReshardBatch)
---@return integer count
function rows.read(job, move, origin, condition, batch, after_chunk)
  local cells = rows.keys(move, origin)
  local count, unstaged = #cells, {}
  local deal = move.new.kind == "sharded" and dealer(job, move, origin, batch, count, unstaged)
  cells[count + 1] = deal and origin.is_new and not origin.is_staged and "0" or rows.columns(move, "t.")
  local out = copy.to_stdout(job.readers[origin.source].connection,
    ("COPY (SELECT %s FROM %s t WHERE %s) TO STDOUT"):format(table.concat(cells, ", "), origin.sql, condition))
  local rewrite = move.rotation and rewriter(move, count)
  for stored in out.next, out do
    local chunk = rewrite and rewrite(stored) or stored
    if deal then
      deal(chunk)
    else
      for _, bucket in ipairs(batch.buckets) do bucket.data:put(chunk) end
    end
    if after_chunk and not next(unstaged) then after_chunk(batch) end
  end
  if not next(unstaged) then return out.count or 0 end
  local failure = errors.new(errors.sqlstate.wrong_state, move.name .. " has nodes to be built afresh")
  rawset(failure, "nodes_to_stage", unstaged)
  error(failure, 0)
end

return rows
