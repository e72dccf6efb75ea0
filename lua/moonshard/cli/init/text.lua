-- Writes a drafted layout as a rules file with comments.
local collections = require "moonshard.util.collections"
local names = require "moonshard.topology.names"
local of_kind = require("moonshard.admin.draft.layout").of_kind
local reasons = require "moonshard.cli.init.reasons"
local terminal = require "moonshard.cli.terminal"

local text = {}

local WIDTH = 110
local IS_YAML_WORD = collections.word_set "null true false yes no on off y n"
local NON_CHARACTERS = { ["\239\191\190"] = "\\uFFFE", ["\239\191\191"] = "\\uFFFF" }

---@class moonshard.DraftTextOptions
---@field schema string the schema file's path, as the rules are to name it
---@field sources integer
---@field refused table<moonshard.SchemaReference, true>
---@field omissions moonshard.Omission[] what `moonshard check` finds in the schema

-- The terminal's escapes are also YAML's, and leave nothing that could end a line.
local function printable(words)
  return (terminal.safe(words):gsub("\239\191[\190\191]", NON_CHARACTERS))
end

local function scalar(words)
  if words:find "^[%a_/][%w_./-]*$" and not IS_YAML_WORD[words:lower()] then return words end
  return '"' .. printable((words:gsub('[\\"]', "\\%0"))) .. '"'
end

-- A rule folds a column's capitals unless the name is in quotes of its own.
local function column_scalar(name)
  if names.fold(name) == name then return scalar(name) end
  return name:find "^[%w_ ]+$" and "'\"" .. name .. "\"'" or scalar('"' .. name .. '"')
end

local Writer = {}
Writer.__index = Writer

function Writer:line(format, ...)
  self[#self + 1] = format:format(...)
end

function Writer:comment(indent, paragraph, hanging)
  local line, is_empty = indent .. "#", true
  for word in printable(paragraph):gmatch "[^ ]+" do
    if not is_empty and #line + #word >= WIDTH then self[#self + 1], line = line, indent .. "#" .. (hanging or "") end
    line, is_empty = line .. " " .. word, false
  end
  self[#self + 1] = line
end

function Writer:reasons(indent, entry)
  for _, paragraph in ipairs(reasons.of(entry, self.layout, self.options.refused)) do
    self:comment(indent, paragraph, "  ")
  end
end

function Writer:head()
  local layout, options = self.layout, self.options
  self:comment("", ("Drafted by `moonshard init` for the key %s. Read the lines that start with CHECK or REFUSED, and "
    .. "edit freely. `moonshard check FILE --sandbox` tries these rules on throwaway shards.")
    :format(table.concat(layout.key.written, ", ")))
  self:comment("", layout.is_isolated and "It takes a row to refer only to rows of the same key (--references within)."
    or "It allows a row to refer to rows of another key (--references across).")
  self:line("schema: %s\n", scalar(options.schema))
  self:comment("", "One database for each shard. Write their URLs here, or set these environment variables.")
  self:line "dataSources:"
  for i = 0, options.sources - 1 do
    self:line('  ds_%d: {url: "$${DS_%d_URL::postgresql://localhost/shard_%d}"}', i, i, i)
  end
end

function Writer:sharded()
  local algorithm, sharded = self.layout.key.algorithm, of_kind(self.layout, "sharded")
  self:line "- !SHARDING\n  shardingAlgorithms:"
  if algorithm == "JUMP_HASH" then
    self:comment("    ", "Spreads keys evenly. When a data source is added, only its own share of the keys moves.")
    self:line "    by_key: {type: JUMP_HASH}\n"
  else
    self:line("    by_key: {type: %s, props: {sharding-count: %d}}\n", algorithm, self.options.sources)
  end
  self:comment("  ", "Sharded tables. A statement that gives the key goes to one data source, and others go to all.")
  self:line "  tables:"
  for _, entry in ipairs(sharded) do
    self:reasons("    ", entry)
    self:line("    %s:", scalar(entry.table.label))
    self:line("      databaseStrategy: {standard: {shardingColumn: %s, shardingAlgorithmName: by_key}}",
      column_scalar(entry.holder.column.name))
  end
  local bound = collections.filter(sharded, function(entry) return entry.is_bound end)
  if not bound[2] then return end
  self:line ""
  self:comment("  ", "Equal keys of these tables lie together, so joins on the key run on the shards.")
  local labels = collections.map(bound, function(entry) return entry.table.label end)
  self:line("  bindingTables:\n  - %s", scalar(table.concat(labels, ", ")))
end

function Writer:children()
  local children = of_kind(self.layout, "child")
  if not children[1] then return end
  self:line ""
  self:comment("  ", "Child tables. Joins with the parent run on the shards. An INSERT first looks for the parent row.")
  self:line "  childTables:"
  for _, entry in ipairs(children) do
    local reference = assert(entry.reference)
    self:reasons("    ", entry)
    self:line("    %s: {parent: %s, joinKey: %s, parentKey: %s}", scalar(entry.table.label), scalar(reference.to.label),
      column_scalar(reference.columns[1]), column_scalar(reference.referenced[1]))
  end
end

function Writer:list(kind, heading, name_of)
  local entries = of_kind(self.layout, kind)
  if not entries[1] then return end
  self:line ""
  self:comment("", heading)
  local is_listed = collections.any(entries, function(entry) return entry.table.is_nameable end)
  self:line("- !%s\n  tables:%s", kind:upper(), is_listed and "" or " []")
  for _, entry in ipairs(entries) do
    self:reasons("  ", entry)
    if entry.table.is_nameable then self:line("  - %s", scalar(name_of(entry.table))) end
  end
end

function Writer:omissions()
  local omissions = self.options.omissions
  if not omissions[1] then return end
  self:line ""
  self:comment("", "What `moonshard check` says of the schema file under these rules. Mend each statement there, or "
    .. "change the rules. The sandbox and `moonshard run --skip-refused` leave out the whole statement, so a refused "
    .. "clause in a CREATE TABLE costs the table.")
  for _, omission in ipairs(omissions) do
    local reason, heading = omission.message:match "^(.*)\n  ([^\n]*)$"
    self:line "#"
    if not omission.line then
      self:comment("", "Not checked: " .. omission.message .. ".")
    else
      self:comment("", ("REFUSED, line %d: %s"):format(omission.line, heading or ""), "  ")
      self:comment("", reason or omission.message)
    end
  end
end

---@param layout moonshard.DraftLayout
---@param options moonshard.DraftTextOptions
---@return string yaml
function text.of(layout, options)
  local writer = setmetatable({ layout = layout, options = options }, Writer)
  writer:head()
  writer:line "\nrules:"
  writer:sharded()
  writer:children()
  writer:list("broadcast", "A full copy on every data source, for the foreign keys and joins of the tables above. Each "
    .. "write goes to all copies, so keep here only what is seldom written.", function(own) return own.label end)
  writer:list("single", "These stay whole, on the first data source.", function(own)
    return ("ds_0.%s.%s"):format(own.schema, own.name)
  end)
  writer:omissions()
  return table.concat(writer, "\n") .. "\n"
end

return text
