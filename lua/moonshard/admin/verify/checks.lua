-- The passes that `verify` makes over one table.
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local map = require("moonshard.util.collections").map
local quote = require "moonshard.sql.quote"
local scan = require "moonshard.admin.verify.scan"
local wording = require "moonshard.admin.wording"

local checks = {}

---@class moonshard.Inspected
---@field table moonshard.Table
---@field relation moonshard.Relation
---@field nodes moonshard.DataNode[] those that exist
---@field estimate number of its rows

---@alias moonshard.Pass fun(dispatcher: moonshard.Dispatcher)

local function keyed(names, text)
  return ("(%s)=%s"):format(table.concat(names, ", "), text)
end

local function has_columns(inspected, names, report)
  for _, name in ipairs(names) do
    if not inspected.relation.column_named[name] then
      report:find("missing", ("%s has no column %s"):format(inspected.table.name, name))
      return false
    end
  end
  return true
end

local function add_parts(parts, inspected, describe)
  for _, node in ipairs(inspected.nodes) do
    local part = describe(node)
    part.source, part.from = node.source, quote.qualified(inspected.table.schema, node.table)
    parts[#parts + 1] = part
  end
  return parts
end

-- The strategies whose choice can be worked out again from a row, and the columns to read for them.
local function levels_of(inspected, report)
  local levels, names = {}, {}
  for _, level in ipairs { "database", "table" } do
    local strategy = inspected.table[level]
    if strategy and strategy.kind == "hint" then
      report:note(("a hint chooses its %s, so that choice cannot be checked"):format(level))
    elseif strategy and has_columns(inspected, strategy.columns, report) then
      local found = { strategy = strategy, field = level == "table" and "table" or "source", types = {}, skip = #names }
      for i, name in ipairs(strategy.columns) do
        found.types[i], names[#names + 1] = inspected.relation.column_named[name].type, name
      end
      levels[#levels + 1] = found
    end
  end
  return levels, names
end

---@return string? target
---@return string? why there is none
local function target_of(level, row, keys)
  local types = level.types
  for i = 1, #types do
    local text = row[level.skip + i]
    if not text then return nil, "its key is NULL" end
    keys[i] = canonical.reader(types[i]).text(text)
    if keys[i] == nil then return nil, "no node takes its key" end
  end
  local ok, target = pcall(level.strategy.exact, types[2] and keys or keys[1], types[2] and types or types[1])
  if not ok then return nil, (select(2, errors.report(target))) end
  return target, not target and "no node takes its key" or nil
end

local function fault_of(levels, row, node, keys)
  local source, name = nil, nil
  for i = 1, #levels do
    local target, why = target_of(levels[i], row, keys)
    if not target then return why end
    if levels[i].field == "table" then name = target else source = target end
  end
  if (source or node.source) == node.source and (name or node.table) == node.table then return nil end
  return "it belongs " .. (source and name and "in " .. source .. "." .. name or name and "in " .. name
    or "on " .. source)
end

---@param inspected moonshard.Inspected
---@param report moonshard.VerifyReport
---@return moonshard.Pass?
function checks.placement(inspected, report)
  local levels, names = levels_of(inspected, report)
  if not levels[1] then return nil end
  local cells, shown, is_shown = {}, {}, {}
  for i, name in ipairs(names) do cells[i] = quote.name(name) .. "::text" end
  for _, list in ipairs { inspected.relation.primary_key or {}, names } do
    for _, name in ipairs(list) do
      if not is_shown[name] then shown[#shown + 1], is_shown[name] = name, true end
    end
  end
  cells[#cells + 1] = scan.key_text(inspected.relation, shown)
  return function(dispatcher)
    local keys = {}
    for _, node in ipairs(inspected.nodes) do
      local name = quote.qualified(inspected.table.schema, node.table)
      local sql = ("SELECT %s FROM %s"):format(table.concat(cells, ", "), name)
      for row in scan.rows(dispatcher:stream({ { source = node.source, sql = sql } })[1]) do
        local fault = fault_of(levels, row, node, keys)
        if fault then
          report:find("misplaced", ("%s is in %s, but %s"):format(keyed(shown, row[#cells]), wording.node(node), fault))
        end
        report:advance(1)
      end
    end
  end
end

---@param relation moonshard.Relation
---@return string[][] keys
function checks.unique_keys(relation)
  local keys, seen = { relation.primary_key }, { [table.concat(relation.primary_key or {}, "\0")] = true }
  for _, index in ipairs(relation.indexes) do
    local identity = table.concat(index.columns, "\0")
    if index.unique and not seen[identity] then keys[#keys + 1], seen[identity] = index.columns, true end
  end
  return keys
end

---@param inspected moonshard.Inspected
---@param names string[] a unique key
---@param report moonshard.VerifyReport
---@return moonshard.Pass
function checks.uniqueness(inspected, names, report)
  local present = map(names, function(name) return quote.name(name) .. " IS NOT NULL" end)
  local key, where = scan.key_text(inspected.relation, names), table.concat(present, " AND ")
  local parts = add_parts({}, inspected, function(node) return { key = key, tag = node.index, where = where } end)
  return function(dispatcher)
    scan.groups(dispatcher, parts, function(text, group, rows)
      report:advance(rows)
      if rows == 1 then return end
      local places = map(group, function(found) return wording.node(inspected.table.nodes[tonumber(found.tag)]) end)
      report:find("duplicate", ("%s has %d rows, in %s"):format(keyed(names, text), rows, table.concat(places, ", ")))
    end)
  end
end

---@param child moonshard.Inspected
---@param parent moonshard.Inspected
---@param tie moonshard.Tie
---@param report moonshard.VerifyReport
---@return moonshard.Pass?
function checks.parentage(child, parent, tie, report)
  local join_key, parent_key = { tie.join_key }, { tie.parent_key }
  if not (has_columns(child, join_key, report) and has_columns(parent, parent_key, report)) then return nil end
  local parts = add_parts({}, child, function()
    return { key = scan.key_text(child.relation, join_key), tag = "'child'" }
  end)
  add_parts(parts, parent, function()
    local where = quote.name(tie.parent_key) .. " IS NOT NULL"
    return { key = scan.key_text(parent.relation, parent_key), tag = "'parent'", where = where }
  end)
  return function(dispatcher)
    scan.groups(dispatcher, parts, function(text, group)
      local homes, is_home = {}, {}
      for _, found in ipairs(group) do
        if found.tag == "parent" then homes[#homes + 1], is_home[found.source] = found.source, true end
      end
      for _, found in ipairs(group) do
        if found.tag == "child" then report:advance(found.count) end
        if not is_home[found.source] then
          local counted = found.count == 1 and "1 row" or found.count .. " rows"
          local rows = ("%s has %s on %s"):format(keyed(join_key, text), counted, found.source)
          if homes[1] then
            report:find("parted", ("%s, but its parent is on %s"):format(rows, table.concat(homes, ", ")))
          else
            report:find("orphaned", ("%s, and no parent in %s"):format(rows, parent.table.name))
          end
        end
      end
    end)
  end
end

-- Describes how the copies of one row differ: "is missing on ds_2, and differs between ds_0 and ds_1".
local function disagreement(nodes, group)
  local held, sets, set_of = {}, {}, {}
  for _, found in ipairs(group) do held[found.source] = (held[found.source] or "") .. found.tag .. found.count end
  for _, node in ipairs(nodes) do
    local content = held[node.source] or ""
    if not set_of[content] then
      set_of[content] = {}
      sets[#sets + 1] = set_of[content]
    end
    table.insert(set_of[content], node.source)
  end
  if not sets[2] then return nil end
  local versions, faults = {}, {}
  for _, set in ipairs(sets) do versions[#versions + 1] = set ~= set_of[""] and table.concat(set, ", ") or nil end
  faults[1] = set_of[""] and "is missing on " .. table.concat(set_of[""], ", ")
  faults[#faults + 1] = versions[2] and "differs between " .. table.concat(versions, " and ")
  return table.concat(faults, ", and ")
end

---@param inspected moonshard.Inspected
---@param report moonshard.VerifyReport
---@return moonshard.Pass
function checks.copies(inspected, report)
  local relation, names, cells = inspected.relation, {}, {}
  for i, column in ipairs(relation.columns) do names[i], cells[i] = column.name, quote.name(column.name) end
  names = relation.primary_key or names
  local key = scan.key_text(relation, names)
  local digest = ("pg_catalog.sha256(pg_catalog.convert_to(ROW(%s)::text, 'UTF8'))"):format(table.concat(cells, ", "))
  local parts = add_parts({}, inspected, function() return { key = key, tag = digest } end)
  return function(dispatcher)
    scan.groups(dispatcher, parts, function(text, group, rows)
      report:advance(rows)
      local fault = disagreement(inspected.nodes, group)
      if fault then report:find("diverged", keyed(names, text) .. " " .. fault) end
    end)
  end
end

return checks
