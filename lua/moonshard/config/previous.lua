-- `previous: old.yaml`: the rules that place the rows until `moonshard reshard` has switched over.
-- A data source's name means one database in both files, so that one set of pools serves them both.
local addresses = require "moonshard.config.addresses"
local errors = require "moonshard.util.errors"
local fingerprint = require "moonshard.topology.fingerprint"
local paths = require "moonshard.config.paths"
local yaml = require "moonshard.ffi.yaml"

local previous = {}

local function address(source)
  local schema = source.options.currentSchema
  return ("%s/%s%s"):format(addresses.text(source), source.database, schema and " (schema " .. schema .. ")" or "")
end

local function is_same_place(a, b)
  return a.options.currentSchema == b.options.currentSchema and addresses.overlap(a, b)
end

local function former_name(old, new, source)
  for _, each in ipairs(old.sources) do
    if not new.source_named[each.name] and not each.driver and is_same_place(each, source) then return each.name end
  end
end

local function check_names(old, new, line, report)
  for _, source in ipairs(new.sources) do
    local namesake, old_name = old.source_named[source.name], former_name(old, new, source)
    if namesake and not is_same_place(namesake, source) then
      report:problem(line, 'data source "%s" is %s here, but %s in the previous rules: give another database another '
        .. "name, or correct the address", source.name, address(source), address(namesake))
    elseif old_name and not namesake then
      report:problem(line, 'data source "%s" is called "%s" in the previous rules: use one name in both files',
        source.name, old_name)
    end
  end
end

-- One new key in 65,536 has the old one's fingerprint, and engines could not tell when to begin using it.
local function check_keys(old, new, report)
  for _, encrypted in pairs(new.encrypted) do
    local before = old:encrypted_columns(encrypted.schema, encrypted.table)
    for _, rule in ipairs(before and encrypted or {}) do
      for _, role in ipairs { "cipher", "assisted" } do
        local from, to = (before.named[rule.name] or {})[role], rule[role]
        if from and to and fingerprint.of_key(from) == fingerprint.of_key(to)
          and fingerprint.encryptor(from) ~= fingerprint.encryptor(to) then
          report:problem(rule.line, 'by chance, the new key of "%s" has the same short hash as the previous one: '
            .. "make another key", to.column)
        end
      end
    end
  end
end

-- Where both files have a source, the new one says how to connect to it.
local function share_sources(old, new)
  local all = table.move(new.sources, 1, #new.sources, 1, {})
  for i, source in ipairs(old.sources) do
    local shared = new.source_named[source.name]
    if shared then old.sources[i], old.source_named[source.name] = shared, shared else all[#all + 1] = source end
  end
  for member, group in pairs(new.group_of) do
    if old.source_named[group] then old.group_of[member] = group end
  end
  old.all_sources, new.all_sources = all, all
end

---Reads the previous rules. Their own problems are reported under their own file's name.
---@param written string the path, as the new file has it
---@param line integer
---@param rules moonshard.Builder
---@param report moonshard.Report
---@param parse fun(text: string, path: string): moonshard.Rules
---@return moonshard.Rules?
function previous.load(written, line, rules, report, parse)
  local path = written:find "^/" and written or (rules.path:match "^.*/" or "") .. written
  local text, complaint = paths.read(path, yaml.MAX_BYTES + 1)
  if not text then
    return report:problem(line, "cannot read the previous rules: %s; once `moonshard reshard` has finished, remove "
      .. "this line", complaint)
  end
  local ok, old = errors.try(parse, text, path)
  if not ok then
    table.move(old.problems, 1, #old.problems, #report.problems + 1, report.problems)
    return nil
  end
  check_names(old, rules, line, report)
  check_keys(old, rules, report)
  return old
end

---@param rules moonshard.Builder
---@param old moonshard.Rules
function previous.attach(rules, old)
  rules.previous = old
  share_sources(old, rules)
end

return previous
