-- The passes that `verify` makes over one table.
local Placer = require "moonshard.admin.verify.placer"
local copies = require "moonshard.admin.verify.copies"
local directory = require "moonshard.topology.directory"
local directory_reader = require "moonshard.exec.directory.reader"
local index_of = require("moonshard.util.collections").index_of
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

local function can_place(inspected, report)
  local is_complete = true
  for _, level in ipairs { "database", "table" } do
    local strategy = inspected.table[level]
    if strategy and strategy.kind == "hint" then
      report:note(("a hint chooses its %s, so that choice cannot be checked"):format(level))
    elseif strategy and not has_columns(inspected, strategy.columns, report) then
      is_complete = false
    end
  end
  return is_complete
end

---@param inspected moonshard.Inspected
---@param report moonshard.VerifyReport
---@param placed_as? string see `Placer.new`
---@return moonshard.Pass?
function checks.placement(inspected, report, placed_as)
  local logical, relation = inspected.table, inspected.relation
  local placer = can_place(inspected, report) and Placer.new(logical, relation, placed_as)
  if not (placer and placer.columns[1]) then return nil end
  local names, shown, is_shown = { unpack(placer.columns) }, {}, {}
  for _, list in ipairs { relation.primary_key or {}, placer.columns } do
    for _, name in ipairs(list) do
      if not is_shown[name] then shown[#shown + 1], is_shown[name] = name, true end
      if not index_of(names, name) then names[#names + 1] = name end
    end
  end
  local cells = map(names, function(name) return quote.name(name) .. "::text" end)
  cells[#cells + 1] = scan.key_text(relation, shown)
  local function check_rows(dispatcher)
    for _, node in ipairs(inspected.nodes) do
      local sql = ("SELECT %s FROM %s"):format(table.concat(cells, ", "), quote.qualified(logical.schema, node.table))
      for row in scan.rows(dispatcher:stream({ { source = node.source, sql = sql } })[1]) do
        local fault, home = placer:fault(row, node)
        if fault then
          local subject = keyed(shown, row[#cells])
          report:find("misplaced", ("%s is in %s, but %s"):format(subject, wording.node(node), fault), home and {
            table = logical, subject = subject, from = node, to = home, columns = names,
            values = { unpack(row, 1, #names) }, rows = 1,
          })
        end
        report:advance(1)
      end
    end
  end
  return function(dispatcher)
    local scope = directory_reader.scope(directory_reader.on(dispatcher, logical.sources[1]))
    directory.within(scope, check_rows, dispatcher)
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
---@param link moonshard.ParentLink
---@param report moonshard.VerifyReport
---@return moonshard.Pass?
function checks.parentage(child, parent, link, report)
  local join_key, parent_key = { link.join_key }, { link.parent_key }
  if not (has_columns(child, join_key, report) and has_columns(parent, parent_key, report)) then return nil end
  local parts = add_parts({}, child, function()
    return { key = scan.key_text(child.relation, join_key), tag = "'child'" }
  end)
  add_parts(parts, parent, function()
    local where = quote.name(link.parent_key) .. " IS NOT NULL"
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
            local nodes_on = child.table.nodes_on
            report:find("parted", ("%s, but its parent is on %s"):format(rows, table.concat(homes, ", ")),
              not (homes[2] or child.table.database) and {
                table = child.table, parent_link = link, subject = keyed(join_key, text),
                from = nodes_on[found.source][1], to = nodes_on[homes[1]][1], key = text, rows = found.count,
              } or nil)
          else
            report:find("orphaned", ("%s, and no parent in %s"):format(rows, parent.table.name))
          end
        end
      end
    end)
  end
end

-- Describes how the copies of one row differ: "is missing on ds_2, and differs between ds_0 and ds_1".
local function disagreement(versions)
  local held, faults = {}, {}
  for _, version in ipairs(versions) do
    local sources = table.concat(version.sources, ", ")
    if version.count == 0 then faults[1] = "is missing on " .. sources else held[#held + 1] = sources end
  end
  faults[#faults + 1] = held[2] and "differs between " .. table.concat(held, " and ")
  return table.concat(faults, ", and ")
end

---@param inspected moonshard.Inspected
---@param report moonshard.VerifyReport
---@return moonshard.Pass
function checks.copies(inspected, report)
  local names, key, digest = copies.sql(inspected.relation)
  local parts = add_parts({}, inspected, function() return { key = key, tag = digest } end)
  return function(dispatcher)
    scan.groups(dispatcher, parts, function(text, group, rows)
      report:advance(rows)
      local versions = copies.versions(inspected.nodes, group)
      if not versions[2] then return end
      local subject = keyed(names, text)
      report:find("diverged", subject .. " " .. disagreement(versions),
        { table = inspected.table, subject = subject, key = text, versions = versions, rows = 1 })
    end)
  end
end

return checks
