-- Drafts rules, and asks the engine what it would refuse under them.
local Engine = require "moonshard.engine"
local check_schema = require "moonshard.admin.check.schema"
local config = require "moonshard.config"
local errors = require "moonshard.util.errors"
local foreign_keys = require "moonshard.plan.ddl.foreign_keys"
local host = require "moonshard.standalone.host"
local keys = require "moonshard.admin.draft.keys"
local layout = require "moonshard.admin.draft.layout"
local text = require "moonshard.cli.init.text"

local draft = {}

local KINDS = { "sharded", "child", "broadcast", "single" }

---@class moonshard.DraftSummary
---@field key string
---@field sharded integer
---@field child integer
---@field broadcast integer
---@field single integer
---@field refused integer foreign keys

local function rules_of(laid_out, path, sources)
  local yaml = text.of(laid_out, { schema = path, sources = sources, refused = {}, omissions = {} })
  -- The draft is judged without the user's environment, which may hold the real URLs, or faulty ones.
  return config.parse((yaml:gsub("%$%${DS_%d+_URL::(.-)}", "%1")), "the draft")
end

local function refused_references(laid_out, rules)
  local refused, count = {}, 0
  local function subject(own) return { table = rules:table(own.schema, own.name), name = own.name } end
  for _, entry in ipairs(laid_out.entries) do
    for _, reference in ipairs(entry.table.references) do
      local from, to = subject(reference.from), subject(reference.to)
      local is_kept = errors.try(foreign_keys.check, from, to, reference.constraint, reference)
      if not is_kept or #to.table.sources < #from.table.sources then refused[reference], count = true, count + 1 end
    end
  end
  return refused, count
end

local function summary_of(laid_out)
  local summary = { key = laid_out.key.written[1], refused = 0 }
  for _, kind in ipairs(KINDS) do summary[kind] = #layout.of_kind(laid_out, kind) end
  return summary
end

-- Equal for two names of one key, such as `tenant_id` and `tenants.id`.
local function signature_of(laid_out)
  local parts = {}
  for i, entry in ipairs(laid_out.entries) do
    parts[i] = entry.kind == "sharded" and assert(entry.holder).column.name or entry.kind
  end
  return table.concat(parts, "\0")
end

---@param all moonshard.SchemaTable[]
---@param path string of the schema file
---@param most integer
---@param is_isolated? boolean
---@return moonshard.DraftSummary[] best those that shard the most tables first
---@return integer count of all candidates
function draft.candidates(all, path, most, is_isolated)
  local found, seen, best = {}, {}, {}
  for _, name in ipairs(keys.candidates(all)) do
    local laid_out = layout.new(all, keys.find(all, { name }), is_isolated)
    local summary, signature = summary_of(laid_out), signature_of(laid_out)
    if summary.sharded > 0 and not seen[signature] then
      seen[signature], found[#found + 1] = true, { layout = laid_out, summary = summary }
    end
  end
  table.sort(found, function(left, right)
    local a, b = left.summary, right.summary
    if a.sharded ~= b.sharded then return a.sharded > b.sharded end
    if a.child ~= b.child then return a.child > b.child end
    return a.key < b.key
  end)
  for i = 1, math.min(most, #found) do
    best[i] = found[i].summary
    best[i].refused = select(2, refused_references(found[i].layout, rules_of(found[i].layout, path, 2)))
  end
  return best, #found
end

---Raises if the key is unusable.
---@param all moonshard.SchemaTable[]
---@param path string of the schema file
---@param options { key: string[], sources: integer, is_isolated: boolean?, schema: string } `schema` goes in the rules
---@return string yaml
---@return moonshard.DraftSummary summary
function draft.rules(all, path, options)
  local laid_out = layout.new(all, keys.find(all, options.key), options.is_isolated)
  local summary = summary_of(laid_out)
  if summary.sharded == 0 then
    errors.raise("bad_parameter", 'no table with "%s" can be sharded: each has partitions or inheritance, or a name '
      .. "that a rule cannot hold. Make it a plain table, or choose another key", summary.key)
  end
  local rules = rules_of(laid_out, path, options.sources)
  local refused, count = refused_references(laid_out, rules)
  summary.refused = count
  local omissions = check_schema(Engine.new(rules, host, {}))
  local settings = { schema = options.schema, sources = options.sources, refused = refused, omissions = omissions }
  return text.of(laid_out, settings), summary
end

return draft
