-- `moonshard init`: drafts a rules file from a schema, or lists the keys that it could be sharded by.
local terminal = require "moonshard.cli.terminal"

local command = { name = "init" }

local MOST_CANDIDATES, MOST_SOURCES = 15, 1024
local IS_ISOLATED = { within = true, across = false }

---@param parser table
function command.declare(parser)
  parser:summary("Draft a rules file from a schema.")
  parser:description("Drafts commented rules from a schema's foreign keys and a sharding key. Without --key, it lists\n"
    .. "the candidates. Opens no connection.")
  parser:epilog [[
Examples:
   pg_dump --schema-only shop > schema.sql
   moonshard init schema.sql
   moonshard init schema.sql --key tenant_id --output rules.yaml
   moonshard init schema.sql --key users.id --sources 4]]
  parser:argument("schema", "A file of DDL, your own or from pg_dump.")
  parser:option("-k --key", "The sharding key: COLUMN or TABLE.COLUMN. Repeat it for more columns that hold that key.")
    :argname("<column>"):count("*")
  parser:option("--sources", "How many databases to spread the rows over.", "2"):argname("<n>")
  parser:option("--references", "Whether foreign keys stay within one key, as a tenant's do, or go across keys.")
    :choices { "within", "across" }
  parser:option("-o --output", "Write the rules to this new file, and not to standard output."):argname("<file>")
end

---@param options table
---@return string? fault
function command.misuse(options)
  local sources = tonumber(options.sources:match "^%d+$") or 0
  if sources < 2 or sources > MOST_SOURCES then return "--sources takes a number from 2 to " .. MOST_SOURCES end
  if options.output and not options.key[1] then return "--output needs --key; leave both out to list the keys" end
end

local function list_candidates(all, path, is_isolated)
  local best, count = require("moonshard.cli.init.draft").candidates(all, path, MOST_CANDIDATES, is_isolated)
  if count == 0 then return nil, path .. " has no primary or foreign key to suggest: name a column with --key" end
  local rows = { { "key", "sharded", "child", "broadcast", "single", "foreign keys refused" } }
  for i, heading in ipairs(rows[1]) do rows[1][i] = terminal.paint("bold", heading) end
  for _, found in ipairs(best) do
    local row = { terminal.safe(found.key) }
    for i, field in ipairs { "sharded", "child", "broadcast", "single", "refused" } do
      row[i + 1] = tostring(found[field])
    end
    rows[#rows + 1] = row
  end
  print(table.concat(terminal.columns(rows, { false, true, true, true, true, true }), "\n"))
  if count > #best then terminal.say(("%d more shard no more tables than these."):format(count - #best)) end
  terminal.say "Choose the key that most of your statements give, and pass it with --key."
  return true
end

-- A path in a rules file is relative to that file.
local function path_from(output, path)
  local folder = output and output:match "^.*/" or ""
  if path:sub(1, #folder) == folder then return path:sub(#folder + 1) end
  return require("moonshard.config.paths").beside("", path)
end

local function is_pipe(path)
  local file = io.open(path, "rb")
  if not file then return path == "-" end
  local position = file:seek()
  file:close()
  return not position
end

local function write_new(path, yaml)
  -- With "x", the C library refuses a file that exists.
  local mode = "wx" ---@type any
  local file, complaint = io.open(path, mode)
  if not file then return nil, ("cannot write %s; give --output a new file's name"):format(complaint) end
  local written, failure = file:write(yaml)
  local closed, late_failure = file:close()
  if written and closed then return true end
  os.remove(path)
  return nil, ("cannot write %s: %s"):format(path, failure or late_failure)
end

---@param options { schema: string, key: string[], sources: string, references: string?, output: string? }
---@return boolean? ok
---@return string? message
function command.run(options)
  local path, is_isolated = options.schema, IS_ISOLATED[options.references]
  if is_pipe(path) then return nil, "the rules name the schema's file, so save it first: pg_dump -s > schema.sql" end
  local all = require("moonshard.admin.draft.tables").read(path)
  if not all[1] then return nil, path .. " creates no tables" end
  if not options.key[1] then return list_candidates(all, path, is_isolated) end

  local yaml, summary = require("moonshard.cli.init.draft").rules(all, path, {
    key = options.key, sources = assert(tonumber(options.sources)), is_isolated = is_isolated,
    schema = path_from(options.output, path),
  })
  if options.output then
    local ok, message = write_new(options.output, yaml)
    if not ok then return nil, message end
  else
    io.stdout:write(yaml)
  end
  terminal.say(("Tables: %d sharded, %d child, %d broadcast, %d single. Foreign keys refused: %d."):format(
    summary.sharded, summary.child, summary.broadcast, summary.single, summary.refused))
  return true
end

return command
