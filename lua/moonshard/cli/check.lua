-- `moonshard check`: reports what is wrong with a rules file, and lists its tables.
local errors = require "moonshard.util.errors"
local terminal = require "moonshard.cli.terminal"

local command = { name = "check" }

local STYLE_OF = { error = "red", warning = "yellow", ignored = "dim" }
local CONNECTED_CHECKS = {
  "servers", "records", "unlisted_tables", "protected_columns", "forgotten_encryption", "routines",
}

---@param parser table
function command.declare(parser)
  parser:summary("Check a rules file and list its tables.")
  parser:description("Reports every error in a rules file, lists its tables and their nodes, and warns of likely\n"
    .. "mistakes and of what in the schema cannot be kept. Without --connect, it reaches none of your servers.")
  parser:epilog [[
Examples:
   moonshard check rules.yaml
   moonshard check rules.yaml --schema shop.sql --sandbox
   moonshard check rules.yaml --connect --strict]]
  parser:argument("rules", "The rules file.")
  parser:option("--schema", "A schema or a whole dump, in place of the rules' own."):argname("<file>")
  parser:flag("--sandbox", "Load the schema into throwaway shards, which also checks triggers and functions.")
  parser:flag("--connect", "Also compare the shards' tables, settings and records with the rules.")
  parser:flag("--strict", "Fail on warnings too.")
end

local function placed_by(logical)
  local wording, link, parts = require "moonshard.admin.wording", logical.parent_link, {}
  if link then return ("%s = %s.%s"):format(link.join_key, wording.table(link.parent), link.parent_key) end
  for _, level in ipairs { "database", "table" } do
    parts[#parts + 1] = logical[level] and level .. ": " .. wording.strategy(logical[level])
  end
  return table.concat(parts, "; ")
end

local function list_tables(rules)
  local wording, rows = require "moonshard.admin.wording", { { "table", "kind", "nodes" } }
  for i, heading in ipairs(rows[1]) do rows[1][i] = terminal.paint("bold", heading) end
  for _, logical in ipairs(rules.tables) do
    local nodes = ("%d: %s"):format(#logical.nodes, wording.list(wording.nodes(logical.nodes)))
    local rule = placed_by(logical)
    rows[#rows + 1] = { terminal.safe(wording.table(logical)), wording.kind(logical), terminal.safe(nodes) }
    if rule ~= "" then rows[#rows + 1] = { "", "", terminal.safe(rule) } end
  end
  print(table.concat(terminal.columns(rows), "\n"))
end

local function tell(counts, path, findings, usual_severity)
  io.stdout:flush()
  for _, finding in ipairs(findings) do
    local file = finding.file or path
    local severity = finding.severity or usual_severity
    counts[severity] = counts[severity] + 1
    io.stderr:write(terminal.safe(finding.line and file .. ":" .. finding.line or file), ": ",
      terminal.paint(STYLE_OF[severity], severity, io.stderr), ": ", terminal.safe_lines(finding.message), "\n")
  end
end

local function check_in_sandbox(options, counts)
  local started, shards = errors.try(require("moonshard.sandbox.shards").start, options.rules, nil, options.schema)
  if not started then return tell(counts, options.rules, rawget(shards, "findings") or error(shards, 0), "warning") end
  tell(counts, options.rules, shards.omissions, "warning")
  local ok, findings = pcall(require "moonshard.admin.check.routines", shards.engine)
  shards:stop()
  tell(counts, options.rules, ok and findings or error(findings, 0))
end

local function load(path, schema_path)
  local rules = require("moonshard.config").load(path)
  rules.schema_file = schema_path or rules.schema_file
  return require("moonshard.engine").new(rules, require "moonshard.standalone.host", {})
end

-- The databases are compared with the rules in force.
local function follow_record(engine, counts, path)
  local pair = engine.current.switchover
  if not pair then return path end
  local ok, failure = errors.try(engine.follow_record, engine)
  if not ok then tell(counts, path, { { message = failure.message } }, "error") end
  if engine.current ~= pair.old then
    if ok then print "The resharding has switched over, so `previous` can be removed." end
    return path
  end
  print(("%s is in force until `moonshard reshard` has switched over."):format(terminal.safe(engine.rules.path)))
  return engine.rules.path
end

---@param options { rules: string, connect: boolean?, strict: boolean?, schema: string?, sandbox: boolean? }
---@return boolean? ok
---@return string? message
function command.run(options)
  local counts, path = { error = 0, warning = 0, ignored = 0 }, options.rules
  local loaded, engine = pcall(load, path, options.schema)
  if loaded then
    list_tables(engine.rules)
    tell(counts, path, engine.rules.ignored, "ignored")
    tell(counts, path, engine.rules.warnings, "warning")
    tell(counts, path, require "moonshard.admin.check.advice"(engine), "warning")
    if options.sandbox then
      check_in_sandbox(options, counts)
    else
      tell(counts, path, require "moonshard.admin.check.schema"(engine), "warning")
    end
    if options.connect then path = follow_record(engine, counts, path) end
    for _, name in ipairs(options.connect and CONNECTED_CHECKS or {}) do
      tell(counts, path, require("moonshard.admin.check." .. name)(engine))
    end
  else
    tell(counts, path, errors.is(engine) and rawget(engine, "problems") or error(engine, 0), "error")
  end
  local summary = ("%s, %s"):format(terminal.count(counts.error, "error"), terminal.count(counts.warning, "warning"))
  if counts.error > 0 or (options.strict and counts.warning > 0) then return nil, summary end
  if counts.warning > 0 then terminal.say(summary) end
  return true
end

return command
