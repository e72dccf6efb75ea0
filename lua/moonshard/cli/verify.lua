-- `moonshard verify`: reads every node, and reports the rows that break the rules.
local sandbox = require "moonshard.cli.sandbox"
local suggest = require "moonshard.util.suggest"
local terminal = require "moonshard.cli.terminal"

local command = { name = "verify" }

---@param parser table
function command.declare(parser)
  parser:summary("Find misplaced, orphaned, duplicate and diverged rows.")
  parser:description("Streams every node, and reports rows on the wrong node, children without a parent or apart from\n"
    .. "it, keys that occur twice, and broadcast copies that differ. It fails on any finding, and writes\n"
    .. "only with --repair.")
  parser:epilog("Examples:\n   moonshard verify rules.yaml\n   moonshard verify rules.yaml --table t_order --limit 0\n"
    .. "   moonshard verify rules.yaml --repair")
  parser:argument("rules", "The rules file.")
  parser:option("-t --table", "Only this table; repeat it for more."):argname("<name>"):count("*")
  parser:option("--limit", "Findings to list of each kind in each table; 0 for all.", "20"):argname("<count>")
    :convert(function(text) return tonumber(text:match "^%d+$" or "") end)
  parser:flag("--repair", "Move misplaced rows and mend broadcast copies, after showing what that would do.")
  parser:flag("-y --yes", "Repair without asking.")
  parser:option("--trust", "The data source whose broadcast rows win in a repair."):argname("<source>")
end

local function chosen_tables(rules, wanted)
  local all, known, named = {}, {}, {}
  for _, logical in ipairs(rules.tables) do
    if logical.kind ~= "single" then
      local name = (logical.schema and logical.schema .. "." or "") .. logical.name
      all[#all + 1], known[#known + 1], named[name] = logical, name, logical
    end
  end
  if not wanted[1] then return all end
  local chosen = {}
  for i, name in ipairs(wanted) do
    chosen[i] = named[name:lower()]
    if not chosen[i] then
      return nil, ('no sharded or broadcast table is named "%s"%s'):format(name, suggest.advice(name, known))
    end
  end
  return chosen
end

---@return { logical: moonshard.Table, schema: string? }[]
local function in_each_schema(engine, chosen)
  local found, schemas_of = {}, require("moonshard.admin.records").other_schemas(engine)
  for _, logical in ipairs(chosen) do
    local schemas = not logical.schema and schemas_of[logical.name] or {}
    if not (schemas[1] and require("moonshard.admin.verify.tables").is_absent(engine, logical)) then
      found[#found + 1] = { logical = logical }
    end
    for _, schema in ipairs(schemas) do found[#found + 1] = { logical = logical, schema = schema } end
  end
  return found
end

---@return integer findings
local function verify(engine, chosen, limit, plan)
  local report = require("moonshard.cli.verify.report").new(limit, plan)
  for _, each in ipairs(chosen) do
    require("moonshard.admin.verify.tables").verify(engine, each.logical, report, each.schema)
  end
  print(("%s, %s"):format(terminal.count(#chosen, "table"), terminal.count(report.total, "finding")))
  return report.total
end

---@param options { rules: string, table: string[], limit: integer, repair?: boolean, yes?: boolean, trust?: string }
---@return boolean? ok
---@return string? message
function command.run(options)
  if (options.yes or options.trust) and not options.repair then return nil, "--yes and --trust need --repair" end
  return sandbox.with_engine(options, function(engine)
    engine:follow_record()
    local chosen, problem = chosen_tables(engine.rules, options.table)
    if not chosen then return nil, problem end
    if options.trust and not engine.rules.source_named[options.trust] then
      local advice = suggest.advice(options.trust, engine.rules.source_names)
      return nil, ('no data source is named "%s"%s'):format(options.trust, advice)
    end
    local plan = options.repair and require("moonshard.admin.repair").new(engine.rules, options.trust) or nil
    local located = in_each_schema(engine, chosen)
    local findings = verify(engine, located, options.limit, plan)
    if findings == 0 or not plan then return findings == 0 end
    local repaired, message = require "moonshard.cli.verify.repair"(engine, plan, findings, options.yes)
    return repaired and verify(engine, located, options.limit) == 0, message
  end)
end

return command
