-- Reads the rows of old nodes with COPY, and finds the new node of each.
local canonical = require "moonshard.key.canonical"
local collections = require "moonshard.util.collections"
local copy = require "moonshard.pg.copy"
local definition = require "moonshard.admin.reshard.definition"
local errors = require "moonshard.util.errors"
local nodes = require "moonshard.route.nodes"
local placement = require "moonshard.topology.placement"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"

local rows = {}

local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v", ["\\"] = "\\" }
local NULL = "\\N"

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

---@param move moonshard.ReshardMove
---@return moonshard.ReshardMove root the one whose sharding columns place its rows
local function root_of(move)
  return move.parent and root_of(move.parent) or move
end

-- A child's row goes where its parent's does, so it is read with its parent's key.
local function key_sql(move, source, alias, name)
  local parent, tie = move.parent, move.new.tie
  if not (parent and tie) then return ("%s.%s::text"):format(alias, quote.name(name)) end
  local inner, arms = alias .. "p", {}
  for i, node in ipairs(parent.old.nodes_on[source] or {}) do
    arms[i] = ("SELECT %s FROM %s %s WHERE %s.%s = %s.%s"):format(key_sql(parent, source, inner, name),
      parent.place_of[node].sql, inner, inner, quote.name(tie.parent_key), alias, quote.name(tie.join_key))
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

local function chooser(root, strategy)
  if not strategy then return function() end end
  local positions, types, readers, keys = {}, {}, {}, {}
  for i, name in ipairs(strategy.columns) do
    positions[i] = collections.index_of(placement.of(root.new).columns, name)
    types[i] = assert(definition.column(root.definition, name)).key_type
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
      if text == NULL then return false end
      keys[i] = readers[i](text:find("\\", 1, true) and text:gsub("\\(.)", ESCAPES) or text)
      if keys[i] == nil then return false end
    end
    if count > 1 then return strategy.exact(keys, types) or false end
    return strategy.exact(keys[1], types[1]) or false
  end
end

---@param move moonshard.ReshardMove of a table that is to be sharded
---@param origin moonshard.ReshardPlace
---@return fun(texts: string[]): moonshard.ReshardPlace find takes `rows.keys` as COPY writes them
function rows.locator(move, origin)
  local root = root_of(move)
  local source_of, name_of = chooser(root, root.new.database), chooser(root, root.new.table)
  return function(texts)
    local source, name = source_of(texts), name_of(texts)
    local found = source ~= false and name ~= false and nodes.at(root.new, source, name) or {}
    local node = found[1] ---@type moonshard.DataNode?
    if node and move ~= root then
      node = move.new.nodes_on[node.source][1]
    elseif found[2] then
      node = nil
    end
    if node then return move.place_of[node] end
    error(errors.new(errors.sqlstate.wrong_state, ("%s has a row that the new rules give no node%s: (%s)=(%s); change "
      .. "the row or the rules"):format(plan.title(origin), move.parent and ", or whose parent is elsewhere" or "",
      table.concat(placement.of(root.new).columns, ", "), (table.concat(texts, ", "):gsub(NULL, "NULL")))), 0)
  end
end

---Lines of COPY text, by the staged table that they go to.
---@alias moonshard.ReshardShares table<moonshard.ReshardPlace, string[]>

-- Each line begins with `count` keys, which are cut off.
local function split(chunk, count, find, origin, shares)
  local at, texts, lines = 1, {}, 0
  while at <= #chunk do
    for i = 1, count do
      local tab = chunk:find("\t", at, true)
      texts[i], at = chunk:sub(at, tab - 1), tab + 1
    end
    local last, place = chunk:find("\n", at, true), find(texts)
    if place ~= origin and not (place.is_staged and (origin.is_staged or not origin.is_new)) then
      return lines, place.is_staged and origin or place
    end
    local share = shares[place]
    if share then share[#share + 1] = chunk:sub(at, last) end
    at, lines = last + 1, lines + 1
  end
  return lines
end

---@param move moonshard.ReshardMove
---@return moonshard.ReshardShares shares empty ones
function rows.shares(move)
  local shares = {}
  for _, place in ipairs(plan.targets(move)) do shares[place] = {} end
  return shares
end

---Adds some of an old node's rows to `shares`. If one leaves or joins a node that was to be left alone, this raises an
---error whose `node_to_stage` is that node.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param origin moonshard.ReshardPlace
---@param condition string SQL about the row `t`
---@param shares moonshard.ReshardShares
---@param flush? fun(bytes: integer) is called after each chunk, and may empty the shares
---@return integer count
function rows.read(job, move, origin, condition, shares, flush)
  local cells = rows.keys(move, origin)
  local count, find = #cells, move.new.kind == "sharded" and rows.locator(move, origin)
  cells[count + 1] = find and origin.is_new and not origin.is_staged and "0" or rows.columns(move, "t.")
  local out = copy.to_stdout(job.readers[origin.source].connection,
    ("COPY (SELECT %s FROM %s t WHERE %s) TO STDOUT"):format(table.concat(cells, ", "), origin.sql, condition))
  local rewrite, unstaged = move.rotation and rewriter(move, count), nil
  for stored in out.next, out do
    local chunk = rewrite and rewrite(stored) or stored
    if not find then
      for _, share in pairs(shares) do share[#share + 1] = chunk end
    elseif not unstaged then
      unstaged = select(2, split(chunk, count, find, origin, shares))
    end
    if flush and not unstaged then flush(#chunk) end
  end
  if not unstaged then return out.count or 0 end
  local failure = errors.new(errors.sqlstate.wrong_state, plan.title(unstaged) .. " has to be built afresh")
  rawset(failure, "node_to_stage", unstaged)
  error(failure, 0)
end

---Writes the shares to the staged tables, and empties them.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param shares moonshard.ReshardShares
function rows.write(job, move, shares)
  -- A connection takes one COPY at a time, but the sources work side by side.
  local open = {}
  local ok, failure = pcall(function()
    for place, share in pairs(shares) do
      if share[1] then
        if open[place.source] then open[place.source]:finish() end
        open[place.source] = copy.from_stdin(job.writers[place.source].connection,
          ("COPY %s (%s) FROM STDIN"):format(place.staged_sql, rows.columns(move)))
        open[place.source]:send(table.concat(share))
        shares[place] = {}
      end
    end
    for _, each in pairs(open) do each:finish() end
  end)
  if ok then return end
  for _, each in pairs(open) do each:abort "another copy has failed" end
  error(failure, 0)
end

return rows
