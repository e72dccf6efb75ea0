-- The sentences of a drafted rules file that say why a table is where it is, and what to watch for.
local collections = require "moonshard.util.collections"
local tables = require "moonshard.admin.draft.tables"
local wording = require "moonshard.admin.wording"

local reasons = {}

local function column_list(columns)
  return "(" .. table.concat(columns, ", ") .. ")"
end

local function reference_text(reference)
  return ("%s -> %s %s"):format(column_list(reference.columns), reference.to.label, column_list(reference.referenced))
end

local function holder_text(holder)
  return holder.table.label .. "." .. holder.column.name
end

local function watch_null(say, column)
  if not column.not_null then
    say("CHECK: %s may be NULL, and such a row cannot be stored. Make it NOT NULL.", column.name)
  end
end

local function watch_unique_keys(say, own, column)
  local keyless = {}
  for _, index in ipairs(own.relation.indexes) do
    if index.unique and not collections.index_of(index.columns, column) then
      keyless[#keyless + 1] = column_list(index.columns)
    end
  end
  if keyless[1] then
    say("Unique without %s: %s. It still holds, but a write that sets it asks every source.", column,
      table.concat(keyless, ", "))
  end
end

local WHY = {}

function WHY.sharded(say, entry)
  local holder, own = entry.holder, entry.table
  local name = holder.column.name
  if not holder.via then
    say("It has the key in %s.", name)
  elseif holder.is_referenced then
    say("It has the key in %s, which %s refers to.", name, holder_text(holder.via))
  else
    say("It has the key in %s, which refers to %s.", name, holder_text(holder.via))
  end
  watch_null(say, holder.column)
  watch_unique_keys(say, own, name)
  for _, reference in ipairs(entry.is_bound and entry.keyless or {}) do
    say("CHECK: %s leaves out the key. A row that refers to one of another key may fail with 23503. If there are such "
      .. "rows, draft again with --references across.", reference_text(reference))
  end
  if not entry.is_bound then say "It is not bound, since it may refer to rows of another key." end
end

function WHY.child(say, entry)
  local own, reference = entry.table, entry.reference
  local column, parent = reference.columns[1], reference.to.label
  if entry.holder then
    say("Each row lies with its row of %s, which may have another key than its own %s. To shard it by that column "
      .. "instead, add --key %s.", parent, entry.holder.column.name, holder_text(entry.holder))
  else
    say("It lacks the key, so each row lies with its row of %s.", parent)
  end
  watch_null(say, own.column_named[column])
  if not collections.any(own.relation.indexes, function(index) return index.columns[1] == column end) then
    say("Give it an index on %s, by which a new parent's children are looked for.", column)
  end
  watch_unique_keys(say, own, column)
end

local function why_not_split(say, entry)
  if entry.holder and tables.is_partitioned_or_inherited(entry.table) then
    say("It has the key in %s, but a table with partitions or inheritance cannot be sharded. To shard it, make it "
      .. "one plain table.", entry.holder.column.name)
    return true
  end
end

function WHY.broadcast(say, entry)
  if entry.relative then
    say("It must be where %s is, for partitioning or inheritance.", entry.relative.label)
  else
    say("%s %s refers to it.", entry.reference.from.label, column_list(entry.reference.columns))
  end
  why_not_split(say, entry)
end

function WHY.single(say, entry, layout)
  local own = entry.table
  if not own.is_nameable then return say("%s stays here too, since no rule can name it. Rename it.", own.label) end
  if why_not_split(say, entry) then return end
  local joined = {}
  for _, reference in ipairs(own.references) do
    if layout.entry_of[reference.to].kind == "broadcast" then joined[reference.to.label] = true end
  end
  if next(joined) then
    say("It refers to %s, and no table on another source refers to it. Broadcast it if it is small and often joined.",
      wording.list(collections.sorted_keys(joined)))
  else
    say "It lacks the key, and no table on another source refers to it."
  end
end

local function way_out(reference, layout)
  local from, to = layout.entry_of[reference.from], layout.entry_of[reference.to]
  local has_key = to.kind == "sharded" and collections.index_of(reference.referenced, to.holder.column.name)
  if from.kind == "sharded" and to.kind == "sharded" and not has_key then
    return ("If both rows always have the same key, make it also match %s to %s. Otherwise drop it"):format(
      from.holder.column.name, holder_text(to.holder))
  end
  return "Drop it"
end

---@param entry moonshard.DraftTable
---@param layout moonshard.DraftLayout
---@param refused table<moonshard.SchemaReference, true>
---@return string[] paragraphs
function reasons.of(entry, layout, refused)
  local paragraphs = {}
  local function say(format, ...) paragraphs[#paragraphs + 1] = format:format(...) end
  WHY[entry.kind](say, entry, layout)
  if entry.kind ~= "single" and entry.table.label ~= entry.table.name then
    say("CHECK: another schema has a table of this name, so statements must always give this one's schema.")
  end
  for _, reference in ipairs(entry.table.references) do
    if refused[reference] then
      say("REFUSED: the foreign key %s. %s, and check it in the application.", reference_text(reference),
        way_out(reference, layout))
    end
  end
  return paragraphs
end

return reasons
