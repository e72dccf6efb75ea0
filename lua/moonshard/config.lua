-- Loads a rules file, reporting all of its problems at once. Opens no connection.
local Builder = require "moonshard.config.builder"
local Report = require "moonshard.config.report"
local authority = require "moonshard.config.authority"
local directories = require "moonshard.config.directories"
local errors = require "moonshard.util.errors"
local form = require "moonshard.config.form"
local limits = require "moonshard.config.limits"
local local_functions = require "moonshard.config.local_functions"
local paths = require "moonshard.config.paths"
local plugins = require "moonshard.config.plugins"
local previous = require "moonshard.config.previous"
local secrets = require "moonshard.config.secrets"
local sources = require "moonshard.config.sources"
local spring = require "moonshard.compat.dialects.spring"
local suggest = require "moonshard.util.suggest"
local transaction = require "moonshard.config.transaction"
local version4 = require "moonshard.compat.dialects.version4"
local yaml = require "moonshard.ffi.yaml"

require "moonshard.config.built_in_plugins"

local config = {}

---@class moonshard.Section
---@field tag string
---@field form moonshard.Form
---@field apply? fun(section: moonshard.Record, rules: moonshard.Builder, report: moonshard.Report)

---The tagged items of `rules`, in the order in which they are applied, whatever their order in the file.
---@type moonshard.Section[]
local SECTIONS = {
  (require "moonshard.config.replicas"),
  (require "moonshard.config.sharding"),
  (require "moonshard.config.broadcast"),
  (require "moonshard.config.single"),
  transaction,
  (require "moonshard.config.encrypt"),
  (require "moonshard.config.mask"),
  authority,
  { tag = "!SHADOW", form = form.unsupported "a shadow database is" },
  { tag = "!DB_DISCOVERY", form = form.unsupported "database discovery is" },
}
for tag in ("GLOBAL_CLOCK LOGGING SQL_FEDERATION SQL_PARSER SQL_TRANSLATOR TRAFFIC"):gmatch "%S+" do
  SECTIONS[#SECTIONS + 1] = { tag = "!" .. tag, form = form.ignored }
end

local TAGS, IS_TAG = {}, {}
for i, section in ipairs(SECTIONS) do TAGS[i], IS_TAG[section.tag] = section.tag, true end

local FIELDS = {
  dataSources = form.required(sources.form),
  rules = form.list(form.node),
  props = form.map(form.string),
  schema = form.string,
  previous = form.string,
  transaction = transaction.form,
  authority = authority.form,
  databaseName = form.string,
  plugins = plugins.form,
  localFunctions = local_functions.form,
}
form.add(FIELDS, form.unsupported "a shadow database is", "shadowRule")
form.add(FIELDS, form.ignored, [[
  authentication globalClock governance labels logging mode orchestration schemaName
  sqlFederation sqlParser sqlTranslator
]])

-- A key that starts with x- is a place to keep anchors.
local FILE = form.record(FIELDS, function(key) return key:find "^x%-" and form.node or nil end)

local function apply_sections(items, rules, report)
  local tagged = {}
  for _, item in ipairs(items) do
    local tag = item.value.tag
    if not tag then
      report:problem(item.line, "a rule starts with a tag, such as !SHARDING")
    elseif not IS_TAG[tag] then
      report:problem(item.line, 'unknown rule "%s"%s', tag, suggest.advice(tag, TAGS))
    elseif tagged[tag] then
      report:problem(item.line, "a second %s rule (first on line %d)", tag, tagged[tag].line)
    else
      tagged[tag] = item.value
    end
  end
  for _, section in ipairs(SECTIONS) do
    local node = tagged[section.tag]
    local record = node and section.form.read(node, report, section.tag, node.line)
    if record and section.apply then section.apply(record, rules, report) end
  end
end

local function apply_file(file, rules, report)
  if file.dataSources and #file.dataSources == 0 and not file.faulty then
    report:problem(file.lines.dataSources, "dataSources is empty")
  end
  plugins.apply(file.plugins or {}, rules, report)
  sources.apply(file.dataSources or {}, rules, report)
  apply_sections(file.rules or {}, rules, report)
  rules:sort_tables()
  directories.check(rules, report)
  if file.transaction then transaction.apply(file.transaction, rules, report) end
  if file.authority then authority.apply(file.authority, rules, report) end
  rules.database_name = file.databaseName
  local_functions.apply(file.localFunctions or {}, rules, report)
  limits.apply(file.props or {}, rules, report)
  if file.schema then
    rules.schema_file = paths.beside(rules.path, file.schema)
    local _, complaint = paths.read(rules.schema_file, 1)
    if complaint then report:problem(file.lines.schema, "cannot read the schema: %s", complaint) end
  end
end

local NO_BREAK_SPACE = "\194\160"

---The commonest YAML slip in a rules file is an unquoted expression or wildcard.
local function syntax_advice(text, line)
  local number = 0
  for content in text:gmatch "([^\n]*)\n?" do
    number = number + 1
    if number >= line - 1 and number <= line and content:find(NO_BREAK_SPACE, 1, true) then
      return ("; line %d holds a no-break space"):format(number)
    end
    if number == line then
      if content:find "^ *\t" then return "; indent with spaces, not tabs" end
      return (content:find "%$%-?>?{" or content:find "%*%.") and "; put the value in quotes" or ""
    end
  end
  return ""
end

local redirection

---Has `fn` change the data sources of all rules that are read from now on.
---@param fn? fun(rules: moonshard.Builder)
function config.redirect(fn)
  redirection = fn
end

local parse

local function parse_previous(text, path)
  return parse(text, path, true)
end

function parse(text, path, is_previous)
  local report, rules = Report.new(path), Builder.new(path)
  report.text, report.plugins = text, rules.plugins
  local root, problems = yaml.parse(text)
  for _, problem in ipairs(problems) do
    local advice = problem.message:find "^invalid YAML" and syntax_advice(text, problem.line) or ""
    report:problem(problem.line, "%s%s", problem.message, advice)
  end
  root = root and spring.translate(secrets.check(root, report), report)
  root = root and version4.translate(root, report)
  local file = root and FILE.read(root, report, "", root.line)
  if file then apply_file(file, rules, report) end
  local old
  if file and file.previous and is_previous then
    report:problem(file.lines.previous, "previous rules cannot have previous rules of their own: finish that "
      .. "resharding, and remove this line")
  elseif file and file.previous then
    old = previous.load(file.previous, file.lines.previous, rules, report, parse_previous)
  end
  report:conclude()
  rules.warnings, rules.ignored = report.warnings, report.ignored
  -- Throwaway databases have no rows to move, so they get the new rules at once.
  if redirection and not is_previous then redirection(rules) end
  rules.all_sources = rules.sources
  if old and not redirection then previous.attach(rules, old) end
  return rules:finish()
end

---@param text string
---@param path? string names the text in messages; paths in it are relative to this one
---@return moonshard.Rules
function config.parse(text, path)
  return (parse(text, path or "rules.yaml", false))
end

---Raises F0000 with every problem, one to a line, each starting `file:line:`.
---@param path string
---@return moonshard.Rules
function config.load(path)
  local text, complaint = paths.read(path, yaml.MAX_BYTES + 1)
  if not text then errors.raise("bad_rules", "cannot read the rules: %s", complaint) end
  return config.parse(text --[[@as string]], path)
end

return config
